"""A digest of a tensor's bits that comes out the same on every vendor's device.

The tensor is viewed as rows of 16-bit words. The device takes a weighted sum of each row, and the
host hashes the sums. Nothing overflows or rounds, so the order of addition does not matter.

The weights within a row are distinct and not zero. So changing one word, or swapping two different
words, always changes the row's sum. Any other change goes unnoticed about once in 2**31.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..common.log import warn_once

_ROW = 1 << 14
# How many words are summed at once. On a CPU the products should fit the cache, while a device
# should get few kernel launches.
_HOST_CHUNK, _DEVICE_CHUNK = 8 * _ROW, 512 * _ROW
_HOST = torch.device("cpu")


def fingerprints(tensors: Iterable[Tensor]) -> list[int]:
    """Returns a 63-bit digest of each tensor's elements in logical order, whatever its strides."""
    # Queue all the sums before waiting for the first.
    sums = [_row_sums(each if adds_exactly(each.device) else each.cpu()) for each in tensors]
    digests = (hashlib.blake2b(each.cpu().numpy().tobytes(), digest_size=8) for each in sums)
    return [int.from_bytes(digest.digest(), "little") >> 1 for digest in digests]


@cache
def adds_exactly(device: torch.device) -> bool:
    """Tests whether the device computes the row sums exactly.

    Some devices lack 64-bit integer kernels, and some emulate them in floating point.
    """
    words = torch.arange(3 * _ROW + 5, device=_HOST).mul(7919).remainder(1 << 16).sub(1 << 15)
    # Sorting makes the sums grow past the integers that a double holds exactly.
    words = words.sort().values
    weights = np.resize(_weights(_HOST).numpy(), len(words))
    try:
        for probe in (words.to(torch.int16), words.remainder(256).to(torch.uint8)):
            wanted = np.add.reduceat(probe.numpy() * weights, range(0, len(probe), _ROW))
            if _row_sums(probe.to(device)).tolist() != wanted.tolist():
                raise ArithmeticError("its sums are inexact")
    except (ArithmeticError, RuntimeError, TypeError) as error:
        warn_once(f"tensors on {device} are copied to the host to be fingerprinted: {error}")
        return False
    return True


def _row_sums(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return torch.zeros(0, dtype=torch.int64, device=_HOST)
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor of one element may have any stride, but `view` needs a stride of 1.
    flat = flat.as_strided((flat.numel(),), (1,))
    words = flat.view(torch.int16 if flat.itemsize > 1 else torch.uint8)
    weights = _weights(words.device)
    whole = len(words) - len(words) % _ROW
    chunks = words[:whole].split(_HOST_CHUNK if words.is_cpu else _DEVICE_CHUNK) if whole else ()
    blocks = [chunk.view(-1, _ROW) for chunk in chunks]
    if whole < len(words):
        blocks.append(words[whole:].unsqueeze(0))
    return torch.cat([block.long().mul_(weights[: block.size(1)]).sum(1) for block in blocks])


@cache
def _weights(device: torch.device) -> Tensor:
    """Returns a row's weights, which are distinct and below 2**32.

    NumPy never changes RandomState's sequence, so every rank draws the same weights.
    """
    high = np.random.RandomState(0).randint(1, 1 << 18, _ROW, dtype=np.int64)
    low = np.random.RandomState(1).permutation(_ROW)
    return torch.from_numpy(high * _ROW + low).to(device)
