"""How the rows that have reached a rank are laid out for its experts."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .route import Route
from .rows import Holes


class Layout(NamedTuple):
    # For each row that the experts get, its row in the arena or -1.
    picks: Tensor
    holes: Holes
    # For each row of the arena, those of the experts' that are made from it, or -1.
    rows: Tensor
    counts: Tensor
    # Where each expert's rows begin, and where the last end. None if the rows are not by expert.
    offsets: Tensor | None = None


def flat(route: Route, length: int | None = None) -> Layout:
    """A row for each token, by its source's rank."""
    ids, sizes = _in_order(route, route.ids), route.sizes
    wanted = (ids < len(route.placement.own)).any(1)
    rows = torch.where(wanted, wanted.cumsum(0) - 1, -1)[:, None]
    holes = Holes.NONE if sizes and length is None else Holes.ZERO
    counts = _on_the_host(sizes.by_expert) if sizes else _counts(route)[:-1]
    return Layout(*_both_ways(route, rows, length or route.capacity, holes), counts)


def expert_major(route: Route, alignment: int) -> Layout:
    """A row for each token and expert. Each expert's are filled up with zeros to `alignment`."""
    counts, sizes = _counts(route), route.sizes
    offsets = _starts(counts + -counts % alignment)
    rows = _by_expert(route, counts, offsets)
    if not sizes:
        most = route.capacity * route.ids.shape[1] + len(route.placement.own) * (alignment - 1)
        length = most + -most % alignment
        return Layout(*_both_ways(route, rows, length, Holes.ZERO), counts[:-1], offsets)
    starts = list(accumulate((count + -count % alignment for count in sizes.by_expert), initial=0))
    both = _both_ways(route, rows, starts[-1], Holes.ZERO if alignment > 1 else Holes.NONE)
    return Layout(*both, _on_the_host(sizes.by_expert), _on_the_host(starts))


def batched(route: Route) -> Layout:
    """Each expert has room for every token, and its rows past its count hold anything."""
    counts, experts = _counts(route), len(route.placement.own)
    offsets = torch.arange(experts + 1, device=counts.device) * route.capacity
    length = experts * route.capacity
    rows = _by_expert(route, counts, offsets).clamp_(max=length - 1)
    return Layout(*_both_ways(route, rows, length, Holes.SKIP), counts[:-1], offsets)


def _on_the_host(numbers: list[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _in_order(route: Route, rows: Tensor) -> Tensor:
    return rows if route.order is None else rows[route.order]


def counts_of(ids: Tensor, experts: int) -> Tensor:
    """The last is of the id `experts`, which means none. `bincount` would wait for the device."""
    ids = ids.flatten()
    return ids.new_zeros(experts + 1).index_add_(0, ids, ids.new_ones(1).expand(len(ids)))


def _counts(route: Route) -> Tensor:
    return counts_of(route.ids, len(route.placement.own))


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _by_expert(route: Route, counts: Tensor, offsets: Tensor) -> Tensor:
    ids = _in_order(route, route.ids)
    experts, entries = ids.flatten().int().sort(stable=True)
    rows = torch.arange(len(entries), device=ids.device) + (offsets - _starts(counts))[experts]
    rows.masked_fill_(experts == len(route.placement.own), -1)
    return torch.empty_like(rows).scatter_(0, entries, rows).view(ids.shape)


def _both_ways(
    route: Route, rows: Tensor, length: int, holes: Holes
) -> tuple[Tensor, Holes, Tensor]:
    """`rows` are in the route's order."""
    if route.order is not None:
        rows = torch.empty_like(rows).index_copy_(0, route.order, rows)
    # The spare last entry takes those of -1.
    picks = rows.new_full((length + 1,), -1)
    picks[rows] = torch.arange(len(rows), device=rows.device)[:, None]
    return picks[:-1], holes, rows
