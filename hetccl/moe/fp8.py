"""The vendors' two kinds of FP8, whose bytes mean different numbers."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# Values to one scale, and the least magnitude that a scale is made for.
BLOCK, FLOOR = 128, 1e-4
# A row on the wire names its format by the index here.
FORMATS = torch.float8_e4m3fn, torch.float8_e4m3fnuz


class Fp8(NamedTuple):
    """The numbers are `values` times `scales`, which have one for each 128 values of a row."""

    values: Tensor
    scales: Tensor


class Tables(NamedTuple):
    """Each is indexed first by the format that a row came in."""

    numbers: Tensor  # what each byte means
    bytes: Tensor  # each byte in the receiver's format
    factors: Tensor  # what a scale is then multiplied by


@cache
def tables(own: torch.dtype, device: torch.device) -> Tables:
    every = torch.arange(256, dtype=torch.uint8, device="cpu")
    numbers = torch.stack([every.view(kind).float() for kind in FORMATS])
    # Halved, the values of the wider format fit the other exactly.
    halved = [torch.finfo(kind).max > torch.finfo(own).max for kind in FORMATS]
    factors = torch.tensor(halved, device="cpu") + 1.0
    converted = (numbers / factors[:, None]).to(own).view(torch.uint8)
    return Tables(numbers.to(device), converted.to(device), factors.to(device))
