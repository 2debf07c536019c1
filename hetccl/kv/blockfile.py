"""The file format of a KV block: a safetensors file with a tensor and a checksum for each layer.

Layers are read with `pread`. If a file were mapped and then truncated, touching the mapping would
kill the process.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from .layout import Layout

_FORMAT, _VERSION = "hetccl.kv", 1
_LENGTH_BYTES = 8
_MOST_HEADER_BYTES_A_LAYER = 1024


class BadBlock(Exception):
    """A block's file cannot be used. `kind` is "torn", "corrupt", "foreign" or "newer"."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind


class Block(NamedTuple):
    """A block file whose header has been checked, with each layer's file offset and checksum."""

    path: str
    key: str
    offsets: list[int]
    checksums: list[int]


def bytes_of(kv: Tensor) -> memoryview:
    return kv.view(-1).view(torch.uint8).numpy().data


def _name(layer: int) -> str:
    return f"layer.{layer:04}"


def _checksum(key: str, layer: int, data: memoryview) -> int:
    # The checksum covers the key and the layer too, so that valid bytes in the wrong place fail.
    return zlib.crc32(data, zlib.crc32(f"{key}.{layer}".encode()))


def encode(layout: Layout, key: str, layers: Sequence[Tensor]) -> bytes:
    """Returns the contents of a block's file."""
    checksums = [_checksum(key, layer, bytes_of(kv)) for layer, kv in enumerate(layers)]
    metadata = {
        "format": _FORMAT,
        "version": str(_VERSION),
        "fingerprint": layout.fingerprint,
        "key": key,
        "crc32": json.dumps(checksums),
    }
    return safetensors.torch.save({_name(n): kv for n, kv in enumerate(layers)}, metadata)


def inspect(path: str, layout: Layout, key: str) -> Block:
    """Reads and checks a block's header and size. Raises BadBlock or OSError."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        text = file.read(min(length, (layout.layers + 1) * _MOST_HEADER_BYTES_A_LAYER))
        size = os.fstat(file.fileno()).st_size
    first, layer_bytes = _LENGTH_BYTES + length, layout.block_tokens * layout._row_bytes
    try:
        header = json.loads(text)
        metadata = header.get("__metadata__", {})
        if metadata.get("format") == _FORMAT and int(metadata["version"]) > _VERSION:
            raise BadBlock("newer", f"has format {metadata['version']}; upgrade hetccl")
        found = [metadata.get(name) for name in ("format", "fingerprint", "key")]
        if found != [_FORMAT, layout.fingerprint, key]:
            raise BadBlock("foreign", "is not the block that its name says")
        starts = [header[_name(layer)]["data_offsets"][0] for layer in range(layout.layers)]
        checksums = json.loads(metadata["crc32"])
        if sorted(starts) != [*range(0, len(checksums) * layer_bytes, layer_bytes)]:
            raise ValueError
        block = Block(path, key, [first + int(start) for start in starts], [*map(int, checksums)])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BadBlock("corrupt", "has a damaged header") from None
    if size != (whole := first + layout.layers * layer_bytes):
        raise BadBlock("torn", f"has {size} bytes, and not {whole}")
    return block


def read_layer(block: Block, layer: int, into: memoryview) -> None:
    """Reads one layer of a block, and verifies its checksum.

    The file is opened for each read, because a long prompt can have more blocks than a process may
    have file descriptors.
    """
    fd = os.open(block.path, os.O_RDONLY)
    try:
        count = os.preadv(fd, [into], block.offsets[layer])
    finally:
        os.close(fd)
    if count != len(into) or _checksum(block.key, layer, into) != block.checksums[layer]:
        raise BadBlock("corrupt", f"has the wrong checksum in layer {layer}")
