"""The interface through which hetccl's layers compile their own kernels and launch them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from .native_call import NativeCall


class Kernel(Protocol):
    # The launch as the core makes it; see `Kernels` in native_call.py.
    native: NativeCall

    def __call__(self, blocks: int, threads: int, arguments: Sequence[int]) -> None:
        """Queues the kernel on the current stream. Each argument is an int64 or a pointer."""


# A compiled and loaded source file. It takes a kernel's name, and returns the kernel.
Module = Callable[[str], Kernel]


class Compiler(ABC):
    """Compiles CUDA C++, or HIP, for one device. Private to hetccl."""

    # The threads in a warp, which AMD calls a wavefront.
    lanes: int
    multiprocessors: int

    @abstractmethod
    def load(self, source: bytes, options: Sequence[str]) -> Module:
        """Compiles `source` and loads it, or raises HetcclError with the reason.

        Loading may wait for all of the device's streams. A module is never unloaded.
        """
