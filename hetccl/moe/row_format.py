"""A token as it travels: one row of bytes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 16


class RowFormat(NamedTuple):
    """Its values; if those are FP8, their scales and the name of their format; and a tail."""

    hidden: int
    dtype: torch.dtype  # uint8 for FP8
    scales: int = 0
    words: int = 0

    @property
    def nbytes(self) -> int:
        return _aligned(self._scales_at + 4 * (self.scales + bool(self.scales) + self.words))

    def empty(self, rows: int, device: torch.device) -> Tensor:
        return torch.empty(rows, self.nbytes, dtype=torch.uint8, device=device)

    def values_of(self, rows: Tensor) -> Tensor:
        return rows.view(self.dtype)[:, : self.hidden]

    def scales_of(self, rows: Tensor) -> Tensor:
        first = self._scales_at // 4
        return rows.view(torch.float32)[:, first : first + self.scales]

    def formats_of(self, rows: Tensor) -> Tensor:
        return rows.view(torch.int32)[:, self._scales_at // 4 + self.scales]

    def tail_of(self, rows: Tensor) -> Tensor:
        first = self._scales_at // 4 + self.scales + bool(self.scales)
        return rows.view(torch.int32)[:, first : first + self.words]

    @property
    def _scales_at(self) -> int:
        return _aligned(self.hidden * self.dtype.itemsize)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
