"""The operations of rows.py as fused kernels for NVIDIA GPUs, which CuPy compiles at run time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..common.log import warn_once
from ..common.torch_internals import GpuQueries
from . import fp8
from .rows import FORMATS, Holes, Rows, Terms, stride_of

# The bytes that a thread moves at once, the threads in a block, and the pieces in a warp's run.
_PIECE, _THREADS, _RUN = 16, 1024, 256
WARPS = _THREADS // 32


def rows_for(device: torch.device, fp8_dtype: torch.dtype) -> Rows:
    """Returns the fused operations if the device can run them, and otherwise torch's."""
    if device.type == "cuda" and torch.version.cuda:
        if find_spec("cupy"):
            return FusedRows(device)
        extra = f"hetccl[cuda{torch.version.cuda.partition('.')[0]}]"
        warn_once(
            f"hetccl.moe uses torch's slower kernels, as CuPy is missing; pip install {extra}"
        )
    return Rows(fp8_dtype)


def _options(dtype: torch.dtype) -> tuple[str, ...]:
    defined = {"FORMAT": FORMATS[dtype], "THREADS": _THREADS, "FLOOR": f"{fp8.FLOOR}f"}
    return "-std=c++17", *(f"-D{name}={value}" for name, value in defined.items())


@cache
def _kernel(file: str, name: str, dtype: torch.dtype, device: int) -> Any:
    cupy, source = import_module("cupy"), Path(__file__).with_name(file).read_text()
    with cupy.cuda.Device(device):
        return cupy.RawModule(code=source, options=_options(dtype)).get_function(name).kernel


@cache
def _stream(handle: int) -> Any:
    return import_module("cupy").cuda.ExternalStream(handle)


def _are_aligned(*tensors: Tensor) -> bool:
    """Whether every row starts and ends on a 16-byte boundary, as the kernels require."""
    odd = 0
    for tensor in tensors:
        odd |= tensor.data_ptr() | tensor.shape[1] * tensor.itemsize | stride_of(tensor)
    if odd % _PIECE and tensors[0].shape[1] >= fp8.BLOCK:
        warn_once(f"hetccl.moe uses torch's slower kernels for rows not aligned to {_PIECE} bytes")
    return not odd % _PIECE


class FusedRows(Rows):
    """Runs each operation as one kernel, or with torch's kernels if the rows are not aligned.

    One thread block fills a multiprocessor, so limiting the grid limits the multiprocessors used.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(fp8.FORMATS[0])
        self._device, self._current_stream_handle = device, GpuQueries().current_stream_handle
        self._all = torch.cuda.get_device_properties(device).multi_processor_count

    def copy(self, source: Tensor, out: Tensor) -> None:
        if not _are_aligned(source, out):
            return super().copy(source, out)
        self._launch("gather", torch.float32, out, [*_at(source), 0, *_at(out)], Holes.NONE)

    def gather(self, source: Tensor, index: Tensor, out: Tensor, holes: Holes) -> None:
        if not _are_aligned(source, out):
            return super().gather(source, index, out, holes)
        self._launch(
            "gather", torch.float32, out, [*_at(source), index.data_ptr(), *_at(out)], holes
        )

    def quantise(self, tokens: Tensor, values: Tensor, scales: Tensor, round_up: bool) -> None:
        if not _are_aligned(tokens):
            return super().quantise(tokens, values, scales, round_up)
        places = [*_at(tokens), values.data_ptr(), *_at(scales)]
        self._launch("quantise", tokens.dtype, tokens, places, round_up)

    def restore(
        self, source: fp8.Fp8, formats: Tensor, index: Tensor, out: Tensor | fp8.Fp8, holes: Holes
    ) -> None:
        tables, first = (
            fp8.tables(self.fp8_dtype, self._device),
            out[0] if isinstance(out, fp8.Fp8) else out,
        )
        if not _are_aligned(first):
            return super().restore(source, formats, index, out, holes)
        named, gathered = _at(formats), [index.data_ptr(), *_at(first)]
        if isinstance(out, fp8.Fp8):
            places = [source.values.data_ptr(), *named, tables.bytes.data_ptr(), *gathered]
            self._launch("convert", torch.float32, first, places, holes)
            # NVIDIA's format has the wider range, so conversion leaves the scales unchanged.
            super().gather(source.scales, index, out.scales, holes)
        else:
            places = [*map(Tensor.data_ptr, source), *named, tables.numbers.data_ptr(), *gathered]
            self._launch("dequantise", first.dtype, first, places, holes)

    def sum(self, terms: Sequence[Terms], out: Tensor) -> None:
        if not _are_aligned(out, *(each.source for each in terms)):
            return super().sum(terms, out)
        places = [word for each in terms for word in each.addresses()]
        self._launch("sum", out.dtype, out, [*places, *[0] * (10 - len(places)), *_at(out)])

    def index(self, name: str, threads: int, *given: Tensor | int) -> None:
        """Runs a kernel of indices.cu. Its tensor arguments must be contiguous."""
        arguments = tuple(each if isinstance(each, int) else each.data_ptr() for each in given)
        self._start("indices.cu", name, torch.float32, threads, arguments)

    def _launch(
        self, name: str, dtype: torch.dtype, like: Tensor, places: list[int], *last: int
    ) -> None:
        """Runs a kernel of kernels.cu over as many rows, of the same length, as `like` has."""
        rows, pieces = len(like), like.shape[1] * like.itemsize // _PIECE
        arguments = *places, rows, pieces, *map(int, last)
        self._start("kernels.cu", name, dtype, 32 * rows * -(-pieces // _RUN), arguments)

    def _start(
        self, file: str, name: str, dtype: torch.dtype, threads: int, arguments: tuple[int, ...]
    ) -> None:
        if threads:
            grid, index = (
                min(self.multiprocessors or self._all, -(-threads // _THREADS)),
                self._device.index,
            )
            stream = _stream(self._current_stream_handle(index))
            _kernel(file, name, dtype, index)((grid,), (_THREADS,), arguments, stream=stream)


def _at(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), stride_of(tensor)
