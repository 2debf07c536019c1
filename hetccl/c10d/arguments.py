"""Checks of torch's arguments. Each raises ValueError before the group is touched."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from .. import _core
from ..comm.requests import Extras, Request, check_dtypes
from ..planner.call import Counts

Splits = Sequence[int] | None


def only(tensors: Tensor | Sequence[Any], what: str = "tensor") -> Any:
    """Unwraps an argument from the list that c10d puts it in. A direct caller may give no list."""
    if type(tensors) is not list and isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"hetccl takes one {what} a rank, not {len(tensors)}")
    return tensors[0]


def check_rank(rank: int, size: int, what: str) -> int:
    if not 0 <= rank < size:
        raise ValueError(f"{what} {rank} is not in this group, whose ranks are 0 to {size - 1}")
    return rank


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
    """Unwraps a list with a tensor for each rank, which all have the size of `other`.

    With `only_at`, only that rank's tensor must have that size.
    """
    tensors, like = lists if isinstance(other, Tensor) else only(lists, "list"), only(other)
    check_one_each(tensors, size, what)
    check_dtypes(tensors, like)
    for index, tensor in enumerate(tensors):
        if tensor.numel() != like.numel() and only_at in (None, index):
            raise ValueError(
                f"{what} {index} has {tensor.numel()} elements, but needs {like.numel()}"
            )
    return list(tensors)


def split_counts(
    tensor: Tensor, sends: Splits, output: Tensor, receives: Splits, size: int
) -> Counts:
    """The counts of an all-to-all. Splits count rows, and no splits means even ones."""
    counts = _core.split_counts(tensor.shape, sends, output.shape, receives, size)
    if counts is None:
        # Splits may also be tensors or floats, which the core does not read.
        sent, taken = _rows(tensor, sends, size, "input"), _rows(output, receives, size, "output")
        counts = _core.split_counts(tensor.shape, sent, output.shape, taken, size)
        assert counts
    return counts


def refuse_own_block(counts: Counts, rank: int, size: int) -> NoReturn:
    raise ValueError(
        f"rank {rank} sends itself {counts[rank]} elements, but expects {counts[size + rank]}"
    )


def with_shape(request: Request, inputs: list[Tensor], outputs: list[Tensor]) -> Request:
    """The same request, which ranks then match only if their tensors have one shape."""
    kind, op, root, _ = request
    own, blocks = (inputs, outputs) if kind in ("all_gather", "gather") else (outputs, inputs)
    # These lists may state a different shape for each rank.
    is_listed = kind in ("all_gather", "reduce_scatter")
    if kind == "all_to_all" or (is_listed and len({block.shape for block in blocks}) > 1):
        return request
    return kind, op, root, Extras(shape=tuple(own[0].shape))


def _rows(tensor: Tensor, splits: Splits, size: int, what: str) -> list[int]:
    rows = tensor.shape[0] if tensor.shape else 1
    given = [] if splits is None else list(map(int, splits))
    if not given and rows % size:
        raise ValueError(f"the {what}'s {rows} rows do not divide among {size} ranks")
    if given and (len(given) != size or min(given) < 0 or sum(given) != rows):
        raise ValueError(
            f"the {what} splits {given} must be {size} sizes that add up to its {rows} rows"
        )
    return given
