"""What a rank's requests share."""

from __future__ import annotations

from contextlib import ExitStack

from ..comm.communicator import Communicator
from ..common.worker import Worker
from ..device.memory import HostMemory
from .arena import Arena
from .ferry import Ferry
from .reader import Reader
from .shelf import Shelf


class Site:
    def __init__(
        self, alone: Communicator, shelf: Shelf, memory: HostMemory, resources: ExitStack
    ) -> None:
        """`alone` is a group of this rank only."""
        self.shelf, self.layout, self.health = shelf, shelf.layout, alone.health
        self.timeout = timeout = alone.health.timeout
        self.arena = Arena(self.layout, memory, str(self.health.me), timeout)
        resources.callback(memory.discard)
        self.writer = Worker("writer")
        resources.callback(self.writer.close, timeout)
        self.ferry = Ferry(alone.backend, self.arena.memory, timeout, resources)
        self.reader = Reader(shelf)
        resources.callback(self.reader.close, timeout)
