"""Packs tokens and weights into rows, sends them along a route, and sends the sums back.

Autograd sees nothing here; gradients.py adds the results to its graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from . import fp8
from .delivery import Delivered, Quantising, Wanted, row_format_for
from .fp8 import Fp8
from .fused_route import FusedRoute
from .layouts import Arrangement, Layout
from .low_latency import LatencyRoute
from .operation import Operation
from .route import PackingRoute, Route
from .row_format import RowFormat
from .rows import Terms


class Arrived:
    """The rows that a dispatch has delivered. Valid only inside the `with` block of `send`."""

    def __init__(
        self, route: Route, row_format: RowFormat, token_buffer: Tensor, width: int
    ) -> None:
        self._route, self._row_format, self._token_buffer, self._width = (
            route,
            row_format,
            token_buffer,
            width,
        )

    def weights(self) -> Tensor:
        """Returns the router weights of each row of the token buffer, with 0 for remote experts."""
        sent = self._row_format.tail_of(self._token_buffer)[:, : self._width].view(torch.float32)
        return sent.where(self._route.ids < len(self._route.placement.own), 0)

    def unpack(self, layout: Layout, out: Tensor | Fp8) -> None:
        """Copies the tokens into `out`, arranged by `layout`, converting FP8 as `out` requires."""
        row_format, token_buffer, rows = (
            self._row_format,
            self._token_buffer,
            self._route.peers.rows,
        )
        if not row_format.scales:
            assert isinstance(out, Tensor)
            return rows.gather(row_format.values_of(token_buffer), layout.picks, out, layout.holes)
        if isinstance(out, Fp8):
            out = Fp8(out.values.view(torch.uint8), out.scales)
        source = Fp8(row_format.values_of(token_buffer), row_format.scales_of(token_buffer))
        rows.restore(source, row_format.formats_of(token_buffer), layout.picks, out, layout.holes)

    def deliver(self, wanted: Wanted) -> Delivered:
        route, layout, batches = self._route, wanted.layout, wanted.batches
        weights = self.weights() if self._width else None
        if not layout:
            return Delivered(None, None, weights)
        if isinstance(layout, Arrangement):
            layout = layout.lay_out(route)
            if wanted.load is not None:
                wanted.load.add_(layout.counts)
        self.unpack(layout, rows := wanted.allocate(route, len(layout.picks), self._row_format))
        if batches:
            assert isinstance(route, LatencyRoute)
            route.fixed.watch_overflow(batches.counts.copy_(layout.counts).max() - route.capacity)
            if isinstance(rows, Fp8):
                batches.take_scales(rows.scales)
        return Delivered(rows, layout, weights)


@torch.no_grad()
def dispatch(
    op: Operation,
    route: Route,
    tokens: Tensor | Fp8,
    weights: Tensor | None,
    wanted: Wanted,
    quantising: Quantising = "no",
    send_only: bool = False,
) -> Callable[[], Delivered]:
    """Starts sending tokens and their weights to their experts' ranks.

    The returned function waits for the peers' tokens.
    """
    if isinstance(route, FusedRoute):
        assert isinstance(tokens, Tensor)
        with route.peers.active():
            delivered = route.dispatch(op, tokens, weights, wanted, quantising, send_only)
        route.note_exchange()
        return route.peers.active()(delivered)
    assert isinstance(route, PackingRoute)
    arrival = send(op, route, tokens, weights, quantising, send_only)

    def finish() -> Delivered:
        with arrival as arrived:
            return arrived.deliver(wanted)

    return finish


@torch.no_grad()
def send(
    op: Operation,
    route: PackingRoute,
    tokens: Tensor | Fp8,
    weights: Tensor | None,
    quantising: Quantising = "no",
    send_only: bool = False,
) -> AbstractContextManager[Arrived]:
    """As `dispatch`, but leaves the rows packed. Entering the returned context waits for them."""
    rows, ids, width = (
        route.peers.rows,
        route.unsent_ids,
        0 if weights is None else weights.shape[1],
    )
    words = width + (0 if ids is None else ids.shape[1])
    if isinstance(tokens, Fp8):
        row_format = RowFormat(tokens.values.shape[1], torch.uint8, tokens.scales.shape[1], words)
    else:
        row_format = row_format_for(tokens.shape[1], tokens.dtype, quantising != "no", words)

    def fill(own: Tensor) -> None:
        values, tail = row_format.values_of(own), row_format.tail_of(own)
        if isinstance(tokens, Fp8):
            rows.copy(tokens.values.view(torch.uint8).contiguous(), values)
            row_format.scales_of(own).copy_(tokens.scales)
            row_format.formats_of(own).fill_(fp8.FORMATS.index(tokens.values.dtype))
        elif row_format.scales:
            rows.quantise(
                tokens.contiguous(), values, row_format.scales_of(own), quantising != "exact"
            )
            row_format.formats_of(own).fill_(fp8.FORMATS.index(rows.fp8_dtype))
        else:
            rows.copy(tokens.contiguous(), values)
        if weights is not None:
            tail[:, :width].view(torch.float32).copy_(weights)
        if ids is not None:
            tail[:, width:] = ids

    with route.peers.active():
        dispatching = route.dispatch(op, row_format, fill, send_only)
    route.note_exchange()

    @contextmanager
    def arrival() -> Iterator[Arrived]:
        with torch.no_grad(), route.peers.active(), dispatching as token_buffer:
            yield Arrived(route, row_format, token_buffer, width)

    return arrival()


@torch.no_grad()
def send_back(
    op: Operation,
    route: Route,
    layout: Layout,
    rows: Tensor,
    weights: Tensor | None,
    out: Tensor | None = None,
    send_only: bool = False,
) -> Callable[[], Tensor]:
    """Starts sending the experts' `rows` back to the ranks that their tokens came from.

    The returned function waits, and gives each token's sum of its rows, times `weights` if given.
    """
    total = rows.new_empty(route.tokens, rows.shape[1]) if out is None else out
    with route.peers.active():
        terms = Terms(rows.detach().contiguous(), layout.rows, weights)
        finish = route.combine(op, terms, total, send_only)
    route.note_exchange()

    def result() -> Tensor:
        with route.peers.active():
            finish()
        return total

    return result
