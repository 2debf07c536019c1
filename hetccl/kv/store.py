"""A store of KV blocks, in a folder that any number of ranks and jobs can share."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..common.settings import parse_path
from .block_folder import BlockFolder
from .blockfile import Block
from .errors import CacheMiss
from .layout import Layout, Tokens, ids_of

# torch aligns its own tensors to a cache line, and numpy does not.
_ALIGNMENT = 64


class Store:
    """Saves and loads the KV of one model in a folder.

    `limit` bounds the total size of the folder's blocks, including the blocks of other models.
    """

    def __init__(
        self, folder: str | os.PathLike[str], layout: Layout, limit: int | str | None = None
    ) -> None:
        self.folder, self.layout = parse_path(folder).absolute(), layout
        self._block_folder = BlockFolder(self.folder, layout, limit)

    def lookup(self, tokens: Tokens) -> int:
        """Returns how many of the first tokens have blocks. Blocks are verified only when read."""
        return (
            self._block_folder.count(self.layout._keys(ids_of(tokens))) * self.layout.block_tokens
        )

    def load(self, tokens: Tokens) -> list[Tensor]:
        """Returns each layer's KV on the CPU, for the longest prefix whose blocks are intact."""
        layout, keys = self.layout, self.layout._keys(ids_of(tokens))
        folder, blocks = self._block_folder, list[Block]()
        count = folder.count(keys) * layout.block_tokens
        layers = _empty(layout, count)
        while count and not blocks:
            try:
                blocks = folder.open(keys[: count // layout.block_tokens])
                folder.read(blocks, 0, list(layers))
            except CacheMiss as miss:
                count = miss.tokens
            except BaseException:
                folder.close(blocks)
                raise
        folder.close(blocks)
        return list(layers[:, :count])

    def save(self, tokens: Tokens, layers: Sequence[Tensor]) -> int:
        """Saves `layers`, the KV of a prefix of `tokens`. Returns the number of new blocks."""
        ids, lengths = ids_of(tokens), {len(kv) for kv in layers}
        for index, kv in enumerate(layers):
            self.layout._check(f"layer {index}", kv)
        if len(layers) != self.layout.layers or len(lengths) > 1 or max(lengths) > len(ids):
            raise ValueError(
                f"{len(layers)} layers of {sorted(lengths)} tokens were given; the store needs "
                f"{self.layout.layers} of one length, which is at most the {len(ids)} tokens'"
            )
        return self._block_folder.write(self.layout._keys(ids[: max(lengths)]), 0, layers)

    def stats(self) -> dict[str, int]:
        """Counts the bytes read and the blocks saved, evicted or found bad by this Store object."""
        return self._block_folder.files.stats()


def _empty(layout: Layout, tokens: int) -> Tensor:
    shape = layout.layers, tokens, *layout.shape
    if not tokens:
        return torch.empty(shape, dtype=layout.dtype, device="cpu")
    # numpy asks for huge pages, and torch does not. Page faults would take longer than the read.
    nbytes = layout.layers * tokens * layout._row_bytes
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes]
    return torch.from_numpy(aligned).view(layout.dtype).view(shape)
