"""How the ranks of a model divide a block, and which of a block's files hold what a rank needs.

A block consists of pieces: one for each head of each layer, numbered in that order. A part is the
set of pieces that one rank saves.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .header import SUFFIX

MOST_RANKS = 9999
_PART_FILE = re.compile(r"(\d{1,5})-(\d{1,5})\.(\d{1,4})of(\d{1,4})" + re.escape(SUFFIX), re.ASCII)

Pieces = NDArray[np.int64]


class LayerShape(NamedTuple):
    """A layer's KV. `width` is the number of elements that one token has in one head."""

    heads: int
    width: int
    dtype: torch.dtype


class Part(NamedTuple):
    """A run of layers, as one of `size` tensor-parallel ranks has them."""

    first_layer: int
    stop_layer: int
    rank: int
    size: int

    def __str__(self) -> str:
        return f"{self.first_layer}-{self.stop_layer}.{self.rank}of{self.size}"

    def heads(self, total: int) -> range:
        """Returns the rank's heads in a layer of `total` heads. Ranks may share a head."""
        first = self.rank * total // self.size
        return range(first, max(first + 1, (self.rank + 1) * total // self.size))

    def saves(self, total: int) -> bool:
        """Returns whether the rank is the first that has its heads, in a layer of `total` heads."""
        return not self.rank or (self.rank - 1) * total // self.size < self.heads(total).start


# The parts to read, and the pieces to take from each.
Cover = tuple[tuple[Part, Pieces], ...]


class Parts:
    """The parts of one model's blocks."""

    def __init__(self, layers: Sequence[LayerShape], block_tokens: int) -> None:
        self._layers, self.whole = layers, Part(0, len(layers), 0, 1)
        self._firsts = [0, *accumulate(layer.heads for layer in layers)]
        sizes = [block_tokens * layer.width * layer.dtype.itemsize for layer in layers]
        self.piece_bytes = np.repeat(sizes, [layer.heads for layer in layers])
        # A folder has few kinds of part, and every block asks the same questions about them.
        self.held, self.saved = lru_cache(256)(self._held), lru_cache(256)(self._saved)
        self.cover, self._ending = lru_cache(256)(self._cover), lru_cache(256)(self._ending_of)

    def name(self, digest: str, part: Part) -> str:
        """Returns the name of a part's file, within the store's folder."""
        return f"{digest[:2]}/{digest}{self._ending(part)}"

    def simplest(self, part: Part) -> Part:
        """Returns `part` without its rank, if the rank saves every head, as with MLA."""
        every_head = part._replace(rank=0, size=1)
        return every_head if len(self.saved(part)) == len(self.saved(every_head)) else part

    def locate(self, piece: int) -> tuple[int, int]:
        """Returns a piece's layer and head."""
        layer = int(np.searchsorted(self._firsts, piece, "right")) - 1
        return layer, piece - self._firsts[layer]

    def _ending_of(self, part: Part) -> str:
        return SUFFIX if part == self.whole else f"/{part}{SUFFIX}"

    def _held(self, part: Part, only_saved: bool = False) -> Pieces:
        pieces = [
            self._firsts[layer] + head
            for layer in range(part.first_layer, part.stop_layer)
            if not only_saved or part.saves(self._layers[layer].heads)
            for head in part.heads(self._layers[layer].heads)
        ]
        return np.array(pieces, np.int64)

    def _saved(self, part: Part) -> Pieces:
        return self._held(part, only_saved=True)

    def _cover(self, files: frozenset[str] | None, part: Part, only_saved: bool) -> Cover | None:
        """Chooses among a block's files for the pieces of `part`. Returns None if any is absent.

        `files` lists the block's folder, or is None if the block is one whole file.
        """
        stored = [self.whole] if files is None else [*filter(None, map(self._parse, sorted(files)))]
        wanted, cover = self._held(part, only_saved), []
        while len(wanted):
            offers = {each: np.intersect1d(self.saved(each), wanted) for each in stored}
            best = max(offers, key=lambda each: len(offers[each]), default=None)
            if best is None or not len(offers[best]):
                return None
            cover.append((best, offers[best]))
            wanted = np.setdiff1d(wanted, offers[best])
        return tuple(cover)

    def _parse(self, file: str) -> Part | None:
        if not (match := _PART_FILE.fullmatch(file)):
            return None
        part = Part(*map(int, match.groups()))
        is_valid = part.stop_layer <= len(self._layers) and part.rank < part.size
        return part if is_valid and part != self.whole and file == f"{part}{SUFFIX}" else None
