"""Autograd functions for dispatch and combine. The backward pass of each is the other."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import exchange
from .delivery import Wanted
from .layouts import Layout
from .operation import Operation
from .route import Route
from .rows import blocks


class Dispatch(torch.autograd.Function):
    """Attaches the results of a finished dispatch to its tokens and weights in autograd's graph.

    The results are the rows, an empty anchor tensor for `Combine`, and the weights if any were
    sent. The gradient passes through FP8 quantisation unchanged.
    """

    @staticmethod
    def forward(
        context: Any,
        route: Route,
        layout: Layout,
        results: Any,
        tokens: Tensor,
        weights: Tensor | None,
    ) -> Any:
        context.route, context.layout = route, layout
        return results

    @staticmethod
    @once_differentiable
    def backward(
        context: Any, of_rows: Tensor, of_anchor: Tensor, of_weights: Tensor | None = None
    ) -> Any:
        route, layout, (*_, for_tokens, for_weights) = (
            context.route,
            context.layout,
            context.needs_input_grad,
        )
        tokens = weights = None
        if for_tokens:
            op = Operation("the backward pass of dispatch")
            tokens = exchange.send_back(op, route, layout, of_rows, None)()
        if for_weights and of_weights is not None:
            is_here = route.ids < len(route.placement.own)
            each = torch.arange(len(of_weights), device=of_weights.device)[:, None]
            op = Operation("the backward pass of dispatch, for the weights,")
            weights = exchange.send_back(
                op, route, layout._replace(rows=each), of_weights * is_here, None
            )()
        return None, None, None, tokens, weights


class Combine(torch.autograd.Function):
    """Attaches the result of a finished combine to the experts' rows and the received weights.

    `anchor` is an output of the dispatch. It makes this rank join the dispatch's backward pass even
    if its experts got no token, so that their output does not depend on their input.
    """

    @staticmethod
    def forward(
        context: Any,
        route: Route,
        layout: Layout,
        result: tuple[Tensor],
        rows: Tensor,
        weights: Tensor,
        anchor: Tensor | None,
    ) -> Tensor:
        context.route, context.layout = route, layout
        if layout.offsets is not None:
            context.save_for_backward(rows if weights.requires_grad else None, weights)
        return result[0]

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_tokens: Tensor) -> Any:
        layout: Layout = context.layout
        op, wanted = Operation("the backward pass of combine"), Wanted(layout, of_tokens.dtype)
        of_rows = exchange.dispatch(op, context.route, of_tokens, None, wanted)().rows
        assert isinstance(of_rows, Tensor)
        if layout.offsets is None:
            return None, None, None, of_rows, None, None
        rows, weights = context.saved_tensors
        # An index of -1 selects the extra last entry, which stands for "no row".
        dots, factors = (weights.new_zeros(len(of_rows) + 1) for _ in range(2))
        factors[layout.rows] = weights
        for some in blocks(len(of_rows), of_rows):
            gradient = of_rows[some].float()
            if rows is not None:
                dots[:-1][some] = (gradient * rows[some]).sum(1)
            of_rows[some] = gradient * factors[:-1][some, None]
        return None, None, None, of_rows, None if rows is None else dots[layout.rows], None
