"""What the halves of the KV connector tell each other, inside one server."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from .. import kv
from .options import Options


@dataclass
class Introduction(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """From each worker to the scheduler, once: its endpoint, and how it sees the model."""

    address: str
    model: str
    layers: list[Any]

    def open_store(self, options: Options) -> kv.BlockStore | None:
        if options.store is None:
            return None
        return kv.BlockStore(
            options.store, self.model, self.layers, options.store_block_tokens, options.store_limit
        )


@dataclass
class Step(base.KVConnectorMetadata):  # type: ignore[misc]
    """From the scheduler to every worker: the transfers to start after this step's forward pass."""

    # The version of the weights that the keys were made for, and whether to confirm it.
    version: str
    asks_version: bool = False
    # Transfers into a request's blocks, by the request's id, and the ids of aborted requests.
    reads: dict[str, kv.Fetch | kv.Load] = field(default_factory=dict)
    aborted: list[str] = field(default_factory=list)
    # Transfers that no request waits for, by number.
    jobs: dict[int, kv.Offer | kv.Save | kv.Fetch] = field(default_factory=dict)


@dataclass
class Report(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    """From the workers to the scheduler. A job is listed once for each worker that has ended it."""

    ended: list[int]
    version: str | None

    def aggregate(self, other: Report) -> Report:
        version = other.version if self.version is None else self.version
        return Report(self.ended + other.ended, version)
