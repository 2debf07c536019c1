"""Names an exchange of rows, and tracks which of its inputs need a gradient on any rank.

A backward pass also exchanges rows, so if one rank runs it then all ranks must. The ranks therefore
tell each other which inputs need a gradient. A rank whose own tensors need none then joins
autograd's graph anyway.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

# The bits of `Operation.needs`: the rows need a gradient, the weights need a gradient, and autograd
# is enabled.
ROWS, WEIGHTS, GRAD_MODE = 1, 2, 4


class Operation:
    """One dispatch or combine, or the backward pass of either.

    `name` must be the same on every rank. `needs` starts with this rank's bits, and `merge_needs`
    adds the bits of the other ranks.
    """

    def __init__(self, name: str) -> None:
        self.name, self.needs = name, 0
        # Whether the ranks send each other their needs, and whether this rank reads the needs that
        # it receives.
        self.sends_needs = self.reads_needs = False

    @classmethod
    def differentiable(
        cls, name: str, rows: Tensor, weights: Tensor | None, is_idle: bool
    ) -> Operation:
        """Returns an operation whose needs are taken from `rows` and `weights`.

        To read its peers' needs, a GPU rank must wait for its device. So it reads them only if it
        `is_idle`, meaning that it has no tokens, rows or experts in this call.
        """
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
        """Returns the tensor to give autograd as the input that `bit` stands for.

        If only other ranks need that gradient, the result is a placeholder that requires one.
        """
        if self.needs & bit and not tensor.requires_grad:
            return torch.empty_like(tensor, requires_grad=True)
        return tensor
