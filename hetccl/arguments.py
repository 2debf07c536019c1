"""From torch's arguments to a Call. Whatever is wrong raises here, before the group is touched."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .planner.call import Call, Kind

# A ReduceOp's hash is the number of its op, and is far quicker to get than its `op`.
_OPS = {
    int(getattr(ReduceOp, name.upper())): name
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
}
_SUM = next(code for code, name in _OPS.items() if name == "sum")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
# Bytes of 0 and 1 stay 0 and 1 under these.
_BOOLEAN_OPS = {"sum": "max", "product": "min"}
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def only(tensors: Tensor | Sequence[Any], what: str = "tensor") -> Any:
    """c10d wraps each argument in a list with one entry a device; callers may leave that out."""
    if type(tensors) is not list and isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"hetccl takes one {what} a rank, not {len(tensors)}")
    return tensors[0]


def reduction(kind: Kind, like: Tensor, opts: Any, root: int | None = None) -> Call:
    """A reducing call whose blocks are the size of `like`."""
    code = hash(opts.reduceOp) if opts else _SUM
    return _reduction(kind, like.numel(), like.dtype, code, root)


@lru_cache(maxsize=4096)
def _reduction(kind: Kind, count: int, dtype: torch.dtype, code: int, root: int | None) -> Call:
    op, name, itemsize = _OPS.get(code), _name(dtype), dtype.itemsize
    if op is None:
        known = ", ".join(_OPS.values()).upper()
        raise ValueError(f"hetccl has no {ReduceOp.RedOpType(code).name}; use one of {known}")
    if name == "bool" and op != "avg":
        name, op = "uint8", _BOOLEAN_OPS.get(op, op)
    elif name in _COMPLEX_PARTS and op in ("sum", "avg"):
        name, count, itemsize = _COMPLEX_PARTS[name], 2 * count, itemsize // 2
    if name not in _INTEGERS and (name not in _FLOATS or op.startswith("b")):
        raise ValueError(f"hetccl has no {op.upper()} of {dtype}; convert the tensor first")
    return Call(kind, count, name, itemsize, op, root)


def movement(kind: Kind, like: Tensor, root: int | None = None) -> Call:
    return Call(kind, like.numel(), _name(like.dtype), like.itemsize, None, root)


def exchange(like: Tensor, sends: Sequence[int], receives: Sequence[int], rank: int) -> Call:
    if sends[rank] != receives[rank]:
        raise ValueError(
            f"rank {rank} sends itself {sends[rank]} elements, but expects {receives[rank]}"
        )
    dtype = _name(like.dtype)
    return Call("all_to_all", 0, dtype, like.itemsize, None, None, tuple(sends), tuple(receives))


def check_rank(rank: int, size: int, what: str) -> int:
    if not 0 <= rank < size:
        raise ValueError(f"{what} {rank} is not in this group, whose ranks are 0 to {size - 1}")
    return rank


def check_dtypes(tensors: Sequence[Tensor], like: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise ValueError(f"one call has tensors of {tensor.dtype} and {like.dtype}; use one")


def check_one_each(tensors: Sequence[Tensor], size: int, what: str) -> None:
    if len(tensors) != size:
        raise ValueError(f"the {what} list has {len(tensors)} tensors, but the group {size} ranks")


def check_list(tensors: Sequence[Tensor], like: Tensor, size: int, what: str) -> list[Tensor]:
    """One tensor a rank, each the size of `like`."""
    check_one_each(tensors, size, what)
    check_dtypes(tensors, like)
    for index, tensor in enumerate(tensors):
        if tensor.numel() != like.numel():
            raise ValueError(
                f"{what} {index} has {tensor.numel()} elements, but each needs {like.numel()}"
            )
    return list(tensors)


def check_joined(whole: Tensor, like: Tensor, size: int, what: str) -> list[Tensor]:
    """One tensor with a block the size of `like` for each rank."""
    check_dtypes([whole], like)
    if whole.numel() != size * like.numel():
        raise ValueError(
            f"the {what} has {whole.numel()} elements, but {size} ranks with {like.numel()} each "
            f"need {size * like.numel()}"
        )
    return [whole]


def split_lengths(tensor: Tensor, splits: Sequence[int] | None, size: int, what: str) -> list[int]:
    """The elements for each rank, from splits of the first dimension; none means even splits."""
    rows = tensor.shape[0] if tensor.dim() else 1
    if splits is None or not len(splits):
        if rows % size:
            raise ValueError(f"the {what}'s {rows} rows do not divide among {size} ranks")
        splits = [rows // size] * size
    splits = [int(split) for split in splits]
    if len(splits) != size or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(
            f"the {what} splits {splits} must be {size} sizes that add up to its {rows} rows"
        )
    return [split * tensor.numel() // max(rows, 1) for split in splits]


@lru_cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
