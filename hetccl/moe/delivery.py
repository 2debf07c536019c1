"""What a dispatch is asked to deliver on a rank, and what it has delivered."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .fp8 import BLOCK, Fp8
from .layouts import Arrangement, Layout
from .route import Route
from .row_format import RowFormat

# Whether to send tokens as FP8, and if so whether to round the scales up to powers of two.
Quantising = Literal["no", "exact", "powers of two"]


class Batches(NamedTuple):
    """The results of DeepEP's low-latency dispatch, which its caller gets before they are filled.

    `values` and `scales` have a batch of rows for each local expert. `scales` is None unless the
    values are FP8. If it is int32, each element has the exponents of four scales.
    """

    values: Tensor
    scales: Tensor | None
    counts: Tensor

    def take_scales(self, scales: Tensor) -> None:
        """Copies float32 scales, with a row for each row of every batch."""
        assert self.scales is not None
        if self.scales.dtype == torch.int32:
            scales = (scales.view(torch.int32) >> 23).byte().view(torch.int32)
        self.scales.copy_(scales.unflatten(0, self.values.shape[:2]))


class Wanted(NamedTuple):
    """How a dispatch's rows are to be delivered."""

    # An arrangement for a new route, or the layout of the route's first dispatch. With None, only
    # the weights are delivered.
    layout: Arrangement | Layout | None
    # The rows' dtype, or None for FP8.
    dtype: torch.dtype | None = None
    # Where the rows go, in place of new tensors.
    batches: Batches | None = None
    # For each local expert, a total to which a new route's counts are added.
    load: Tensor | None = None

    def allocate(self, route: Route, rows: int, row_format: RowFormat) -> Tensor | Fp8:
        """Room for the rows. The scales are new and float32 even if there are `batches`."""
        dtype, device = self.dtype or route.peers.rows.fp8_dtype, route.peers.device
        if self.batches:
            values = self.batches.values.flatten(0, 1)
        else:
            values = torch.empty(rows, row_format.hidden, dtype=dtype, device=device)
        if self.dtype:
            return values
        return Fp8(values, values.new_empty(rows, row_format.scales, dtype=torch.float32))


class Delivered(NamedTuple):
    """The experts' rows and their layout, and the router weights if any were sent.

    `weights` has a row for each row of the token buffer, with 0 for remote experts.
    """

    rows: Tensor | Fp8 | None
    layout: Layout | None
    weights: Tensor | None


def row_format_for(hidden: int, dtype: torch.dtype, quantises: bool, words: int) -> RowFormat:
    """Returns the format for tokens of `dtype`, followed by `words` words of weights and ids."""
    if not quantises:
        return RowFormat(hidden, dtype, 0, words)
    if hidden % BLOCK:
        raise ValueError(f"FP8 needs a hidden size that {BLOCK} divides, and not {hidden}")
    return RowFormat(hidden, torch.uint8, hidden // BLOCK, words)
