"""Finds tensors that share memory, within one call or between two calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..planner.call import Call

# A range of addresses: its start and its end.
_Bytes = tuple[int, int]


def overwrites_inputs(
    call: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rank: int, size: int
) -> bool:
    """Whether an output of the call overlaps an input.

    What NCCL calls in place does not count: there a rank's own block is in both buffers.
    """
    if len(inputs) == len(outputs) == 1:
        read, written = inputs[0].nbytes, outputs[0].nbytes
        ahead = inputs[0].data_ptr() - outputs[0].data_ptr()
        return -read < ahead < written and _pair_clashes(call, ahead, read, written, rank, size)
    return _clashes(call, _extents(inputs), _extents(outputs), rank, size)


@lru_cache(maxsize=4096)
def _pair_clashes(call: Call, ahead: int, read: int, written: int, rank: int, size: int) -> bool:
    """`_clashes` for one input that starts `ahead` bytes after one output.

    It is cached because FSDP gathers in place at every step.
    """
    # Pretend that the output is at address `read`, so that the input cannot start below 0.
    start = read + ahead
    return _clashes(call, [(start, start + read)], [(read, read + written)], rank, size)


def _clashes(call: Call, reads: list[_Bytes], writes: list[_Bytes], rank: int, size: int) -> bool:
    if not _overlap(reads, writes):
        return False
    reads = _blocks(reads, call.input_blocks(rank, size), call.itemsize)
    writes = _blocks(writes, call.output_blocks(rank, size), call.itemsize)
    if call.kind in ("all_gather", "gather") and reads[0] == writes[rank]:
        del writes[rank]
    elif call.kind in ("reduce_scatter", "scatter") and reads[rank] == writes[0]:
        del reads[rank]
    return _overlap(reads, writes)


def share_memory(some: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether a tensor in `some` may share memory with a tensor in `others`.

    A strided tensor is taken to cover every byte from its first element to its last.
    """

    def reach(tensor: Tensor) -> _Bytes:
        if tensor.layout != torch.strided or not tensor.numel():
            return 0, 0
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize

    return _overlap(list(map(reach, some)), list(map(reach, others)))


def _extents(tensors: Sequence[Tensor]) -> list[_Bytes]:
    return [(start := tensor.data_ptr(), start + tensor.nbytes) for tensor in tensors]


def _blocks(extents: list[_Bytes], lengths: Sequence[int], itemsize: int) -> list[_Bytes]:
    """Splits the extent of a tensor that holds every rank's block into one extent per block."""
    if len(extents) > 1 or sum(map(bool, lengths)) < 2:
        return extents
    end = extents[0][0]
    return [(end, end := end + length * itemsize) for length in lengths]


def _overlap(reads: list[_Bytes], writes: list[_Bytes]) -> bool:
    sides = [(*extent, 0) for extent in reads] + [(*extent, 1) for extent in writes]
    reached = [0, 0]
    for start, end, side in sorted(sides):
        if start < end and start < reached[1 - side]:
            return True
        reached[side] = max(reached[side], end if start < end else 0)
    return False
