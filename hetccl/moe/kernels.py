"""The operations of rows.py as fused kernels, which the backend compiles at their first use."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from .. import _core
from ..common.log import warn_once
from ..device.compiler import Compiler, Module
from ..device.contract import Backend, DeviceBackend
from ..errors import HetcclError
from . import fp8
from .rows import FORMATS, Holes, Rows, Terms, stride_of

# The bytes that a thread moves at once, the threads in a block, and the pieces in a warp's run.
PIECE, THREADS, RUN = 16, 1024, 256
# A warp has 32 or 64 lanes.
MOST_WARPS = THREADS // 32
# The most ranks, and experts for a token, that the low-latency kernels have room for.
MOST_RANKS, MOST_TOPK = THREADS, 256
# The files that are compiled together, for each set of kernels.
SOURCES = {
    "indices": ("warps.cu", "sorting.cu", "indices.cu"),
    "rows": ("warps.cu", "pieces.cu", "kernels.cu"),
    "low_latency": (
        "warps.cu", "pieces.cu", "sorting.cu", "ports.cu", "blocks.cu", "dispatch.cu", "combine.cu",
    ),
}  # fmt: skip
# Each set is compiled once in a process, for each device and dtype. None records a failure.
_modules: dict[tuple[torch.device, str, torch.dtype], Module | None] = {}


def rows_for(backend: Backend) -> Rows:
    """Returns the fused operations if the device can run them, and otherwise torch's."""
    fp8_dtype = getattr(torch, backend.fp8)
    if isinstance(backend, DeviceBackend) and (compiler := backend.compiler()):
        rows = FusedRows(compiler, backend.device, fp8_dtype)
        if rows.module("indices", torch.float32):
            return rows
    return Rows(fp8_dtype)


def source_of(kernels: str) -> bytes:
    return b"".join(Path(__file__).with_name(file).read_bytes() for file in SOURCES[kernels])


def options_for(dtype: torch.dtype, fp8_dtype: torch.dtype, lanes: int) -> list[str]:
    """The compiler's options for any set of kernels."""
    defined = {
        "FORMAT": FORMATS[dtype], "FP8": fp8.FORMATS.index(fp8_dtype), "LANES": lanes,
        "THREADS": THREADS, "FLOOR": f"{fp8.FLOOR}f", "MOST_RANKS": MOST_RANKS,
        "MOST_TOPK": MOST_TOPK, "MOST_PORTS": _core.MOST_PORTS, "RING_SLOTS": _core.RING_SLOTS,
        "DESCRIPTOR_STRIDE": _core.DESCRIPTOR_STRIDE,
    }  # fmt: skip
    return ["-std=c++17", *(f"-D{name}={value}" for name, value in defined.items())]


def _are_aligned(*tensors: Tensor) -> bool:
    """Whether every row starts and ends on a 16-byte boundary, as the kernels require."""
    odd = 0
    for tensor in tensors:
        odd |= tensor.data_ptr() | tensor.shape[1] * tensor.itemsize | stride_of(tensor)
    if odd % PIECE and tensors[0].shape[1] >= fp8.BLOCK:
        warn_once(f"hetccl.moe uses torch's slower kernels for rows not aligned to {PIECE} bytes")
    return not odd % PIECE


class FusedRows(Rows):
    """Runs each operation as one kernel.

    It uses torch's kernels if the rows are not aligned, or if the compiler fails. The grid has at
    most one thread block for each multiprocessor that may be used.
    """

    def __init__(self, compiler: Compiler, device: torch.device, fp8_dtype: torch.dtype) -> None:
        super().__init__(fp8_dtype)
        self._compiler, self._device = compiler, device

    def copy(self, source: Tensor, out: Tensor) -> None:
        if not (module := self._module_for(torch.float32, source, out)):
            return super().copy(source, out)
        self._launch(module, "gather", out, [*_at(source), 0, *_at(out)], Holes.NONE)

    def gather(self, source: Tensor, index: Tensor, out: Tensor, holes: Holes) -> None:
        if not (module := self._module_for(torch.float32, source, out)):
            return super().gather(source, index, out, holes)
        self._launch(module, "gather", out, [*_at(source), index.data_ptr(), *_at(out)], holes)

    def quantise(self, tokens: Tensor, values: Tensor, scales: Tensor, round_up: bool) -> None:
        if not (module := self._module_for(tokens.dtype, tokens)):
            return super().quantise(tokens, values, scales, round_up)
        places = [*_at(tokens), values.data_ptr(), *_at(scales)]
        self._launch(module, "quantise", tokens, places, round_up)

    def restore(
        self, source: fp8.Fp8, formats: Tensor, index: Tensor, out: Tensor | fp8.Fp8, holes: Holes
    ) -> None:
        first, dtype = (out.values, torch.float32) if isinstance(out, fp8.Fp8) else (out, out.dtype)
        if not (module := self._module_for(dtype, first)):
            return super().restore(source, formats, index, out, holes)
        tables = fp8.tables(self.fp8_dtype, self._device)
        named, gathered = _at(formats), [index.data_ptr(), *_at(first)]
        if isinstance(out, fp8.Fp8):
            places = [source.values.data_ptr(), *named, tables.bytes.data_ptr(), *gathered]
            self._launch(module, "convert", first, places, holes)
            scales = source.scales
            # e4m3fn has the wider range, so conversion to it leaves the scales unchanged.
            if self.fp8_dtype != torch.float8_e4m3fn:
                scales = scales * tables.factors[fp8.valid(formats), None]
            super().gather(scales, index, out.scales, holes)
        else:
            places = [*map(Tensor.data_ptr, source), *named, tables.numbers.data_ptr(), *gathered]
            self._launch(module, "dequantise", first, places, holes)

    def sum(self, terms: Sequence[Terms], out: Tensor) -> None:
        if not (module := self._module_for(out.dtype, out, *(each.source for each in terms))):
            return super().sum(terms, out)
        places = [word for each in terms for word in each.addresses()]
        self._launch(module, "sum", out, [*places, *[0] * (10 - len(places)), *_at(out)])

    def index(self, name: str, threads: int, *given: Tensor | int) -> None:
        """Runs a kernel of indices.cu. Its tensor arguments must be contiguous."""
        arguments = [each if isinstance(each, int) else each.data_ptr() for each in given]
        module = self.module("indices", torch.float32)
        assert module
        self._start(module, name, -(-threads // THREADS), arguments)

    def module(self, kernels: str, dtype: torch.dtype) -> Module | None:
        """Returns a set of kernels for tokens of `dtype`, or None if they do not compile."""
        key = self._device, kernels, dtype
        if key not in _modules:
            options = options_for(dtype, self.fp8_dtype, self._compiler.lanes)
            try:
                _modules[key] = self._compiler.load(source_of(kernels), options)
            except HetcclError as error:
                _modules[key] = None
                slower = "hetccl.moe uses torch's slower kernels, as its own cannot be built"
                warn_once(f"{slower} for {self._device}: {error}", topic=slower)
        return _modules[key]

    def _module_for(self, dtype: torch.dtype, *tensors: Tensor) -> Module | None:
        """Returns the kernels of kernels.cu, if they can work on the rows of `tensors`."""
        return self.module("rows", dtype) if _are_aligned(*tensors) else None

    def _launch(
        self, module: Module, name: str, like: Tensor, places: list[int], *last: int
    ) -> None:
        """Runs a kernel of kernels.cu over as many rows, of the same length, as `like` has."""
        rows, pieces = len(like), like.shape[1] * like.itemsize // PIECE
        self._start(module, name, rows * -(-pieces // RUN), [*places, rows, pieces, *last])

    def _start(self, module: Module, name: str, blocks: int, arguments: list[int]) -> None:
        if blocks:
            most = self.multiprocessors or self._compiler.multiprocessors
            module(name)(min(most, blocks), THREADS, arguments)


def _at(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), stride_of(tensor)
