"""Format 2: a safetensors file with the pieces of one part of a block, and a checksum for each.

The header follows from the file's name alone. So a reader compares it and need not parse it, and
the core can read a whole prompt's files in one call.
"""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .block_io import Memory, move, os_error
from .drafts import write_all
from .header import FORMAT, LENGTH_BYTES, BadBlock, check_size, open_block, read_header
from .parts import Part, Parts, Pieces

_VERSION = "2"
_NO_KEY = "?" * 64
_MOST_HEADER_BYTES = 1 << 20


class PartFile:
    """The layout of the files of one part. `nbytes` is a file's size."""

    def __init__(self, fingerprint: str, parts: Parts, part: Part) -> None:
        self._parts, self._pieces = parts, parts.saved(part)
        self._identity = {"version": _VERSION, "fingerprint": fingerprint, "part": str(part)}
        sizes, count = parts.piece_bytes[self._pieces], len(self._pieces)
        table, kv = 4 * count, int(sizes.sum())
        header = {
            "__metadata__": {"format": FORMAT, **self._identity, "key": _NO_KEY},
            "crc32": {"dtype": "I32", "shape": [count], "data_offsets": [0, table]},
            "kv": {"dtype": "U8", "shape": [kv], "data_offsets": [table, table + kv]},
        }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        template = len(text).to_bytes(LENGTH_BYTES, "little") + text
        self._around_key, self._table_at = template.split(_NO_KEY.encode()), len(template)
        self._kv_at = self._table_at + table
        self._offsets = self._kv_at + np.cumsum(sizes) - sizes
        self.nbytes = self._kv_at + kv

    def write(
        self, fds: Sequence[int], digests: Sequence[str], memory: Memory, first_tokens: ArrayLike
    ) -> None:
        """Writes a file to each descriptor. `memory` has all of the part's pieces."""
        seeds = _seeds(digests, self._pieces)
        moved = move(fds, memory, first_tokens, self._offsets, seeds, writes=True)
        if error := next(filter(None, moved.errors), 0):
            raise os_error(error if error > 0 else errno.EIO)
        for fd, digest, checksums in zip(fds, digests, moved.checksums, strict=True):
            write_all(fd, self._header(digest) + checksums.astype("<u4").tobytes())

    def read(
        self,
        paths: Sequence[str],
        digests: Sequence[str],
        pieces: Pieces,
        memory: Memory,
        first_tokens: ArrayLike,
        used: ArrayLike,
    ) -> list[BadBlock | OSError | None]:
        """Reads `pieces` of each file into `memory`. Returns what is wrong with each file."""
        chosen = np.searchsorted(self._pieces, pieces)
        offsets, seeds = self._offsets[chosen], _seeds(digests, pieces)
        moved = move(
            paths, memory, first_tokens, offsets, seeds, header_bytes=self._kv_at, used=used
        )
        stored = np.ascontiguousarray(moved.headers[:, self._table_at :]).view("<u4")[:, chosen]
        wrong = stored != moved.checksums
        faults: list[BadBlock | OSError | None] = []
        for index, is_wrong in enumerate(wrong.any(axis=1).tolist()):
            error, header = moved.errors[index], moved.headers[index, : self._table_at].tobytes()
            try:
                if error > 0:
                    raise os_error(error)
                if header != self._header(digests[index]):
                    raise self._diagnose(paths[index], digests[index])
                check_size(moved.sizes[index], self.nbytes)
                if error:
                    raise BadBlock("torn", "was cut short while it was read")
                if is_wrong:
                    layer, head = self._parts.locate(int(pieces[wrong[index].argmax()]))
                    cause = f"has the wrong checksum in head {head} of layer {layer}"
                    raise BadBlock("corrupt", cause)
                faults.append(None)
            except (BadBlock, OSError) as fault:
                # A traceback would tie the caller's tensors into a cycle.
                faults.append(fault.with_traceback(None))
        return faults

    def _header(self, digest: str) -> bytes:
        return digest.encode().join(self._around_key)

    def _diagnose(self, path: str, digest: str) -> BadBlock:
        """Raises or returns the reason why a file's header is not the expected one."""
        fd = open_block(path)
        try:
            read_header(fd, _MOST_HEADER_BYTES, **self._identity, key=digest)
        finally:
            os.close(fd)
        return BadBlock("corrupt", "has a damaged header")


def _seeds(digests: Sequence[str], pieces: Pieces) -> NDArray[np.uint32]:
    """Seeds each checksum by its block and piece, so that valid bytes in the wrong place fail."""
    starts = np.array([int(digest[:8], 16) for digest in digests], np.int64)
    return (starts[:, None] + pieces).astype(np.uint32)
