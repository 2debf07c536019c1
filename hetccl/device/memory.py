"""Memory that slots and counters live in."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

PAGE = mmap.PAGESIZE


class Place(NamedTuple):
    """An address. In device memory, `base` is the tensor that holds it."""

    address: int
    base: Tensor | None = None

    def plus(self, offset: int) -> Place:
        return Place(self.address + offset, self.base)


class HostMemory:
    """Zeroed pages, or the pages of `fd`. They stay mapped while anything refers to this."""

    def __init__(self, nbytes: int, fd: int = -1) -> None:
        self._mapping = mmap.mmap(fd, nbytes)
        self.nbytes = nbytes
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def discard(self) -> None:
        """Gives the pages back now. They read as zeros afterwards."""
        with suppress(OSError):
            self._mapping.madvise(mmap.MADV_REMOVE)
