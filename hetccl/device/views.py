"""Views of raw memory as flat tensors, so that torch's kernels can work on it."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from .memory import Place


def window(plain: Tensor, offset: int, nbytes: int, dtype: torch.dtype) -> Tensor:
    """A range of bytes in the contiguous tensor `plain`, as a flat tensor of `dtype`."""
    # `data` has its own version counter. As with NCCL, autograd must not see a collective as an
    # in-place change.
    data, itemsize = plain.data, plain.itemsize
    if offset % itemsize or nbytes % itemsize:
        flat = data.as_strided((data.numel(),), (1,)).view(torch.uint8)[offset : offset + nbytes]
    else:
        flat = data.as_strided(
            (nbytes // itemsize,), (1,), data.storage_offset() + offset // itemsize
        )
    return flat if flat.dtype == dtype else flat.view(dtype)


def tensor_at(place: Place, nbytes: int, dtype: torch.dtype) -> Tensor:
    """The bytes at a place on the host or the device, as a flat tensor of `dtype`."""
    if place.base is None:
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(place.address), dtype=dtype)
    return window(place.base, place.address - place.base.data_ptr(), nbytes, dtype)
