"""From torch's arguments to a Call. Whatever is wrong raises here, before the group is touched."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..executor import emulated_ops
from ..executor.emulated_ops import EmulatedOp
from ..planner.call import Call, Kind

Splits = Sequence[int] | None

# A ReduceOp's hash is the number of its op, and is far quicker to get than its `op`.
_OPS = {
    int(getattr(ReduceOp, name.upper())): name
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
}
_PREMUL_SUM = next(code for code, name in _OPS.items() if name == "premul_sum")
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


def reduction(
    kind: Kind, like: Tensor, opts: Any, ranks: int, root: int | None = None
) -> tuple[Call, EmulatedOp | None]:
    """A reducing call whose blocks are the size of `like`."""
    code = hash(opts.reduceOp)
    call, emulated_op = _reduction(kind, like.numel(), like.dtype, code, ranks, root)
    if code == _PREMUL_SUM:
        _, factor = opts.reduceOp.__getstate__()
        emulated_op = emulated_ops.premultiplied(emulated_op, like.dtype, factor)
    return call, emulated_op


@lru_cache(maxsize=4096)
def _reduction(
    kind: Kind, count: int, dtype: torch.dtype, code: int, ranks: int, root: int | None
) -> tuple[Call, EmulatedOp | None]:
    op, name, itemsize, emulated_op = _OPS.get(code), _name(dtype), dtype.itemsize, None
    if op is None:
        known = ", ".join(_OPS.values()).upper()
        raise ValueError(f"hetccl has no {ReduceOp.RedOpType(code).name}; use one of {known}")
    given = count, name, op
    if op == "premul_sum" and (dtype.is_floating_point or dtype.is_complex):
        op = "sum"
    if name == "bool" and op != "avg":
        name, op = "uint8", _BOOLEAN_OPS.get(op, op)
    elif name in _COMPLEX_PARTS and op in ("sum", "avg"):
        name, count, itemsize = _COMPLEX_PARTS[name], 2 * count, itemsize // 2
    elif name in emulated_ops.FLOAT8:
        emulated_op = emulated_ops.of_float8(dtype, op)
    elif name in emulated_ops.UNSIGNED and op in ("min", "max", "avg"):
        emulated_op = emulated_ops.of_unsigned(dtype, op, ranks)
    elif name in emulated_ops.UNSIGNED:
        name = name.removeprefix("u")
    if emulated_op:
        name, itemsize, op = _name(emulated_op.dtype), emulated_op.dtype.itemsize, emulated_op.op
    floats_have_it = name in _FLOATS and not op.startswith("b")
    if not floats_have_it and (name not in _INTEGERS or op == "premul_sum"):
        raise ValueError(f"hetccl has no {given[2].upper()} of {dtype}; convert the tensor first")
    return Call(kind, count, name, itemsize, op, root, given=given), emulated_op


def movement(kind: Kind, like: Tensor, root: int | None = None) -> Call:
    return _movement(kind, like.numel(), like.dtype, root)


@lru_cache(maxsize=4096)
def _movement(kind: Kind, count: int, dtype: torch.dtype, root: int | None) -> Call:
    return Call(kind, count, _name(dtype), dtype.itemsize, None, root)


def exchange(dtype: torch.dtype, sends: Sequence[int], receives: Sequence[int], rank: int) -> Call:
    if sends[rank] != receives[rank]:
        raise ValueError(
            f"rank {rank} sends itself {sends[rank]} elements, but expects {receives[rank]}"
        )
    name = _name(dtype)
    return Call("all_to_all", 0, name, dtype.itemsize, None, None, tuple(sends), tuple(receives))


def split_exchange(
    tensor: Tensor, output: Tensor, sends: Splits, receives: Splits, rank: int, size: int
) -> Call:
    """The splits are of each tensor's first dimension, and none means even splits."""
    check_dtypes([output], tensor)
    sent = () if sends is None else tuple(map(int, sends))
    taken = () if receives is None else tuple(map(int, receives))
    return _split_exchange(tensor.dtype, tensor.shape, sent, output.shape, taken, rank, size)


@lru_cache(maxsize=512)
def _split_exchange(
    dtype: torch.dtype,
    input_shape: torch.Size,
    sends: tuple[int, ...],
    output_shape: torch.Size,
    receives: tuple[int, ...],
    rank: int,
    size: int,
) -> Call:
    sent = _lengths(input_shape, sends, size, "input")
    return exchange(dtype, sent, _lengths(output_shape, receives, size, "output"), rank)


def _lengths(shape: torch.Size, splits: Sequence[int], size: int, what: str) -> list[int]:
    rows = shape[0] if shape else 1
    if not splits:
        if rows % size:
            raise ValueError(f"the {what}'s {rows} rows do not divide among {size} ranks")
        splits = [rows // size] * size
    if len(splits) != size or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(
            f"the {what} splits {list(splits)} must be {size} sizes that add up to its {rows} rows"
        )
    row = shape[1:].numel()
    return [split * row for split in splits]


def with_shape(call: Call, inputs: list[Tensor], outputs: list[Tensor]) -> Call:
    """The same call, which ranks then match only if their tensors have one shape."""
    gathers = call.kind in ("all_gather", "gather")
    own, blocks = (inputs, outputs) if gathers else (outputs, inputs)
    # These lists may state a different shape for each rank.
    is_listed = call.kind in ("all_gather", "reduce_scatter")
    if call.kind == "all_to_all" or (is_listed and len({block.shape for block in blocks}) > 1):
        return call
    return call._replace(shape=tuple(own[0].shape))


def own_timeout(opts: Any) -> float | None:
    """The seconds that a call's options give it. torch's value for none is negative."""
    seconds: float = opts.timeout.total_seconds()
    return seconds if seconds > 0 else None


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


def check_list(
    lists: Sequence[Any],
    other: Tensor | Sequence[Tensor],
    size: int,
    what: str,
    only_at: int | None = None,
) -> list[Tensor]:
    """One tensor a rank, wrapped as `other` is. All have its size, or the one `only_at`."""
    tensors, like = lists if isinstance(other, Tensor) else only(lists, "list"), only(other)
    check_one_each(tensors, size, what)
    check_dtypes(tensors, like)
    for index, tensor in enumerate(tensors):
        if tensor.numel() != like.numel() and only_at in (None, index):
            raise ValueError(
                f"{what} {index} has {tensor.numel()} elements, but needs {like.numel()}"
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


@lru_cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
