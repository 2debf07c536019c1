"""Native calls for CUDA: the driver's functions that the core calls by address, and a kernel."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from hetccl import _core
from hetccl.common.log import warn_once
from hetccl.device.native_call import COUNTER, VALUE, DriverCalls, Given, Hole, NativeCall, Signals
from hetccl.errors import HetcclError
from hetccl.planner.steps import Fold

# The CUDA version whose function signatures cuGetProcAddress is asked for.
_API = 12000
_FORMATS = {"float32": 0, "bfloat16": 1, "float16": 2}
_THREADS, _ELEMENTS_A_THREAD = 512, 4
# The most blocks for a sum that touches host memory. These keep enough loads in flight to fill
# PCIe, and more would only delay the caller's kernels.
_BLOCKS_FOR_THE_HOST = 32
_MOST_BLOCKS = 1024


def checked(result: tuple[Any, ...]) -> Any:
    """The value in a cuda-bindings result, if it has one. Raises if the status is an error."""
    if result[0]:
        raise HetcclError(f"CUDA returned {result[0].name}")
    return result[1] if len(result) > 1 else None


@cache
def compiled_sum(capability: int) -> bytes:
    """Compiles sum.cu with NVRTC for a compute capability, and returns the cubin."""
    nvrtc = import_module("cuda.bindings.nvrtc")
    source = Path(__file__).with_name("sum.cu").read_bytes()
    options = [f"-arch=sm_{capability}", "-std=c++17", f"-DTHREADS={_THREADS}"]
    options.append(f"-DKERNEL_PLACES={_core.KERNEL_PLACES}")
    program = checked(nvrtc.nvrtcCreateProgram(source, b"sum.cu", 0, [], []))
    try:
        checked(nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options]))
        image = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, image))
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class CudaCalls(DriverCalls):
    """The native calls for one NVIDIA GPU: counter waits and writes, copies, and sums."""

    def __init__(self, driver: Any, capability: int) -> None:
        """The device's context must be current, and no stream may be waiting on a counter."""
        self._driver = driver
        names = "cuStreamWaitValue32", "cuStreamWriteValue32", "cuStreamWriteValue64"
        wait, set_32, set_64 = (self._call(n, Hole.STREAM, COUNTER, VALUE, 0) for n in names)
        self._copy, self._launch = self._call("cuMemcpyAsync"), self._call("cuLaunchKernel")
        self.signals = Signals(wait, set_32, set_64, self.copy(0, 1, 4))
        self._kernel = 0
        try:
            image = compiled_sum(capability)
            module = checked(driver.cuModuleLoadData(image))
            self._kernel = int(checked(driver.cuModuleGetFunction(module, b"hetccl_sum")))
        except (ImportError, RuntimeError) as error:
            warn_once(f"NVRTC cannot build hetccl's kernel ({error}), so torch's slower ones sum")

    def copy(self, target: int, source: int, nbytes: int | Given) -> NativeCall:
        arguments = Given(target), Given(source), nbytes, Hole.STREAM
        return self._copy._replace(arguments=arguments, is_copy=True)

    def sum(
        self, dtype: str, step: Fold, halved: Sequence[bool], ranks: int, on_device: bool
    ) -> NativeCall | None:
        if not self._kernel or dtype not in _FORMATS or len(halved) > _core.KERNEL_PLACES:
            return None
        recipe = struct.pack(
            "QIIIIfI", step.length, len(step.sources), len(halved),
            sum(1 << source for source in step.scaled),
            sum(bit << operand for operand, bit in enumerate(halved)),
            1 / ranks, _FORMATS[dtype],
        )  # fmt: skip
        blocks = -(-step.length // (_THREADS * _ELEMENTS_A_THREAD))
        grid = min(blocks, _MOST_BLOCKS if on_device else _BLOCKS_FOR_THE_HOST), 1, 1
        arguments = self._kernel, *grid, _THREADS, 1, 1, 0, Hole.STREAM, Hole.PARAMETERS, 0
        return self._launch._replace(arguments=arguments, recipe=recipe)

    def _call(self, name: str, *arguments: int | Given) -> NativeCall:
        function = checked(self._driver.cuGetProcAddress(name.encode(), _API, 0))
        return NativeCall(name, function, arguments)
