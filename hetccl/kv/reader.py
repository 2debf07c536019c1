"""A rank's queue of reads from the store."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..common.worker import Worker
from .arena import Lease
from .block_folder import BlockFolder
from .blockfile import Block


@dataclass(eq=False)
class ReadJob:
    """One request's blocks, to be read into `lease` layer by layer.

    `read`, `wanted` and `delivered` count layers. `deliver` is called for each layer once the layer
    is both read and wanted. Neither callback may block.
    """

    keys: Sequence[str]
    lease: Lease
    deliver: Callable[[int], None]
    fail: Callable[[Exception], None]
    blocks: list[Block] = field(default_factory=list)
    read: int = 0
    wanted: int = 0
    delivered: int = 0


class Reader:
    """A thread that reads one layer of one job at a time.

    Jobs with a wanted layer still unread go first. Otherwise the oldest job goes first. A job's
    files stay open from its first layer to its last.
    """

    def __init__(self, block_folder: BlockFolder) -> None:
        self._block_folder, self._layout = block_folder, block_folder.layout
        self._lock, self._worker = threading.RLock(), Worker("kv-reader")
        # Maps each job to the callback that releases its hold on the lease.
        self._queue: dict[ReadJob, Callable[[], None]] = {}

    @property
    def queued_tokens(self) -> int:
        """The reading that remains, in tokens. A partly read job counts in proportion."""
        # This takes no lock, which a forked child could find held.
        layers, queue = self._layout.layers, self._queue.copy()
        pieces = sum(len(read_job.keys) * (layers - read_job.read) for read_job in queue)
        return pieces * self._layout.block_tokens // layers

    def add(self, read_job: ReadJob) -> None:
        with self._lock:
            self._queue[read_job] = read_job.lease.held_until(lambda: None)
        self._worker.submit(self._read_all)

    def want(self, read_job: ReadJob, layers: int) -> None:
        """Asks for the job's first `layers` layers, and delivers any that have been read."""
        with self._lock:
            read_job.wanted = layers
            self._deliver(read_job)

    def close(self, timeout: float) -> None:
        self._worker.close(timeout)

    def _read_all(self) -> None:
        while self._step():
            pass

    def _step(self) -> bool:
        """Reads one layer. Returns False if no job is left."""
        with self._lock:
            for dropped in [each for each in self._queue if each.lease.is_closed]:
                self._drop(dropped)
            if not self._queue:
                return False
            read_job = min(self._queue, key=lambda each: each.read >= each.wanted)
        try:
            read_job.blocks = read_job.blocks or self._block_folder.open(read_job.keys)
            rows = read_job.lease.layers[read_job.read]
            self._block_folder.read(read_job.blocks, read_job.read, [rows])
        except Exception as error:
            with self._lock:
                self._drop(read_job)
            read_job.fail(error)
            return True
        with self._lock:
            read_job.read += 1
            self._deliver(read_job)
            if read_job.read == self._layout.layers:
                self._drop(read_job)
        return True

    def _drop(self, read_job: ReadJob) -> None:
        self._block_folder.close(read_job.blocks)
        self._queue.pop(read_job)()

    def _deliver(self, read_job: ReadJob) -> None:
        while read_job.delivered < min(read_job.read, read_job.wanted):
            read_job.deliver(read_job.delivered)
            read_job.delivered += 1
