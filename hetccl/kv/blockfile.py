"""Format 1: a safetensors file with a whole block, as a tensor and a checksum for each layer.

Layers are read with `pread`. If a file were mapped and then truncated, touching the mapping would
kill the process.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Sequence
from functools import cache
from itertools import repeat
from typing import NamedTuple

import numpy as np
import safetensors.torch
from torch import Tensor

from .. import _core
from .layout import Layout
from .storage.block_io import Memory, move, os_error
from .storage.header import FORMAT, BadBlock, check_size, parsing, read_header

_VERSION = "1"
_MOST_HEADER_BYTES_A_LAYER = 1024


class Block(NamedTuple):
    """A block file whose header has been checked, with each layer's file offset and checksum.

    `file` is a descriptor, or the path if the file is not kept open.
    """

    file: int | str
    key: str
    offsets: list[int]
    checksums: list[int]


@cache
def _names(layers: int) -> list[str]:
    return [f"layer.{layer:04}" for layer in range(layers)]


def _seeds(keys: Sequence[str], layers: range) -> list[list[int]]:
    """Seeds each checksum by its key and layer, so that valid bytes in the wrong place fail."""
    numbers = [b"%d" % layer for layer in layers]
    return [[*map(zlib.crc32, numbers, repeat(zlib.crc32(f"{key}.".encode())))] for key in keys]


def encode(layout: Layout, key: str, layers: Sequence[Tensor]) -> bytes:
    """Returns the contents of a block's file. The layers are contiguous, and on the CPU."""
    [seeds] = _seeds([key], range(len(layers)))
    checksums = [_core.crc32(seeds[n], kv.data_ptr(), kv.nbytes) for n, kv in enumerate(layers)]
    metadata = {
        "format": FORMAT,
        "version": _VERSION,
        "fingerprint": layout.fingerprint,
        "key": key,
        "crc32": json.dumps(checksums),
    }
    return safetensors.torch.save(dict(zip(_names(len(layers)), layers, strict=True)), metadata)


def inspect(fd: int, layout: Layout, key: str) -> Block:
    """Reads and checks a block's header and size. Raises BadBlock or OSError."""
    most_bytes = (layout.layers + 1) * _MOST_HEADER_BYTES_A_LAYER
    header, first = read_header(fd, most_bytes, fingerprint=layout.fingerprint, key=key)
    layer_bytes = layout.block_tokens * layout._row_bytes
    with parsing():
        starts = [header[name]["data_offsets"][0] for name in _names(layout.layers)]
        checksums = json.loads(header["__metadata__"]["crc32"])
        if sorted(starts) != [*range(0, len(checksums) * layer_bytes, layer_bytes)]:
            raise ValueError
        block = Block(fd, key, [first + int(start) for start in starts], [*map(int, checksums)])
    check_size(os.fstat(fd).st_size, first + layout.layers * layer_bytes)
    return block


def read_layers(
    blocks: Sequence[Block], layout: Layout, first: int, targets: Sequence[Tensor]
) -> dict[int, BadBlock | OSError]:
    """Reads the layers from `first` on into the starts of `targets`, which are on the CPU.

    Returns what is wrong with each block that failed, by the block's index.
    """
    size, row_bytes, stop = layout.block_tokens, layout._row_bytes, first + len(targets)
    tokens = len(blocks) * size
    for rows in targets:
        assert rows.is_cpu and rows.is_contiguous() and rows.nbytes >= tokens * row_bytes
    pieces = np.array([(rows.data_ptr(), 0, row_bytes, row_bytes) for rows in targets])
    moved = move(
        [block.file for block in blocks],
        Memory(pieces, np.zeros(1, np.int64), tokens, size),
        np.arange(0, tokens, size),
        [block.offsets[first:stop] for block in blocks],
        _seeds([block.key for block in blocks], range(first, stop)),
    )
    faults: dict[int, BadBlock | OSError] = {}
    for index, found in enumerate(moved.checksums.tolist()):
        error, stored = moved.errors[index], blocks[index].checksums[first:stop]
        if error > 0:
            faults[index] = os_error(error)
        elif error:
            faults[index] = BadBlock("torn", "was cut short while it was read")
        elif found != stored:
            layer = first + next(n for n, value in enumerate(found) if value != stored[n])
            faults[index] = BadBlock("corrupt", f"has the wrong checksum in layer {layer}")
    return faults
