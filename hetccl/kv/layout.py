"""The shape of a model's KV, and the keys under which its blocks are stored."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Tokens = Sequence[int] | Tensor
Ids = NDArray[np.int64]
# Not every device can index FP8, so elements move as integers of their size.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def ids_of(tokens: Tokens | Ids) -> Ids:
    """Converts one sequence of token ids, or a batch of one, to little-endian int64."""
    ids = np.asarray(tokens.cpu() if isinstance(tokens, Tensor) else tokens)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"tokens are {ids.dtype} {list(ids.shape)}; give one sequence of ids")
    return ids.astype("<i8")


def chained_hashes(ids: Ids, size: int, digest: bytes, prefix: bytes = b"") -> Iterator[bytes]:
    """Hashes each whole block of `size` tokens after the previous hash, beginning with `digest`."""
    for end in range(size, len(ids) + 1, size):
        yield (digest := hashlib.sha256(prefix + digest + ids[end - size : end].tobytes()).digest())


@dataclass(frozen=True)
class Layout:
    """Describes a model's KV. `shape` is the shape of one token's KV in one layer.

    `model` is any text that identifies the model. Models that compute different KV need different
    texts, or they would load each other's blocks.
    """

    model: str
    layers: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    block_tokens: int = 64

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        sizes = self.layers, self.block_tokens, *self.shape
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"{self} has a size that is not a whole number of at least 1")
        if not (isinstance(self.model, str) and isinstance(self.dtype, torch.dtype)):
            raise ValueError(f"{self} needs text for its model, and a dtype of torch's")

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 hash of all five fields, in hex."""
        fields = self.model, self.layers, self.shape, name_of(self.dtype), self.block_tokens
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()

    @cached_property
    def _row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def _keys(self, ids: Ids) -> list[str]:
        """Returns a key for each whole block: a hash of the layout and all tokens up to its end."""
        first = bytes.fromhex(self.fingerprint)
        return [digest.hex() for digest in chained_hashes(ids, self.block_tokens, first)]

    def _check(self, what: str, kv: Tensor) -> None:
        if not kv.dim() or kv.shape[1:] != self.shape or kv.dtype != self.dtype:
            wanted = ", ".join(map(str, ("tokens", *self.shape)))
            raise ValueError(
                f"{what} is {kv.dtype} {list(kv.shape)}; the layout needs {self.dtype} [{wanted}]"
            )
