"""What an exchange of rows is for, and which of its inputs need a gradient on any rank.

A backward pass exchanges rows too, so every rank must run it if one does. Ranks therefore tell each
other what needs a gradient, and a rank whose own tensors need none joins autograd's graph anyway.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

# The bits of `Errand.needs`. The last only says that autograd is on.
ROWS, WEIGHTS, GRAD_MODE = 1, 2, 4


class Operation:
    """`name` must be the same on every rank. `needs` is this rank's, until it hears the others'."""

    def __init__(self, name: str) -> None:
        self.name, self.needs = name, 0
        # Whether the ranks tell each other their needs, and whether this rank waits to read them.
        self.sends_needs = self.reads_needs = False

    @classmethod
    def differentiable(
        cls, name: str, rows: Tensor, weights: Tensor | None, is_idle: bool
    ) -> Operation:
        """Reading from a device means waiting for it, which only an idle rank can afford."""
        op = cls(name)
        op.sends_needs = True
        if torch.is_grad_enabled():
            for_weights = weights is not None and weights.requires_grad
            op.needs = GRAD_MODE | ROWS * rows.requires_grad | WEIGHTS * for_weights
            op.reads_needs = is_idle or rows.is_cpu
        return op

    def merge_needs(self, needs: Iterable[int]) -> None:
        for each in needs:
            self.needs |= each

    def tracked(self, tensor: Tensor, bit: int) -> Tensor:
        """An input for autograd: `tensor`, or a stand-in if only other ranks' need a gradient."""
        if self.needs & bit and not tensor.requires_grad:
            return torch.empty_like(tensor, requires_grad=True)
        return tensor
