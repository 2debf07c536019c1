"""Builds the kernels of stage.cu and transfers.cu, with a GPU vendor's compiler and driver."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hetccl import _core
from hetccl.common.log import warn_once
from hetccl.device.native_call import LAUNCH_ARGUMENTS, Kernels, NativeCall

_CONSTANTS = (
    "FOLDING_THREADS", "TABLE_WORDS", "RING_SLOTS", "COUNTER_BYTES", "DESCRIPTOR_STRIDE",
    "TRANSFER_THREADS", "MOST_CAPTURED_TRANSFERS", "PLACEMENT_BYTES",
)  # fmt: skip
OPTIONS = "-std=c++17", *(f"-D{name}={getattr(_core, name)}" for name in _CONSTANTS)
FILES = "stage.cu", "transfers.cu"
# In the order of the fields of `Kernels`.
NAMES = "hetccl_steps", "hetccl_transfers"
_DTYPES = "float32", "bfloat16", "float16", "int32", "int64"
_OPS = "sum", "product", "min", "max", "band", "bor", "bxor"

# Compiles a source with the given options, loads it, and returns the named kernels' handles.
Loader = Callable[[bytes, Sequence[str], Sequence[str]], Mapping[str, int]]


def source() -> bytes:
    return b"".join(Path(__file__).with_name(name).read_bytes() for name in FILES)


def stage_kernels(load: Loader, launch: NativeCall) -> Kernels | None:
    """The kernels, or None with a warning if they cannot be built.

    `launch` is a function that takes the arguments of `cuLaunchKernel`.
    """
    try:
        handles = load(source(), OPTIONS, NAMES)
    except (ImportError, RuntimeError) as error:
        warn_once(f"hetccl cannot build its kernels ({error}), so torch's slower ones are used")
        return None
    steps, transfers = (
        launch._replace(arguments=(handles[name], *LAUNCH_ARGUMENTS)) for name in NAMES
    )
    return Kernels(steps, transfers, _DTYPES, _OPS)
