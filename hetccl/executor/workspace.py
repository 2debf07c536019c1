"""Scratch memory that the calls on one lease share."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ..device.memory import Place


class Workspace:
    """A block of `nbytes` on a device, which is allocated only when a call first needs it."""

    def __init__(self, allocate: Callable[[int], Tensor], nbytes: int) -> None:
        self._allocate, self.nbytes = allocate, nbytes
        self._block: Tensor | None = None

    def tensor(self) -> Tensor:
        if self._block is None:
            self._block = self._allocate(self.nbytes)
        return self._block

    def place(self) -> Place:
        block = self.tensor()
        return Place(block.data_ptr(), block)

    def release(self) -> None:
        self._block = None
