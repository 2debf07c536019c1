"""A rank's paged KV cache, as one load or save sees it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..layout import INTEGERS
from .block_io import Memory
from .parts import LayerShape, Part

Table = Sequence[int] | NDArray[np.integer] | Tensor


class Pages:
    """Tensors of `[pages, heads, page_tokens, width]`, one for each layer, and their block table.

    Block 0 begins at token `start`, counted through the table.
    """

    def __init__(
        self, caches: Sequence[Tensor], table: NDArray[np.int64], start: int, block_tokens: int
    ) -> None:
        self._caches, self._table, self._start = caches, table, start
        self._block_tokens, self._page_tokens = block_tokens, caches[0].shape[2]
        # Whether the core can read and write these pages in place.
        self.is_direct = all(
            cache.is_cpu and (cache.stride(3) == 1 or cache.shape[3] == 1) for cache in caches
        )

    def first_tokens(self, blocks: Sequence[int]) -> NDArray[np.int64]:
        return self._start + np.array(blocks, np.int64) * self._block_tokens

    def memory(self, rows: NDArray[np.intp]) -> Memory:
        """Describes some pieces for the core. `rows` counts through every head of every tensor."""
        address, size, _, heads, _, width, page, head, token, _ = self._fields
        layers = np.stack([address, page * size, token * size, width * size], axis=1)
        layer = np.searchsorted(heads.cumsum(), rows, "right")
        pieces = layers[layer]
        pieces[:, 0] += (rows - (heads.cumsum() - heads)[layer]) * (head * size)[layer]
        return Memory(pieces, self._table, self._page_tokens, self._block_tokens)

    @cached_property
    def _fields(self) -> NDArray[np.int64]:
        """The address, element size, shape and strides of each tensor, as columns."""
        fields = [(c.data_ptr(), c.element_size(), *c.shape, *c.stride()) for c in self._caches]
        return np.array(fields, np.int64).T

    def on_host(self, count: int) -> Pages:
        """Returns empty host memory for `count` blocks, as one page."""
        tokens = count * self._block_tokens
        caches = [
            torch.empty(1, cache.shape[1], tokens, cache.shape[3], dtype=cache.dtype, device="cpu")
            for cache in self._caches
        ]
        return Pages(caches, np.zeros(1, np.int64), 0, self._block_tokens)

    def gather(self, blocks: Sequence[int]) -> Pages:
        """Returns a copy of `blocks` in host memory."""
        host, (pages, places) = self.on_host(len(blocks)), self._indices(blocks)
        for cache, copy in zip(self._caches, host._caches, strict=True):
            _bits(copy)[0].transpose(0, 1).copy_(_bits(cache)[pages, :, places])
        return host

    def scatter(self, host: Pages, count: int) -> None:
        """Copies the first `count` blocks from memory that `on_host` made."""
        pages, places = self._indices(range(count))
        for cache, copy in zip(self._caches, host._caches, strict=True):
            rows = _bits(copy)[0, :, : len(pages)].transpose(0, 1)
            with torch.inference_mode(cache.is_inference()):
                _bits(cache)[pages, :, places] = rows.to(cache.device)

    def _indices(self, blocks: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns the page of each token of `blocks`, and the token's place in that page."""
        tokens = (self.first_tokens(blocks)[:, None] + np.arange(self._block_tokens)).ravel()
        entries, places = np.divmod(tokens, self._page_tokens)
        return torch.from_numpy(self._table[entries]), torch.from_numpy(places)


def _bits(cache: Tensor) -> Tensor:
    return cache.detach().view(INTEGERS.get(cache.element_size(), cache.dtype))


def check_caches(caches: Sequence[Tensor], layers: Sequence[LayerShape], part: Part) -> None:
    """Raises ValueError unless each tensor has the shape that `part` has in its layer."""
    page_tokens = None
    for number, cache in enumerate(caches, part.first_layer):
        layer = layers[number]
        if not isinstance(cache, Tensor):
            raise ValueError(f"layer {number} is a {type(cache).__name__}; give a tensor")
        if cache.dim() == 4:
            page_tokens = page_tokens or cache.shape[2]
        heads = len(part.heads(layer.heads))
        has_shape = page_tokens and cache.shape[1:] == (heads, page_tokens, layer.width)
        if not has_shape or cache.dtype != layer.dtype:
            raise ValueError(
                f"layer {number} is {cache.dtype} {list(cache.shape)}; rank {part.rank} of "
                f"{part.size} needs {layer.dtype} [pages, {heads}, {page_tokens or 'page_tokens'}, "
                f"{layer.width}]"
            )
        if cache.is_cpu and cache.numel() and not cache.data_ptr():
            raise ValueError(f"layer {number} has no memory of its own; give a plain tensor")


def checked_table(
    pages: Table | None, caches: Sequence[Tensor], tokens: range, is_written: bool
) -> NDArray[np.int64]:
    """Returns a copy of the block table, once every page of `tokens` is known to exist."""
    page_tokens, count = caches[0].shape[2], min(cache.shape[0] for cache in caches)
    entries = range(tokens.start // page_tokens, -(-tokens.stop // page_tokens))
    if pages is None:
        pages = np.arange(count)
    table = np.array(pages.cpu().numpy() if isinstance(pages, Tensor) else pages)
    if table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
        raise ValueError(f"pages are {table.dtype} {list(table.shape)}; give one list of numbers")
    if len(table) < entries.stop:
        raise ValueError(
            f"the keys reach token {tokens.stop}, but {len(table)} pages of {page_tokens} tokens "
            "were given; give fewer keys"
        )
    used = table[entries.start : entries.stop]
    if len(outside := used[(used < 0) | (used >= count)]):
        raise ValueError(f"page {outside[0]} is not among the cache's {count} pages")
    if is_written:
        _check_apart(caches, used.astype(np.int64))
    return table.astype(np.int64)


def _check_apart(caches: Sequence[Tensor], pages: NDArray[np.int64]) -> None:
    """Raises ValueError if a load would overwrite its own KV, which no checksum would reveal."""
    if _has_repeats(pages):
        raise ValueError("a page is named twice, so one block would overwrite another")
    for shape, strides in {(cache.shape, cache.stride()) for cache in caches}:
        reach = 1
        for stride, size in sorted(zip(strides, shape, strict=True)):
            if size > 1 and stride < reach:
                raise ValueError(
                    f"a layer of {list(shape)} has the strides {list(strides)}, so its elements "
                    "share memory; give a tensor that is not expanded"
                )
            reach += (size - 1) * stride
    starts = [cache.data_ptr() + pages * (cache.stride(0) * cache.itemsize) for cache in caches]
    if _has_repeats(np.concatenate(starts)):
        raise ValueError("two layers share memory, so one would overwrite the other")


def _has_repeats(numbers: NDArray[np.int64]) -> bool:
    return not np.diff(np.sort(numbers)).all()
