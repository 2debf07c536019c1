"""Reductions that no library or fold has, carried by one that they all have."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
UNSIGNED = ("uint16", "uint32", "uint64")
_TOP_BIT = -(1 << 63)


class EmulatedOp(NamedTuple):
    """`encode` gives a new tensor of `dtype`. `decode` gives one to copy to the user's."""

    dtype: torch.dtype
    op: str
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor] = lambda result: result


def of_float8(dtype: torch.dtype, op: str) -> EmulatedOp:
    # Saturated, as in NCCL. Left to torch, what an overflow gives would depend on its version.
    most = torch.finfo(dtype).max
    return EmulatedOp(torch.float32, op, Tensor.float, lambda result: result.clamp_(-most, most))


def of_unsigned(dtype: torch.dtype, op: str, ranks: int) -> EmulatedOp:
    """For the ops that differ from the signed type's: MIN, MAX and AVG."""
    if dtype != torch.uint64:
        return EmulatedOp(torch.int64, op, Tensor.long)
    if op != "avg":
        return EmulatedOp(torch.int64, op, _flip_top_bit, lambda r: _flip_top_bit(r).view(dtype))

    def divided(total: Tensor) -> Tensor:
        # Halved first, so that the division sees no sign. What that loses is at most one.
        quotient = ((total >> 1) & ~_TOP_BIT) // ranks << 1
        return (quotient + (total - quotient * ranks >= ranks)).view(dtype)

    return EmulatedOp(torch.int64, "sum", lambda tensor: tensor.view(torch.int64).clone(), divided)


def premultiplied(
    inner: EmulatedOp | None, dtype: torch.dtype, factor: float | Tensor
) -> EmulatedOp:
    inner = inner or EmulatedOp(dtype, "sum", lambda tensor: tensor)

    def encode(tensor: Tensor) -> Tensor:
        scale = factor.reshape(()).to(tensor.device) if isinstance(factor, Tensor) else factor
        return inner.encode(tensor) * scale

    return inner._replace(op="sum", encode=encode)


def _flip_top_bit(tensor: Tensor) -> Tensor:
    """Turns the unsigned order into the signed one, and back."""
    return tensor.view(torch.int64) ^ _TOP_BIT
