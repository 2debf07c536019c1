"""Addresses and host memory for a link's slots and counters.

The RDMA proxy imports this module, so it must not import torch at run time.
"""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

PAGE = mmap.PAGESIZE


class Place(NamedTuple):
    """A memory address. `base` is the device tensor that contains it, or None for host memory."""

    address: int
    base: Tensor | None = None

    def plus(self, offset: int) -> Place:
        return Place(self.address + offset, self.base)


class HostMemory:
    """A mapping of new zeroed pages, or of the file `fd`. It lasts as long as this object."""

    def __init__(self, nbytes: int, fd: int = -1) -> None:
        self._mapping = mmap.mmap(fd, nbytes)
        self.nbytes = nbytes
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def discard(self) -> None:
        """Returns the pages to the kernel now. They stay mapped, and then read as zeros."""
        with suppress(OSError):
            self._mapping.madvise(mmap.MADV_REMOVE)
