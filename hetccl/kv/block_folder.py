"""Finds, reads and writes the block files in a store's folder."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..common.log import warn_once
from . import blockfile
from .blockfile import BadBlock, Block
from .errors import CacheMiss
from .layout import Layout
from .quota import KEPT_FRACTION, SUFFIX, Quota

MISSES = "missing", "unreadable", "torn", "corrupt", "foreign", "newer"
_MOST_THREADS, _BYTES_A_THREAD = 8, 2 << 20
_HEADER_BYTES_A_LAYER = 128


class BlockFolder:
    """A store's blocks, addressed by key. `keys` always lists a prompt's blocks from the start.

    A block that cannot be read is counted, logged and raised as a CacheMiss.
    """

    def __init__(self, folder: Path, layout: Layout, limit: int | None) -> None:
        self.folder, self.layout, self.quota = folder, layout, Quota(folder, limit)
        self.counts: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._layer_bytes = layout.block_tokens * layout._row_bytes
        block_bytes = (
            layout.layers * self._layer_bytes + (layout.layers + 3) * _HEADER_BYTES_A_LAYER
        )
        # Only this many blocks of one prompt are saved. Any more would evict the prompt's own
        # blocks.
        self._most_blocks = None if limit is None else int(KEPT_FRACTION * limit / block_bytes)

    def path(self, key: str) -> str:
        return f"{self.folder}/{key[:2]}/{key}{SUFFIX}"

    def count(self, keys: Sequence[str]) -> int:
        """Returns how many of the keys have a file, up to the first key that has none."""
        absent = (index for index, key in enumerate(keys) if not os.path.exists(self.path(key)))
        count = next(absent, len(keys))
        if keys and not count and not self.folder.is_dir():
            warn_once(f"the KV store {self.folder} has gone, so every prompt is computed in full")
        return count

    def open(self, keys: Sequence[str]) -> list[Block]:
        """Marks the blocks as just used, and checks their headers."""
        self._touch(keys, time.time_ns())
        blocks: list[Block] = []

        def inspect(index: int) -> None:
            blocks.append(blockfile.inspect(self.path(keys[index]), self.layout, keys[index]))

        if miss := self._first_miss(keys, range(len(keys)), inspect):
            raise miss
        return blocks

    def read(self, blocks: Sequence[Block], layer: int, rows: Tensor) -> None:
        """Reads one layer of every block into the start of `rows`, on several threads if large."""
        data, size, keys = blockfile.bytes_of(rows), self._layer_bytes, [b.key for b in blocks]

        def read(index: int) -> None:
            blockfile.read_layer(blocks[index], layer, data[index * size : (index + 1) * size])

        threads = min(len(blocks) * size // _BYTES_A_THREAD, _MOST_THREADS)
        if threads < 2:
            misses = [self._first_miss(keys, range(len(keys)), read)]
        else:
            shares = [range(first, len(keys), threads) for first in range(threads)]
            with ThreadPoolExecutor(threads, "hetccl-kv-read") as pool:
                misses = list(pool.map(lambda share: self._first_miss(keys, share, read), shares))
        if any(misses):
            raise min(filter(None, misses), key=lambda miss: miss.tokens)
        self._add("bytes_read", len(blocks) * size)

    def write(self, keys: Sequence[str], first: int, layers: Sequence[Tensor]) -> int:
        """Saves the blocks that are not yet stored, and returns how many were added.

        `layers` holds the KV from block number `first` onwards. A failed write only logs a warning.
        """
        now, size, written = time.time_ns(), self.layout.block_tokens, 0
        kept = keys[: self._most_blocks]
        absent = [index for index in self._touch(kept, now) if index >= first]
        try:
            for index in absent:
                start = (index - first) * size
                block = [_own_copy(kv[start : start + size]) for kv in layers]
                content = blockfile.encode(self.layout, keys[index], block)
                self.quota.publish(self.path(keys[index]), content, _used_at(now, index))
                written += 1
            cause = "the prompt is longer than its limit"
        except OSError as error:
            cause = str(error)
        if unsaved := len(absent) - written + len(keys) - max(len(kept), first):
            self._add("blocks_unsaved", unsaved)
            warn_once(
                f"the KV store {self.folder} did not take {unsaved} blocks, which will be computed "
                f"again: {cause}",
                topic=f"saving to {self.folder}",
            )
        self._add("blocks_saved", written)
        return written

    def _touch(self, keys: Sequence[str], now: int) -> list[int]:
        """Marks the blocks as used at `now`, and returns the indices of the absent blocks."""
        absent = []
        for index, key in enumerate(keys):
            try:
                os.utime(self.path(key), ns=(_used_at(now, index),) * 2)
            except OSError:
                # utime also fails on a block that exists, if the store is read-only or another
                # user's.
                absent += [index] * (not os.path.exists(self.path(key)))
        return absent

    def _first_miss(
        self, keys: Sequence[str], indices: range, action: Callable[[int], None]
    ) -> CacheMiss | None:
        """Calls `action` on each index until a block fails, and returns that block's miss."""
        for index in indices:
            try:
                action(index)
            except (BadBlock, OSError) as error:
                return self._record_miss(self.path(keys[index]), index, error)
        return None

    def _record_miss(self, path: str, index: int, error: BadBlock | OSError) -> CacheMiss:
        if isinstance(error, BadBlock):
            kind, cause = error.kind, str(error)
        else:
            kind = "missing" if isinstance(error, FileNotFoundError) else "unreadable"
            cause = f"cannot be read: {error.strerror}"
        if kind in ("torn", "corrupt", "foreign"):
            # Delete the bad file, so that the block is saved again once it has been computed.
            with suppress(OSError):
                os.unlink(path)
        self._add(kind, 1)
        tokens = index * self.layout.block_tokens
        message = f"the KV block {path} {cause}, so tokens from {tokens} on must be computed"
        warn_once(message, topic=f"{kind} in {self.folder}")
        return CacheMiss.after(tokens, message)

    def _add(self, name: str, amount: int) -> None:
        with self._counting:
            self.counts[name] += amount


def _own_copy(kv: Tensor) -> Tensor:
    """Copies `kv` to the CPU. safetensors refuses tensors that share memory, as layers may."""
    return kv.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _used_at(now: int, index: int) -> int:
    """Returns the time of last use to record for the block at `index` of a prompt.

    A block is useless without the blocks before it. So later blocks are dated slightly earlier, and
    are evicted first.
    """
    return now - 1000 * index
