"""Checks that fail on every rank together, so that none is left waiting in a collective."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

from ..c10d.gathering import gather_json

T = TypeVar("T")


def gather(
    prepare: Callable[[], T],
    group: dist.ProcessGroup | None,
    common: Callable[[], Mapping[str, object]] = dict,
) -> dict[int, T]:
    """What `prepare` returns on each member, through JSON, by world rank and in the group's order.

    Every member raises ValueError if a callback raises on one, or if a value of `common` differs.
    """
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the group; call this only on members")
    failure = None
    try:
        mine: tuple[Any, ...] = None, prepare(), common()
    except Exception as error:
        failure = error
        mine = str(error) if isinstance(error, ValueError) else repr(error), None, None
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    complaints, results, values = zip(*gather_json(mine, group), strict=True)
    for rank, complaint in zip(ranks, complaints, strict=True):
        if complaint is not None:
            raise ValueError(f"rank {rank}: {complaint}") from failure
    for rank, theirs in zip(ranks, values, strict=True):
        for name, value in values[0].items():
            if theirs.get(name) != value:
                raise ValueError(
                    f"{name} is {value} on rank {ranks[0]}, but {theirs.get(name)} on rank {rank}; "
                    "make it the same on every rank"
                )
    return dict(zip(ranks, results, strict=True))


def integer(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} is {value!r}; give an integer of at least {least}")
    return operator.index(value)
