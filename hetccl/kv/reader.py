"""A rank's queue of reads from the store. It goes a layer at a time, and first where one is due."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .arena import Lease
from .blockfile import Block
from .shelf import Shelf


@dataclass(eq=False)
class Reading:
    """The callbacks must not block. `deliver` gets each layer once it is both read and wanted."""

    keys: Sequence[str]
    lease: Lease
    deliver: Callable[[int], None]
    fail: Callable[[Exception], None]
    blocks: list[Block] = field(default_factory=list)
    read: int = 0
    wanted: int = 0
    delivered: int = 0


class Reader:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self._layout = shelf, shelf.layout
        self._changed, self._is_closed = threading.Condition(), False
        # With what lets go of each one's lease.
        self._queue: dict[Reading, Callable[[], None]] = {}
        self._thread = threading.Thread(target=self._run, name="hetccl-kv-reader", daemon=True)
        self._thread.start()

    @property
    def queued_tokens(self) -> int:
        layers = self._layout.layers
        with self._changed:
            pieces = sum(len(reading.keys) * (layers - reading.read) for reading in self._queue)
        return pieces * self._layout.block_tokens // layers

    def add(self, reading: Reading) -> None:
        with self._changed:
            self._queue[reading] = reading.lease.held_until(lambda: None)
            self._changed.notify()

    def want(self, reading: Reading, layers: int) -> None:
        with self._changed:
            reading.wanted = layers
            self._deliver(reading)

    def close(self, timeout: float) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join(timeout)

    def _run(self) -> None:
        while self._step():
            pass

    def _step(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closed)
            for dropped in [each for each in self._queue if each.lease.is_closed]:
                self._queue.pop(dropped)()
            if not self._queue:
                return not self._is_closed
            reading = min(self._queue, key=lambda each: each.read >= each.wanted)
        try:
            reading.blocks = reading.blocks or self._shelf.open(reading.keys)
            self._shelf.read(reading.blocks, reading.read, reading.lease.layers[reading.read])
        except Exception as error:
            with self._changed:
                self._queue.pop(reading)()
            reading.fail(error)
            return True
        with self._changed:
            reading.read += 1
            self._deliver(reading)
            if reading.read == self._layout.layers:
                self._queue.pop(reading)()
        return True

    def _deliver(self, reading: Reading) -> None:
        while reading.delivered < min(reading.read, reading.wanted):
            reading.deliver(reading.delivered)
            reading.delivered += 1
