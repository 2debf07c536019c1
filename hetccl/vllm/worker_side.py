"""The half of the KV connector that runs in each worker, and owns the worker's endpoint."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group

from .. import kv
from . import weight_version
from .identity import identity_of
from .messages import Introduction, Report, Step
from .options import Options
from .pages import Pages


class WorkerSide:
    """Submits each step's transfers, and collects their results. It never waits for one."""

    def __init__(
        self, config: Any, cache_config: Any, options: Options, caches: dict[str, torch.Tensor]
    ) -> None:
        pages, tp, pp = Pages(config, cache_config), get_tp_group(), get_pp_group()
        first_layer, layers = pages.views(caches)
        model = identity_of(config, options.model)
        self.introduction = Introduction("", model, pages.stored_layers())
        self.store = self.introduction.open_store(options)
        self.endpoint = kv.Endpoint(
            layers,
            model=model,
            shard=(tp.rank_in_group, tp.world_size),
            stage=(pp.rank_in_group, pp.world_size),
            first_layer=first_layer,
            store=self.store,
            timeout=timedelta(seconds=options.timeout_seconds),
        )
        self.introduction.address = self.endpoint.address
        self._block_size = cache_config.kv_cache_groups[0].block_size
        # The transfers under way, by request id or job number, and the reverse.
        self._transfers: dict[str | int, Any] = {}
        self._owners: dict[int, str | int] = {}
        # What vLLM has yet to collect.
        self._read: set[str] = set()
        self._bad_blocks: set[int] = set()
        self._report = Report([], None)

    def start(self, step: Step) -> None:
        transfers: dict[str | int, Any] = dict([*step.reads.items(), *step.jobs.items()])
        is_stale = step.version != weight_version.current
        if is_stale or step.asks_version:
            self._report.version = weight_version.current
        if is_stale:
            # The weights have changed since the scheduler made these keys.
            for read in step.reads.values():
                self._bad_blocks.update(read.blocks[read.tokens.start // self._block_size :])
            for owner in transfers:
                self._end(owner)
        elif transfers:
            self.endpoint.submit(list(transfers.values()))
            self._transfers |= transfers
            self._owners |= {id(transfer): owner for owner, transfer in transfers.items()}
        if aborted := [self._transfers[each] for each in step.aborted if each in self._transfers]:
            self.endpoint.cancel(*aborted)

    def take_finished_reads(self) -> set[str]:
        for result in self.endpoint.poll():
            owner = self._owners.pop(id(result.transfer))
            del self._transfers[owner]
            self._bad_blocks.update(result.bad_blocks)
            self._end(owner)
        taken, self._read = self._read, set()
        return taken

    def take_bad_blocks(self) -> set[int]:
        taken, self._bad_blocks = self._bad_blocks, set()
        return taken

    def take_report(self) -> Report | None:
        taken, self._report = self._report, Report([], None)
        return taken if taken.ended or taken.version is not None else None

    def _end(self, owner: str | int) -> None:
        if isinstance(owner, str):
            self._read.add(owner)
        else:
            self._report.ended.append(owner)
