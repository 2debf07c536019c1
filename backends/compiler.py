"""What the compilers for NVIDIA and AMD share: launching a kernel through the driver."""

from __future__ import annotations

import ctypes
import struct
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

from hetccl.common import torch_internals
from hetccl.device.compiler import Compiler, Kernel, Module
from hetccl.device.native_call import LAUNCH_ARGUMENTS, NativeCall
from hetccl.errors import HetcclError

# cuLaunchKernel and hipModuleLaunchKernel. The call releases the GIL, since it blocks while the
# stream's queue is full.
_Launch = ctypes.CFUNCTYPE(c_int, c_void_p, *[c_uint32] * 7, c_void_p, c_void_p, c_void_p)
Active = Callable[[], AbstractContextManager[object]]


class GpuCompiler(Compiler):
    """A compiler for a GPU that torch calls `cuda`. A subclass supplies its vendor's calls."""

    def __init__(self, index: int, properties: Any, active: Active, launch: int) -> None:
        """`active` makes the device current, and `launch` is the driver's function, by address."""
        self.lanes, self.multiprocessors = properties.warp_size, properties.multi_processor_count
        self._active, self._launch = active, launch
        self._current_stream = partial(torch_internals.GpuQueries().current_stream_handle, index)

    def load(self, source: bytes, options: Sequence[str]) -> Module:
        with self._active():
            return cache(partial(self._kernel, self._load(source, options)))

    def _kernel(self, module: Any, name: str) -> Kernel:
        with self._active():
            function = self._find(module, name.encode())
        launch = NativeCall(name, self._launch, (function, *LAUNCH_ARGUMENTS))
        return _Kernel(launch, self._active, self._current_stream)

    @abstractmethod
    def _load(self, source: bytes, options: Sequence[str]) -> Any:
        """Compiles and loads `source`, and returns the driver's module."""

    @abstractmethod
    def _find(self, module: Any, name: bytes) -> int:
        """Returns the driver's handle of a kernel."""


class _Kernel:
    def __init__(self, native: NativeCall, active: Active, stream: Callable[[], int]) -> None:
        self.native, self._active, self._current_stream = native, active, stream
        self._launch = partial(_Launch(native.function), native.arguments[0])
        # Each launch borrows its own parameters, since two threads may launch the kernel at once.
        self._spare: list[_Parameters] = []

    def __call__(self, blocks: int, threads: int, arguments: Sequence[int]) -> None:
        try:
            parameters = self._spare.pop()
        except IndexError:
            parameters = _Parameters(len(arguments))
        parameters.fill(*arguments)
        given = blocks, 1, 1, threads, 1, 1, 0, self._current_stream(), parameters.address, None
        if self._launch(*given):
            # A thread may have no context yet, as autograd's has none before its first kernel.
            with self._active():
                if status := self._launch(*given):
                    name = self.native.name
                    raise HetcclError(f"launching the kernel {name} returned error {status}")
        self._spare.append(parameters)


class _Parameters:
    """Room for `count` arguments of 64 bits. The driver takes a table of pointers to them."""

    def __init__(self, count: int) -> None:
        values = (c_uint64 * count)()
        first = ctypes.addressof(values)
        self._table = (c_void_p * count)(*range(first, first + 8 * count, 8))
        self.address = ctypes.addressof(self._table)
        self.fill = partial(struct.Struct(f"{count}q").pack_into, values, 0)
