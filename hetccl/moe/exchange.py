"""Packs tokens and weights into rows, sends them along a route, and sends the sums back.

Autograd sees nothing here; gradients.py adds the results to its graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

import torch
from torch import Tensor

from . import fp8
from .fp8 import Fp8
from .layouts import Layout
from .operation import Operation
from .route import Route
from .row_format import RowFormat
from .rows import Terms

# Whether to send tokens as FP8, and if so whether to round the scales up to powers of two.
Quantising = Literal["no", "exact", "powers of two"]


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

    def unpacked(self, layout: Layout, dtype: torch.dtype | None) -> Tensor | Fp8:
        """As `unpack`, into a new tensor of `dtype`. If `dtype` is None, the result is FP8."""
        out = allocate_rows(
            self._route, len(layout.picks), self._row_format.hidden, dtype, self._row_format.scales
        )
        self.unpack(layout, out)
        return out


def allocate_rows(
    route: Route, rows: int, hidden: int, dtype: torch.dtype | None, scales: int
) -> Tensor | Fp8:
    """Allocates rows of `dtype`, or if `dtype` is None, FP8 rows with `scales` scales each."""
    device = route.peers.device
    values = torch.empty(rows, hidden, dtype=dtype or route.peers.rows.fp8_dtype, device=device)
    return values if dtype else Fp8(values, values.new_empty(rows, scales, dtype=torch.float32))


def row_format_for(hidden: int, dtype: torch.dtype, quantises: bool, words: int) -> RowFormat:
    """Returns the format for tokens of `dtype`, followed by `words` words of weights and ids."""
    if not quantises:
        return RowFormat(hidden, dtype, 0, words)
    if hidden % fp8.BLOCK:
        raise ValueError(f"FP8 needs a hidden size that {fp8.BLOCK} divides, and not {hidden}")
    return RowFormat(hidden, torch.uint8, hidden // fp8.BLOCK, words)


@torch.no_grad()
def send(
    op: Operation,
    route: Route,
    tokens: Tensor | Fp8,
    weights: Tensor | None,
    quantising: Quantising = "no",
    send_only: bool = False,
) -> AbstractContextManager[Arrived]:
    """Starts sending tokens and their weights to their experts' ranks.

    Entering the returned context waits for the peers' tokens.
    """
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
