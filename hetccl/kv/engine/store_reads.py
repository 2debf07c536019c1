"""An endpoint's reads of its store, for its own loads and for the peers to which it forwards."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...common.worker import Worker
from ...device.memory import Place
from ..storage import BlockStore
from .loop import Loop
from .staging import Buffer, Staging


@dataclass
class Chunk:
    """Stored blocks in a buffer. `span` is the part of the wire that is yet to be taken."""

    buffer: Buffer
    first_byte: int
    span: range


class StoreRead:
    """One request's blocks, which are read a chunk at a time. `keys` has one for each of `cells`.

    If a block cannot be had, `cells` is cut short, and `on_shortfall` is called with the reason.
    """

    def __init__(
        self,
        staging: Staging,
        keys: Sequence[Any],
        cells: range,
        on_shortfall: Callable[[str], None],
    ) -> None:
        self.staging, self.keys, self.cells, self._on_shortfall = staging, keys, cells, on_shortfall
        self.chunks: deque[Chunk] = deque()
        # The first cell that has not been read, and whether the store is at work on that.
        self.next, self.is_reading = cells.start, False

    @property
    def unread(self) -> range:
        return range(self.next, self.cells.stop)

    @property
    def is_over(self) -> bool:
        return not (self.unread or self.chunks)

    def take(self, span: range, copy: Callable[[Place], None]) -> None:
        """Has `copy` queue a copy of the first chunk's first bytes, and gives them up."""
        chunk = self.chunks[0]
        copy(chunk.buffer.place.plus(span.start - chunk.first_byte))
        chunk.span = range(span.stop, chunk.span.stop)
        if not chunk.span:
            self.staging.give(self.chunks.popleft().buffer)

    def cut_short(self, reason: str) -> None:
        if self.unread:
            self.cells = range(self.cells.start, self.next)
            self._on_shortfall(reason)

    def close(self) -> None:
        self.cells = range(self.cells.start, self.next)
        while self.chunks:
            self.staging.give(self.chunks.popleft().buffer)


class StoreReads:
    """The queue of reads, the oldest first, and the thread that calls the store for them."""

    def __init__(self, loop: Loop, store: BlockStore, worker: Worker) -> None:
        self._loop, self.store, self._worker = loop, store, worker
        self._queue: list[StoreRead] = []
        # The calls that the thread has been given and has not finished, and when it last moved on.
        self._calls, self._moved_at = 0, 0.0

    @property
    def queued_tokens(self) -> int:
        return sum(len(read.unread) for read in self._queue.copy()) * self.store.block_tokens

    def add(self, read: StoreRead) -> StoreRead:
        self._queue.append(read)
        self._loop.wake()
        return read

    def advance(self) -> bool:
        self._queue, before = [read for read in self._queue if read.unread], self._calls
        for read in self._queue:
            if not read.is_reading and (buffer := read.staging.take()):
                self._start(read, buffer)
        return self._calls > before

    def expire(self, now: float) -> None:
        if self._calls and now - self._moved_at > self._loop.timeout:
            self.close(
                f"the store {self.store.folder} has not answered for {self._loop.timeout:g} s"
            )

    def close(self, reason: str) -> None:
        for read in self._queue.copy():
            read.cut_short(reason)

    def _start(self, read: StoreRead, buffer: Buffer) -> None:
        form, counts = read.staging.form, [0]
        keys = read.keys[read.next - read.cells.start :][: min(form.chunk_cells, len(read.unread))]

        def load() -> None:
            first, shard = form.first_layer, form.shard
            counts[0] = self.store.load(keys, buffer.caches, first_layer=first, shard=shard)

        def then(error: Exception | None) -> None:
            self._loop.post(partial(self._on_read, read, buffer, len(keys), counts[0], error))

        self._moved_at = self._moved_at if self._calls else time.monotonic()
        self._calls, read.is_reading = self._calls + 1, True
        self._worker.submit(load, then)

    def _on_read(
        self, read: StoreRead, buffer: Buffer, wanted: int, count: int, error: Exception | None
    ) -> None:
        self._calls, self._moved_at, read.is_reading = self._calls - 1, time.monotonic(), False
        if count and read.unread:
            first = read.next * (cell_bytes := read.staging.form.wire.cell_bytes)
            read.chunks.append(Chunk(buffer, first, range(first, first + count * cell_bytes)))
            read.next += count
        else:
            read.staging.give(buffer)
        if error:
            read.cut_short(f"reading the store raised {error!r}")
        elif count < wanted:
            token = read.next * self.store.block_tokens
            read.cut_short(f"the store has no intact block for token {token}")
