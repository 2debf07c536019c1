"""Emulated ops: reductions that no library or fold has, done as a reduction that they all have."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
UNSIGNED = ("uint16", "uint32", "uint64")
_TOP_BIT = -(1 << 63)


class EmulatedOp(NamedTuple):
    """A recipe for a reduction: encode the input, reduce it with `op` in `dtype`, and decode.

    `encode` returns a new tensor of `dtype`. `decode` returns a tensor to copy into the user's.
    """

    dtype: torch.dtype
    op: str
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor] = lambda result: result


def of_float8(dtype: torch.dtype, op: str) -> EmulatedOp:
    """A reduction of float8, done in float32."""
    # Overflows saturate, as in NCCL. torch's own conversion differs between its versions.
    most = torch.finfo(dtype).max
    return EmulatedOp(torch.float32, op, Tensor.float, lambda result: result.clamp_(-most, most))


def of_unsigned(dtype: torch.dtype, op: str, ranks: int) -> EmulatedOp:
    """MIN, MAX or AVG of an unsigned type. Its other ops are the same as the signed type's."""
    if dtype != torch.uint64:
        return EmulatedOp(torch.int64, op, Tensor.long)
    if op != "avg":
        return EmulatedOp(torch.int64, op, _flip_top_bit, lambda r: _flip_top_bit(r).view(dtype))

    def divided(total: Tensor) -> Tensor:
        # An unsigned division: halve first to clear the sign bit, then double the quotient. The
        # quotient is then at most one too small, which the remainder shows.
        quotient = ((total >> 1) & ~_TOP_BIT) // ranks << 1
        return (quotient + (total - quotient * ranks >= ranks)).view(dtype)

    return EmulatedOp(torch.int64, "sum", lambda tensor: tensor.view(torch.int64).clone(), divided)


def premultiplied(
    inner: EmulatedOp | None, dtype: torch.dtype, factor: float | Tensor
) -> EmulatedOp:
    """PREMUL_SUM: scales by `factor` and sums. `inner` is the dtype's own emulation, if any."""
    inner = inner or EmulatedOp(dtype, "sum", lambda tensor: tensor)

    def encode(tensor: Tensor) -> Tensor:
        scale = factor.reshape(()).to(tensor.device) if isinstance(factor, Tensor) else factor
        return inner.encode(tensor) * scale

    return inner._replace(op="sum", encode=encode)


def _flip_top_bit(tensor: Tensor) -> Tensor:
    """Maps uint64 to int64 so that the order of values is kept. It is its own inverse."""
    return tensor.view(torch.int64) ^ _TOP_BIT
