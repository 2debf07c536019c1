"""Memory, seen as flat tensors."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from .memory import Place


def window(plain: Tensor, offset: int, nbytes: int, dtype: torch.dtype) -> Tensor:
    """Bytes of a contiguous tensor, as a flat tensor of `dtype`."""
    # Through `data`, since autograd does not count a collective as a change in place.
    data, itemsize = plain.data, plain.itemsize
    if offset % itemsize or nbytes % itemsize:
        flat = data.as_strided((data.numel(),), (1,)).view(torch.uint8)[offset : offset + nbytes]
    else:
        flat = data.as_strided(
            (nbytes // itemsize,), (1,), data.storage_offset() + offset // itemsize
        )
    return flat if flat.dtype == dtype else flat.view(dtype)


def tensor_at(place: Place, nbytes: int, dtype: torch.dtype) -> Tensor:
    if place.base is None:
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(place.address), dtype=dtype)
    return window(place.base, place.address - place.base.data_ptr(), nbytes, dtype)
