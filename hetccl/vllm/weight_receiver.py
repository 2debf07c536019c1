"""The weight-transfer engine of a vLLM worker, which receives what `trainer.py` sends."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from ..c10d.creation import ProcessGroupHetccl
from . import buckets, weight_version


@dataclass
class Invitation(base.WeightTransferInitInfo):  # type: ignore[misc]
    """Where the trainer's store is, and how many processes will meet there."""

    host: str
    port: int
    world_size: int
    seconds: float


@dataclass
class Update(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    """The weights that the trainer is about to broadcast."""

    weights: list[Any]
    bucket_bytes: int
    version: str


class WeightReceiver(base.WeightTransferEngine):  # type: ignore[misc]
    """Joins a bridge to the trainer, and loads the weights that are broadcast there."""

    init_info_cls, update_info_cls = Invitation, Update
    _bridge: ProcessGroupHetccl | None = None
    _version = ""
    _is_unfinished = False

    def init_transfer_engine(self, invitation: Invitation) -> None:
        self.shutdown()
        timeout = timedelta(seconds=invitation.seconds)
        store = dist.TCPStore(invitation.host, invitation.port, timeout=timeout)
        store.add("unfinished", int(self._is_unfinished))
        # Workers take ranks as they arrive, so that several servers can share one bridge.
        rank = store.add("workers", 1)
        if rank >= invitation.world_size:
            raise ValueError(
                f"world_size={invitation.world_size} is too small; count the trainer's rank 0 and "
                "every worker of every server"
            )
        self._bridge = ProcessGroupHetccl(store, rank, invitation.world_size, timeout)

    def start_weight_update(self) -> None:
        # If the update fails, the weights are neither the old ones nor the new.
        self._version, self._is_unfinished = weight_version.change(), True
        # vLLM would count what a failed update has left in a layer as part of this update.
        for _, _, waiting in _incomplete_layers(self.model):
            waiting.loaded_weights, waiting.load_numel = [], 0
        start_reload(self.model)

    def receive_weights(self, update: Update) -> None:
        if self._bridge is None:
            raise RuntimeError("no trainer is connected; call trainer_init in the trainer")
        try:
            weights = [buckets.Weight(*weight) for weight in update.weights]
            for bucket in buckets.receive(self._bridge, self.device, weights, update.bucket_bytes):
                self.model.load_weights(bucket)
            _require_whole_fused_layers(self.model)
            buckets.confirm(self._bridge)
        except BaseException:
            self._bridge.abort()
            self._bridge = None
            raise
        self._version = update.version

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
        weight_version.change(self._version)
        self._is_unfinished = False
        torch.accelerator.empty_cache()

    def shutdown(self) -> None:
        if self._bridge is not None:
            self._bridge.shutdown()
            self._bridge = None


def _incomplete_layers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, Any]]:
    """The layers whose weights vLLM is still collecting, if it reloads layer by layer."""
    for name, layer in model.named_modules():
        if (waiting := get_layerwise_info(layer)).loaded_weights:
            yield name, layer, waiting


def _require_whole_fused_layers(model: torch.nn.Module) -> None:
    """Raises if a layer such as qkv_proj lacks a part, which vLLM would fill with zeros."""
    for name, layer, waiting in _incomplete_layers(model):
        parts: set[object] = set()
        for _, call in waiting.loaded_weights:
            part = call.arguments.get("loaded_shard_id")
            parts.update(part if isinstance(part, tuple) else [part])
        # A weight that comes already fused has no shard id.
        if None not in parts and len(parts) < len(getattr(layer, "output_sizes", ())):
            raise ValueError(
                f"the update has only the parts {sorted(map(str, parts))} of {name}; "
                "send every weight of the model, even those that have not changed"
            )
