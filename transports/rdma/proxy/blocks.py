"""A link's slots, or a registered segment, as the detour reads and writes them without a NIC.

Addresses are those at which the NICs see the memory.
"""

from __future__ import annotations

import ctypes

from .copier import Copier
from .messages import Message

# The end of an obstacle that is only a matter of time.
STARTING = "is still starting"


class Block:
    """Host memory, which the proxy has mapped."""

    @property
    def obstacle(self) -> str:
        """Why the memory cannot be copied at present, or ""."""
        return ""

    def prepare(self) -> None:
        """Works on removing the obstacle. It is called at each tick for which copies are needed."""

    def read(self, address: int, nbytes: int) -> bytes:
        return ctypes.string_at(address, nbytes)

    def write(self, address: int, data: memoryview) -> None:
        ctypes.memmove(address, (ctypes.c_char * len(data)).from_buffer(data), len(data))

    def close(self) -> None:
        """Lets go of the memory, which the rank may then free."""


class DeviceBlock(Block):
    """Device memory, which the copier maps. `read` and `write` may raise CopyError."""

    def __init__(self, copier: Copier, export: Message, start: int) -> None:
        """`export` is from ../exports.py, and `start` is the address of the block's first byte."""
        self._copier, self._start, self._rank = copier, start, export["rank"]
        self._block = {name: export[name] for name in ("handle", "block_bytes")}

    @property
    def obstacle(self) -> str:
        copier = f"the process that copies rank {self._rank}'s device memory"
        if self._copier.failure:
            return f"{copier} has failed ({self._copier.failure})"
        return "" if self._copier.is_ready else f"{copier} {STARTING}"

    def prepare(self) -> None:
        self._copier.prepare()

    def read(self, address: int, nbytes: int) -> bytes:
        return self._copier.read(self._block, address - self._start, nbytes)

    def write(self, address: int, data: memoryview) -> None:
        self._copier.write(self._block, address - self._start, data)

    def close(self) -> None:
        self._copier.unmap(self._block["handle"])
