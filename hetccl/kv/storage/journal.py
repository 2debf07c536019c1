"""The queue of a folder's block files, in the order in which eviction will consider them.

The file `usage` holds the bytes in use, and the positions of the queue's head and tail. It is also
the writers' lock. The records lie in numbered segments in `journal/`. A record counts only once
`usage` says so, and `usage` changes in one write. So a writer may be killed at any point.
"""

from __future__ import annotations

import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from .drafts import remove, write_all
from .header import SUFFIX
from .locks import locked

# A block's file, or the file of one of its parts, relative to the folder.
BLOCK_NAME = re.compile(r"[0-9a-f]{2}/[0-9a-f]{64}(/[0-9of.-]{1,28})?" + re.escape(SUFFIX))
_FIELDS, _CHECKSUM = struct.Struct("<qq108s"), struct.Struct("<I")
_RECORD_BYTES, _SEGMENT_RECORDS = _FIELDS.size + _CHECKSUM.size, 4096
_DIGITS = 20


class Record(NamedTuple):
    """A file, with the time of its last use as it was when the file joined the queue."""

    used_ns: int
    nbytes: int
    name: str


class Usage(NamedTuple):
    """The contents of `usage`. `total` is an upper bound on the bytes stored, or None if unknown.

    `queue` holds the positions of the records. It is None if the journal may lack some files.
    hetccl 0.1 changes only the total, which spoils the checksum that follows it.
    """

    total: int | None
    queue: range | None

    @classmethod
    def read(cls, fd: int) -> Usage:
        text = os.pread(fd, 4 * _DIGITS, 0)
        fields = [text[start : start + _DIGITS].strip() for start in range(0, 4 * _DIGITS, _DIGITS)]
        total, head, tail, checksum = (int(each) if each.isdigit() else None for each in fields)
        if head is None or tail is None or checksum != zlib.crc32(text[: 3 * _DIGITS]):
            return cls(total, None)
        return cls(total, range(head, tail))

    def write(self, fd: int) -> None:
        # hetccl 0.1 pads with spaces, so it spoils the checksum even if it writes the same total.
        text = b"%020d" % (self.total or 0)
        if self.queue is not None:
            text += b"%20d%20d" % (self.queue.start, self.queue.stop)
            text += b"%20d" % zlib.crc32(text)
        write_all(fd, text.ljust(4 * _DIGITS))


class DamagedJournal(Exception):
    """A record that `usage` counts is missing or wrong, as after a loss of power."""


class Journal:
    """Reads and writes a folder's records. Only the holder of `locked` may write any."""

    def __init__(self, folder: str) -> None:
        self._usage, self._segments = f"{folder}/usage", f"{folder}/journal"

    @contextmanager
    def locked(self) -> Iterator[tuple[int, Usage]]:
        """Holds the writers' lock, and gives the descriptor and contents of `usage`."""
        with locked(self._usage) as fd:
            yield fd, Usage.read(fd)

    def glance(self) -> Usage:
        """Returns `usage` without waiting for the lock. A torn read has no queue."""
        try:
            fd = os.open(self._usage, os.O_RDONLY)
        except FileNotFoundError:
            return Usage(None, None)
        try:
            return Usage.read(fd)
        finally:
            os.close(fd)

    def read(self, positions: range) -> Iterator[Record]:
        for path, offset, run in self._runs(positions):
            try:
                with open(path, "rb", buffering=0) as segment:
                    data = os.pread(segment.fileno(), len(run) * _RECORD_BYTES, offset)
            except FileNotFoundError:
                raise DamagedJournal(f"{path} is missing") from None
            for index, position in enumerate(run):
                packed = data[index * _RECORD_BYTES : (index + 1) * _RECORD_BYTES]
                used, nbytes, name = _FIELDS.unpack_from(packed.ljust(_RECORD_BYTES))
                record = Record(used, nbytes, name.rstrip(b"\0").decode("ascii", "ignore"))
                if packed != _pack(record, position) or not BLOCK_NAME.fullmatch(record.name):
                    raise DamagedJournal(f"record {position} in {path} is damaged")
                yield record

    def append(self, queue: range, records: Sequence[Record]) -> range:
        """Writes records after the queue's tail, and returns the longer queue."""
        for path, offset, run in self._runs(range(queue.stop, queue.stop + len(records))):
            if not offset or not os.access(path, os.F_OK):
                with suppress(FileExistsError):
                    os.mkdir(self._segments)
            fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                write_all(fd, b"".join(_pack(records[at - queue.stop], at) for at in run), offset)
            finally:
                os.close(fd)
        return range(queue.start, queue.stop + len(records))

    def trim(self, old_head: int, head: int) -> None:
        """Deletes the segments that the head has passed, now that it has moved from `old_head`."""
        if head // _SEGMENT_RECORDS > old_head // _SEGMENT_RECORDS:
            self.clear(below=head // _SEGMENT_RECORDS)

    def clear(self, below: float = float("inf")) -> None:
        with suppress(FileNotFoundError):
            for name in os.listdir(self._segments):
                if name.isdecimal() and int(name) < below:
                    remove(f"{self._segments}/{name}")

    def _runs(self, positions: range) -> Iterator[tuple[str, int, range]]:
        """Splits positions by segment, giving each segment's path and the first one's offset."""
        while positions:
            segment, first = divmod(positions.start, _SEGMENT_RECORDS)
            run = positions[: _SEGMENT_RECORDS - first]
            yield f"{self._segments}/{segment}", first * _RECORD_BYTES, run
            positions = positions[len(run) :]


def _pack(record: Record, position: int) -> bytes:
    fields = _FIELDS.pack(record.used_ns, record.nbytes, record.name.encode())
    return fields + _CHECKSUM.pack(zlib.crc32(fields, position & 0xFFFFFFFF))
