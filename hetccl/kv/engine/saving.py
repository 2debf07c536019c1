"""Saves: KV from the cache to the store, a chunk at a time."""

from __future__ import annotations

import time
from functools import partial

from ...common.worker import Worker
from .copiers import Table
from .loop import Loop
from .plans import Plan
from .staging import Buffer, Staging
from .transfers import CANCELLED, Task


class _Save:
    """A save's cells: those that have yet to be copied, and the first that is not yet on disk."""

    def __init__(self, task: Task, blocks: Table, cells: range) -> None:
        self.task, self.blocks, self.uncopied, self.unwritten = task, blocks, cells, cells.start
        self.chunks_under_way = 0
        self.error: str | None = None

    def stop(self, reason: str) -> None:
        self.uncopied, self.error = range(0), self.error or reason


class Saves:
    """An endpoint's saves, the oldest first, and the thread that calls the store for them."""

    def __init__(self, loop: Loop, staging: Staging, plan: Plan, worker: Worker) -> None:
        self._loop, self._staging, self._plan, self._worker = loop, staging, plan, worker
        self._form, self._queue = staging.form, list[_Save]()
        # The calls that the thread has been given and has not finished, and when it last moved on.
        self._calls, self._moved_at = 0, 0.0

    def start(self, task: Task) -> None:
        size = self._plan.wire.cell_tokens
        cells = (
            range(task.tokens.start // size, task.tokens.stop // size) if task.tokens else range(0)
        )
        self._queue.append(save := _Save(task, self._loop.copier.table(task.blocks), cells))
        task.abort = save.stop

    def advance(self) -> bool:
        has_moved = False
        for save in self._queue.copy():
            if save.uncopied and (buffer := self._staging.take()):
                self._copy(save, buffer)
                has_moved = True
            elif not (save.uncopied or save.chunks_under_way):
                self._end(save)
        return has_moved

    def expire(self, now: float) -> None:
        if self._calls and now - self._moved_at > (timeout := self._loop.timeout):
            self.close(f"the store {self._form.store.folder} has not answered for {timeout:g} s")

    def close(self, reason: str) -> None:
        for save in self._queue.copy():
            save.stop(reason)
            self._end(save)

    def _copy(self, save: _Save, buffer: Buffer) -> None:
        wire, count = self._plan.wire, self._form.chunk_cells
        cells, save.uncopied = save.uncopied[:count], save.uncopied[count:]
        tokens = range(cells.start * wire.cell_tokens, cells.stop * wire.cell_tokens)
        self._loop.copier.gather(
            self._plan, save.blocks, tokens, wire.span_of(tokens), buffer.place
        )
        save.chunks_under_way += 1
        self._loop.copier.after(partial(self._write, save, buffer, cells, not save.uncopied))

    def _write(self, save: _Save, buffer: Buffer, cells: range, is_last: bool) -> None:
        if save.task.is_cancelled or save.task.has_ended:
            return self._on_written(save, buffer, cells, CANCELLED)
        form, store = self._form, self._form.store
        # The last call also marks all earlier blocks as used, so that they are evicted later.
        skip = cells.start if is_last else 0
        keys, pages = (
            save.task.keys[cells.start - skip : cells.stop],
            [0] * skip + [*range(len(cells))],
        )

        def write() -> None:
            before, first = store.stats()["blocks_unsaved"], form.first_layer
            store.save(keys, buffer.caches, pages, first_layer=first, shard=form.shard, skip=skip)
            if store.stats()["blocks_unsaved"] > before:
                raise OSError(f"{store.folder} has no room for the blocks, or has gone")

        def then(error: Exception | None) -> None:
            problem = f"writing to the store failed: {error}" if error else None
            self._loop.post(partial(self._on_call_end, save, buffer, cells, problem))

        self._moved_at = self._moved_at if self._calls else time.monotonic()
        self._calls += 1
        self._worker.submit(write, then)

    def _on_call_end(self, save: _Save, buffer: Buffer, cells: range, error: str | None) -> None:
        self._calls, self._moved_at = self._calls - 1, time.monotonic()
        self._on_written(save, buffer, cells, error)

    def _on_written(self, save: _Save, buffer: Buffer, cells: range, error: str | None) -> None:
        self._staging.give(buffer)
        save.chunks_under_way -= 1
        if error:
            save.stop(error)
        elif save.unwritten == cells.start:
            save.unwritten = cells.stop

    def _end(self, save: _Save) -> None:
        self._queue.remove(save)
        stop = save.unwritten * self._plan.wire.cell_tokens if save.error else save.task.tokens.stop
        self._loop.end(save.task, stop, save.error)
