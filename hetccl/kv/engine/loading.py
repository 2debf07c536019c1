"""Loads: KV from the store to the cache, read by this endpoint or forwarded by a peer."""

from __future__ import annotations

from functools import partial

from ...common.log import warn_once
from .copiers import Table
from .loop import Loop
from .plans import Plan
from .receiver import Read, Receivers
from .staging import Staging, key_as_json
from .store_reads import StoreRead, StoreReads
from .transfers import Task, cells_of


class _Load:
    """A load that this endpoint reads for itself. `stop` is the token that it has reached."""

    def __init__(self, task: Task, blocks: Table, stop: int) -> None:
        self.task, self.blocks, self.stop = task, blocks, stop
        self.error: str | None = None


class Loads:
    """An endpoint's loads. Whatever a peer does not forward is read here instead."""

    def __init__(
        self, loop: Loop, reads: StoreReads, staging: Staging, plan: Plan, receivers: Receivers,
        worker: int,
    ) -> None:  # fmt: skip
        self._loop, self._reads, self._staging, self._plan = loop, reads, staging, plan
        self._receivers, self._worker = receivers, worker
        self._local: dict[_Load, StoreRead] = {}

    def start(self, task: Task) -> None:
        load = _Load(task, self._loop.copier.table(task.blocks), task.tokens.start)
        if task.addresses and task.tokens:
            self._ask_peer(load)
        else:
            self._read_here(load)

    def advance(self) -> bool:
        has_moved, wire = False, self._plan.wire
        for load, read in list(self._local.items()):
            if read.chunks:
                span, tokens = read.chunks[0].span, load.task.tokens
                scatter = self._loop.copier.scatter
                read.take(span, partial(scatter, self._plan, load.blocks, tokens, span))
                load.stop, has_moved = span.stop // wire.cell_bytes * wire.cell_tokens, True
            if read.is_over:
                self._end(load, load.error)
        return has_moved

    def expire(self, now: float) -> None:
        """The queue of reads has the timeout."""

    def close(self, reason: str) -> None:
        for load in list(self._local):
            self._end(load, reason)

    def _ask_peer(self, load: _Load) -> None:
        task, form = load.task, self._staging.form
        addresses = sorted(task.addresses)
        receiver = self._receivers.at(addresses[self._worker % len(addresses)])

        def on_end(error: str | None) -> None:
            if error and not self._loop.stopped:
                message = (
                    f"{self._loop.who} reads the store itself, and not through a peer: {error}"
                )
                warn_once(message, topic=f"forwarding by {receiver.name}")
            load.stop = read.stop
            self._read_here(load)

        def abort(reason: str) -> None:
            receiver.drop(read)
            self._loop.end(task, read.stop, reason)

        read, task.abort = Read(self._plan, load.blocks, task.tokens, on_end), abort
        cells = cells_of(task.tokens, form.wire.cell_tokens)
        try:
            if receiver.error:
                raise ValueError(receiver.error)
            keys = list(map(key_as_json, task.keys[cells.start : cells.stop]))
            fingerprint = form.store.fingerprint
            receiver.ask(read, "forward", keys=keys, fingerprint=fingerprint, shard=form.shard)
        except ValueError as error:
            on_end(str(error))

    def _read_here(self, load: _Load) -> None:
        task = load.task
        cells = cells_of(range(load.stop, task.tokens.stop), self._plan.wire.cell_tokens)
        if not cells:
            return self._loop.end(task, load.stop)
        keys, on_shortfall = task.keys[cells.start : cells.stop], partial(setattr, load, "error")
        self._local[load] = self._reads.add(StoreRead(self._staging, keys, cells, on_shortfall))
        task.abort = partial(self._end, load)

    def _end(self, load: _Load, error: str | None) -> None:
        self._local.pop(load).close()
        self._loop.end(load.task, load.stop, error)
