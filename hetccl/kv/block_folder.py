"""Finds, reads and writes the blocks of a `Store`, which are whole files of format 1."""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from . import blockfile
from .blockfile import Block
from .errors import CacheMiss
from .layout import Layout
from .storage.drafts import write_all
from .storage.folder import Folder, used_at
from .storage.header import SUFFIX, BadBlock, open_block

_HEADER_BYTES_A_LAYER = 128
# The descriptors of all blocks that this process keeps open. A long prompt can have more blocks
# than a process may have descriptors. So past a quarter of that limit, each read opens the file.
_kept_open: set[int] = set()


class BlockFolder:
    """A store's blocks, addressed by key. `keys` always lists a prompt's blocks from the start.

    A block that cannot be read is counted, logged and raised as a CacheMiss.
    """

    def __init__(self, folder: Path, layout: Layout, limit: int | str | None) -> None:
        self.folder, self.layout, self.files = folder, layout, Folder(folder, limit)
        self._layer_bytes = layout.block_tokens * layout._row_bytes

    def count(self, keys: Sequence[str]) -> int:
        """Returns how many of the keys have a file, up to the first key that has none."""
        return self.files.count_found(keys, lambda key: self.files.has(_name(key)))

    def open(self, keys: Sequence[str]) -> list[Block]:
        """Marks the blocks as just used, and checks their headers. Pass the result to `close`."""
        now, most_open = time.time_ns(), resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        blocks: list[Block] = []
        try:
            for index, key in enumerate(keys):
                self.files.touch(_name(key), used_at(now, index))
                try:
                    blocks.append(self._open(key, most_open))
                except (BadBlock, OSError) as error:
                    raise self._miss(key, index, error) from None
        except BaseException:
            self.close(blocks)
            raise
        return blocks

    def close(self, blocks: list[Block]) -> None:
        """Closes the blocks' files, and empties the list."""
        while blocks:
            if isinstance(fd := blocks.pop().file, int):
                _kept_open.discard(fd)
                os.close(fd)

    def read(self, blocks: Sequence[Block], first: int, targets: Sequence[Tensor]) -> None:
        """Reads a layer into each target. After a CacheMiss, the blocks before it are in place."""
        faults = blockfile.read_layers(blocks, self.layout, first, targets)
        misses = [self._miss(blocks[index].key, index, fault) for index, fault in faults.items()]
        nbytes = (len(blocks) - len(misses)) * len(targets) * self._layer_bytes
        self.files.count("bytes_read", nbytes)
        if misses:
            raise misses.pop(0)

    def write(self, keys: Sequence[str], first: int, layers: Sequence[Tensor]) -> int:
        """Saves the blocks that are not yet stored, and returns how many were added.

        `layers` holds the KV from block number `first` onwards. A failed write only logs a warning.
        """
        now, layout, size = time.time_ns(), self.layout, self.layout.block_tokens
        absent = {
            index: _name(key)
            for index, key in enumerate(keys)
            if not self.files.touch(_name(key), used_at(now, index)) and index >= first
        }

        def write(batch: Sequence[int], fds: Sequence[int]) -> None:
            for index, fd in zip(batch, fds, strict=True):
                start = (index - first) * size
                block = [_own_copy(kv[start : start + size]) for kv in layers]
                write_all(fd, blockfile.encode(layout, keys[index], block))

        nbytes = layout.layers * self._layer_bytes + (layout.layers + 3) * _HEADER_BYTES_A_LAYER
        return self.files.save(absent, now, nbytes, nbytes, write)

    def _open(self, key: str, most_open: int) -> Block:
        path = f"{self.folder}/{_name(key)}"
        fd = open_block(path)
        try:
            block = blockfile.inspect(fd, self.layout, key)
        except BaseException:
            os.close(fd)
            raise
        if len(_kept_open) < most_open:
            _kept_open.add(fd)
            return block
        os.close(fd)
        return block._replace(file=path)

    def _miss(self, key: str, index: int, error: BadBlock | OSError) -> CacheMiss:
        tokens = index * self.layout.block_tokens
        return CacheMiss.after(tokens, self.files.report(_name(key), error, tokens))


def _name(key: str) -> str:
    return f"{key[:2]}/{key}{SUFFIX}"


def _own_copy(kv: Tensor) -> Tensor:
    """Copies `kv` to the CPU. safetensors refuses tensors that share memory, as layers may."""
    return kv.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
