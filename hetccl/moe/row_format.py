"""The format of a token on the wire: one row of bytes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 16


class RowFormat(NamedTuple):
    """The fields of a row, with methods that view each field in a uint8 tensor of rows.

    A row starts with `hidden` values of `dtype`. An FP8 row then has `scales` float32 scales and an
    int32 that names its FP8 format. The tail is `words` 32-bit words, which hold router weights and
    then expert ids. The values and the whole row are each padded to 16 bytes.
    """

    hidden: int
    dtype: torch.dtype  # uint8 for FP8
    scales: int = 0
    words: int = 0

    @property
    def nbytes(self) -> int:
        return _aligned(self.tail_at + 4 * self.words)

    def empty(self, rows: int, device: torch.device) -> Tensor:
        return torch.empty(rows, self.nbytes, dtype=torch.uint8, device=device)

    def values_of(self, rows: Tensor) -> Tensor:
        return rows.view(self.dtype)[:, : self.hidden]

    def scales_of(self, rows: Tensor) -> Tensor:
        first = self.scales_at // 4
        return rows.view(torch.float32)[:, first : first + self.scales]

    def formats_of(self, rows: Tensor) -> Tensor:
        return rows.view(torch.int32)[:, self.scales_at // 4 + self.scales]

    def tail_of(self, rows: Tensor) -> Tensor:
        first = self.tail_at // 4
        return rows.view(torch.int32)[:, first : first + self.words]

    @property
    def scales_at(self) -> int:
        return _aligned(self.hidden * self.dtype.itemsize)

    @property
    def tail_at(self) -> int:
        return self.scales_at + 4 * (self.scales + bool(self.scales))


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
