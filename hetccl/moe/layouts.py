"""Arranges the rows of a rank's token buffer in the order that its experts take them."""

from __future__ import annotations

from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .kernels import MOST_WARPS
from .route import Route
from .rows import Holes


class Layout(NamedTuple):
    """The mapping between the token buffer and the experts' input rows."""

    # For each of the experts' rows, the row of the token buffer that it copies, or -1.
    picks: Tensor
    holes: Holes
    # For each row of the token buffer, the experts' rows that copy it, padded with -1.
    rows: Tensor
    counts: Tensor
    # The first row of each expert, and then the end of the last. None in the flat layout.
    offsets: Tensor | None = None


class Arrangement(NamedTuple):
    """How the rows of a new dispatch are to be laid out.

    "flat" has one row for each token, in order of source rank. "expert_major" has one for each
    token and expert, grouped by expert, and pads each expert's rows to a multiple of `alignment`.
    "batched" gives each expert room for every token, as DeepEP does.
    """

    kind: Literal["flat", "expert_major", "batched"]
    alignment: int = 1
    # What becomes of the rows that copy no token.
    padding: Holes = Holes.ZERO

    def room(self, route: Route) -> int:
        """The rows that each expert gets, or 0 if it gets what it needs."""
        return route.capacity if self.kind == "batched" else 0

    def most_rows(self, route: Route, topk: int) -> int:
        """The most rows that the layout could need, whatever arrives."""
        experts = len(route.placement.own)
        if self.kind != "expert_major":
            return route.capacity * (experts if self.kind == "batched" else 1)
        most = route.capacity * topk + experts * (self.alignment - 1)
        return most + -most % self.alignment

    def lay_out(self, route: Route) -> Layout:
        """The layout of the rows that have arrived on `route`."""
        if self.kind == "flat":
            layout = flat(route)
        elif sizes := route.sizes:
            layout = _by_known_counts(route, sizes.by_expert, self.alignment)
        else:
            length = self.most_rows(route, route.ids.shape[1])
            layout = _by_expert(route, length, Holes.ZERO, self.alignment, self.room(route))
        return layout._replace(holes=self.padding) if layout.holes else layout


def flat(route: Route, length: int | None = None) -> Layout:
    """Lays out one row for each token, in order of source rank. `length` pads with zero rows."""
    ids, sizes = _in_order(route, route.ids), route.sizes
    wanted = (ids < len(route.placement.own)).any(1)
    rows = torch.where(wanted, wanted.cumsum(0) - 1, -1)[:, None]
    holes = Holes.NONE if sizes and length is None else Holes.ZERO
    counts = _on_the_host(sizes.by_expert) if sizes else _counts(route)[:-1]
    return Layout(*_both_ways(route, rows, length or route.capacity, holes), counts)


def _by_known_counts(route: Route, counts: list[int], alignment: int) -> Layout:
    starts = list(accumulate((count + -count % alignment for count in counts), initial=0))
    layout = _by_expert(route, starts[-1], Holes.ZERO if alignment > 1 else Holes.NONE, alignment)
    return layout._replace(counts=_on_the_host(counts), offsets=_on_the_host(starts))


def _on_the_host(numbers: list[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _in_order(route: Route, rows: Tensor) -> Tensor:
    return rows if route.order is None else rows[route.order]


def counts_of(ids: Tensor, experts: int) -> Tensor:
    """Counts each id from 0 to `experts`, where the id `experts` means "no expert".

    `torch.bincount` is avoided because it waits for the device.
    """
    ids = ids.flatten()
    return ids.new_zeros(experts + 1).index_add_(0, ids, ids.new_ones(1).expand(len(ids)))


def _counts(route: Route) -> Tensor:
    return counts_of(route.ids, len(route.placement.own))


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _by_expert(
    route: Route, length: int, holes: Holes, alignment: int = 1, room: int = 0
) -> Layout:
    """Groups `length` rows by expert. Each expert gets `room` rows, or if 0, what it needs."""
    ids, experts = route.ids, len(route.placement.own)
    if fused := route.peers.fused:
        sizes = length, ids.numel(), experts, experts + 1, MOST_WARPS * experts
        picks, rows, counts, offsets, _ = found = [ids.new_empty(size) for size in sizes]
        order = 0 if route.order is None else route.order
        fused(
            "by_expert",
            1,
            ids,
            order,
            len(rows),
            ids.shape[1],
            experts,
            alignment,
            room,
            length,
            *found,
        )
        return Layout(picks, holes, rows.view(ids.shape), counts, offsets)
    counts = _counts(route)
    offsets = _starts(torch.full_like(counts, room) if room else counts + -counts % alignment)
    chosen, entries = _in_order(route, ids).flatten().int().sort(stable=True)
    rows = torch.arange(len(entries), device=ids.device) + (offsets - _starts(counts))[chosen]
    rows.clamp_(max=length - 1).masked_fill_(chosen == experts, -1)
    rows = torch.empty_like(rows).scatter_(0, entries, rows).view(ids.shape)
    return Layout(*_both_ways(route, rows, length, holes), counts[:-1], offsets)


def _both_ways(
    route: Route, rows: Tensor, length: int, holes: Holes
) -> tuple[Tensor, Holes, Tensor]:
    """Returns a Layout's `picks`, `holes` and `rows`, given `rows` in `route.order`."""
    if route.order is not None:
        rows = torch.empty_like(rows).index_copy_(0, route.order, rows)
    # Writes to index -1 land in the extra last entry, which is dropped.
    picks = rows.new_full((length + 1,), -1)
    picks[rows] = torch.arange(len(rows), device=rows.device)[:, None]
    return picks[:-1], holes, rows
