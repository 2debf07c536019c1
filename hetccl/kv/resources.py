"""The memory and threads that all of a rank's requests share."""

from __future__ import annotations

from contextlib import ExitStack

from ..comm.communicator import Communicator
from ..common.worker import Worker
from ..device.memory import HostMemory
from .arena import Arena
from .block_folder import BlockFolder
from .copier import Copier
from .reader import Reader


class Resources:
    """A rank's arena, its copier, and the threads that read and write the store."""

    def __init__(
        self,
        solo_group: Communicator,
        block_folder: BlockFolder,
        memory: HostMemory,
        cleanup: ExitStack,
    ) -> None:
        """`solo_group` contains only this rank, and supplies its backend, name and timeout."""
        self.block_folder, self.layout, self.health = (
            block_folder,
            block_folder.layout,
            solo_group.health,
        )
        self.timeout = timeout = solo_group.health.timeout
        self.arena = Arena(self.layout, memory, str(self.health.me), timeout)
        cleanup.callback(memory.discard)
        self.writer = Worker("writer")
        cleanup.callback(self.writer.close, timeout)
        self.copier = Copier(solo_group.backend, self.arena.memory, timeout, cleanup)
        self.reader = Reader(block_folder)
        cleanup.callback(self.reader.close, timeout)
