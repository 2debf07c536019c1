"""Has the core move KV between files and paged host memory. csrc/block_io.h defines the terms."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ... import _core

_FILE = np.dtype([(name, "i8") for name in ("fd", "path", "first_token", "used", "size", "error")])
_BYTES_A_THREAD = 1 << 20


class Memory(NamedTuple):
    """Paged host memory, which the caller must keep alive and have checked the pages of.

    Each row of `pieces` is a PagedPiece: an address, two strides, and the bytes of one token.
    """

    pieces: NDArray[np.int64]
    pages: NDArray[np.int64]
    page_tokens: int
    block_tokens: int


class Moved(NamedTuple):
    """The outcome for each file. An error is 0, an errno, or -1 if the file ended early."""

    errors: list[int]
    sizes: list[int]
    checksums: NDArray[np.uint32]
    headers: NDArray[np.uint8]


def move(
    files: Sequence[str | int],
    memory: Memory,
    first_tokens: ArrayLike,
    offsets: ArrayLike,
    seeds: ArrayLike,
    *,
    writes: bool = False,
    header_bytes: int = 0,
    used: ArrayLike = 0,
) -> Moved:
    """Reads or writes every piece of `memory` in each file, which is a path or a descriptor.

    `offsets` and `seeds` give each piece's place in its file, and the seed of its CRC-32. `used`
    becomes the modification time of the files that are given by path.
    """
    shape = len(files), len(memory.pieces)
    pieces, pages = (np.ascontiguousarray(each, np.int64) for each in memory[:2])
    paths = np.array(
        [os.fsencode(each) + b"\0" if isinstance(each, str) else b"" for each in files]
    )
    table = np.zeros(len(files), _FILE)
    table["fd"] = [-1 if isinstance(each, str) else each for each in files]
    table["path"] = paths.ctypes.data + np.arange(len(files)) * paths.itemsize
    table["first_token"], table["used"] = first_tokens, used
    places, checksums = np.empty(shape, np.int64), np.empty(shape, np.uint32)
    places[:], checksums[:] = offsets, seeds
    headers = np.zeros((len(files), header_bytes), np.uint8)
    nbytes = len(files) * memory.block_tokens * int(pieces[:, 3].sum())
    _core.block_io(
        writes, min(nbytes // _BYTES_A_THREAD, 1024),
        table.ctypes.data, len(files), pieces.ctypes.data, len(pieces),
        pages.ctypes.data, memory.page_tokens, memory.block_tokens,
        places.ctypes.data, checksums.ctypes.data, headers.ctypes.data, header_bytes,
    )  # fmt: skip
    return Moved(table["error"].tolist(), table["size"].tolist(), checksums, headers)


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
