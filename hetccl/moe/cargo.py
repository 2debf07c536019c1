"""Tokens and their weights, sent along a route and unpacked; and sums sent back. No autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

import torch
from torch import Tensor

from . import fp8
from .errand import Errand
from .fp8 import Fp8
from .layouts import Layout
from .route import Route
from .rows import Terms
from .wire import Wire

# Whether to send FP8, and with which scales.
Quantising = Literal["no", "exact", "powers of two"]


class Arrived:
    """An arena, which lasts only as long as the block that yields it."""

    def __init__(self, route: Route, wire: Wire, arena: Tensor, width: int) -> None:
        self._route, self._wire, self._arena, self._width = route, wire, arena, width

    def weights(self) -> Tensor:
        """For each row of the arena. Those of experts that are not here are zero."""
        sent = self._wire.tail_of(self._arena)[:, : self._width].view(torch.float32)
        return sent.where(self._route.ids < len(self._route.placement.own), 0)

    def unpack(self, layout: Layout, out: Tensor | Fp8) -> None:
        wire, arena, rows = self._wire, self._arena, self._route.peers.rows
        if not wire.scales:
            assert isinstance(out, Tensor)
            return rows.gather(wire.values_of(arena), layout.picks, out, layout.holes)
        if isinstance(out, Fp8):
            out = Fp8(out.values.view(torch.uint8), out.scales)
        source = Fp8(wire.values_of(arena), wire.scales_of(arena))
        rows.restore(source, wire.formats_of(arena), layout.picks, out, layout.holes)

    def unpacked(self, layout: Layout, dtype: torch.dtype | None) -> Tensor | Fp8:
        """With no `dtype`, as FP8."""
        out = room_for(self._route, len(layout.picks), self._wire.hidden, dtype, self._wire.scales)
        self.unpack(layout, out)
        return out


def room_for(
    route: Route, rows: int, hidden: int, dtype: torch.dtype | None, scales: int
) -> Tensor | Fp8:
    device = route.peers.device
    values = torch.empty(rows, hidden, dtype=dtype or route.peers.rows.fp8_dtype, device=device)
    return values if dtype else Fp8(values, values.new_empty(rows, scales, dtype=torch.float32))


def wire_for(hidden: int, dtype: torch.dtype, quantises: bool, words: int) -> Wire:
    if not quantises:
        return Wire(hidden, dtype, 0, words)
    if hidden % fp8.BLOCK:
        raise ValueError(f"FP8 needs a hidden size that {fp8.BLOCK} divides, and not {hidden}")
    return Wire(hidden, torch.uint8, hidden // fp8.BLOCK, words)


@torch.no_grad()
def send(
    errand: Errand,
    route: Route,
    tokens: Tensor | Fp8,
    weights: Tensor | None,
    quantising: Quantising = "no",
    send_only: bool = False,
) -> AbstractContextManager[Arrived]:
    """Entering waits for the peers' tokens."""
    rows, ids, width = (
        route.peers.rows,
        route.unsent_ids,
        0 if weights is None else weights.shape[1],
    )
    words = width + (0 if ids is None else ids.shape[1])
    if isinstance(tokens, Fp8):
        wire = Wire(tokens.values.shape[1], torch.uint8, tokens.scales.shape[1], words)
    else:
        wire = wire_for(tokens.shape[1], tokens.dtype, quantising != "no", words)

    def fill(own: Tensor) -> None:
        values, tail = wire.values_of(own), wire.tail_of(own)
        if isinstance(tokens, Fp8):
            rows.copy(tokens.values.view(torch.uint8).contiguous(), values)
            wire.scales_of(own).copy_(tokens.scales)
            wire.formats_of(own).fill_(fp8.FORMATS.index(tokens.values.dtype))
        elif wire.scales:
            rows.quantise(tokens.contiguous(), values, wire.scales_of(own), quantising != "exact")
            wire.formats_of(own).fill_(fp8.FORMATS.index(rows.fp8_dtype))
        else:
            rows.copy(tokens.contiguous(), values)
        if weights is not None:
            tail[:, :width].view(torch.float32).copy_(weights)
        if ids is not None:
            tail[:, width:] = ids

    with route.peers.active():
        spreading = route.spread(errand, wire, fill, send_only)
    route.note_exchange()

    @contextmanager
    def arrival() -> Iterator[Arrived]:
        with torch.no_grad(), route.peers.active(), spreading as arena:
            yield Arrived(route, wire, arena, width)

    return arrival()


@torch.no_grad()
def send_back(
    errand: Errand,
    route: Route,
    layout: Layout,
    rows: Tensor,
    weights: Tensor | None,
    out: Tensor | None = None,
    send_only: bool = False,
) -> Callable[[], Tensor]:
    """The call returns each token's sum of the rows that were made from it."""
    total = rows.new_empty(route.tokens, rows.shape[1]) if out is None else out
    with route.peers.active():
        terms = Terms(rows.detach().contiguous(), layout.rows, weights)
        finish = route.collect(errand, terms, total, send_only)
    route.note_exchange()

    def result() -> Tensor:
        with route.peers.active():
            finish()
        return total

    return result
