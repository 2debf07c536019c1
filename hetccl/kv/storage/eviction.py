"""Keeps a folder within its limit, by deleting the files at the head of its journal.

A file that has been used since it joined the queue gets a second chance: it goes to the tail. One
process at a time evicts, under the lock `evicting`. It holds the writers' lock only to note what it
has done. A record leaves the queue only after its file has gone, so a killed process loses nothing.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import suppress

from ...common.log import log, warn_once
from .drafts import remove_orphans
from .journal import BLOCK_NAME, DamagedJournal, Journal, Record, Usage
from .locks import locked

# Eviction begins at this fraction of the limit, and the rest is room for writers to go on. Even if
# every file has been used, a whole turn of the queue lets the folder grow by only 1/32.
_FULL = 0.95
_RECORDS_A_BLOCK = 32


class Evictor:
    """Makes room in a folder. `evicted` counts the files that this object has deleted."""

    def __init__(self, folder: str, journal: Journal, limit: int | None) -> None:
        self._folder, self._journal, self._limit = folder, journal, limit
        self._lock, self.evicted = f"{folder}/evicting", 0

    def fits(self, usage: Usage, nbytes: int) -> bool:
        return usage.total is not None and not (self._limit and usage.total + nbytes > self._limit)

    def adopt(self) -> None:
        """Gives a journal to a folder that has a limit and blocks, but no valid journal."""
        usage = self._journal.glance()
        if self._limit and usage.total is not None and usage.queue is None:
            with locked(self._lock):
                self._recount()

    def do_share(self, nbytes: int, blocks: int) -> None:
        """Does a bounded share of the evicting for new blocks, unless another process is at it."""
        if self._excess(self._journal.glance(), nbytes) > 0:
            with suppress(BlockingIOError), locked(self._lock, waits=False):
                self._evict(nbytes, _RECORDS_A_BLOCK * blocks)

    def make_room(self, nbytes: int) -> None:
        """Evicts until `nbytes` more fit in the limit, or raises OSError."""
        with locked(self._lock):
            # Listing the folder is slow, so it is followed by enough evictions to make it rare.
            is_listed, fruitless = self._recount(), 0
            while True:
                with self._journal.locked() as (_, usage):
                    fits = self.fits(usage, nbytes)
                if usage.queue is None or (fits and not is_listed):
                    return
                is_stuck = fruitless >= 2 * len(usage.queue)
                if fits and (is_stuck or self._excess(usage, nbytes) <= 0):
                    return
                if is_stuck:
                    raise OSError(errno.ENOSPC, f"its limit of {self._limit} bytes leaves no room")
                # Readers could use every file again and again, so only one turn spares them.
                spares = fruitless < len(usage.queue)
                has_freed = self._evict(nbytes, _RECORDS_A_BLOCK, spares)
                fruitless = 0 if has_freed else fruitless + min(_RECORDS_A_BLOCK, len(usage.queue))

    def _excess(self, usage: Usage, nbytes: int) -> float:
        if not self._limit or usage.total is None or usage.queue is None:
            return 0
        return usage.total + nbytes - _FULL * self._limit

    def _evict(self, nbytes: int, most_records: int, spares: bool = True) -> bool:
        """Considers the records at the head until there is room. Returns whether any has left."""
        before = self._journal.glance()
        if before.queue is None:
            return False
        excess, head, freed, kept = self._excess(before, nbytes), before.queue.start, 0, []
        try:
            for record in self._journal.read(before.queue[:most_records]):
                if freed >= excess:
                    break
                if again := self._consider(record, spares):
                    kept.append(again)
                else:
                    freed += record.nbytes
                head += 1
        except DamagedJournal as error:
            warn_once(f"the KV store {self._folder} must be listed again, since {error}")
            with self._journal.locked() as (fd, usage):
                Usage(usage.total, None).write(fd)
            return self._recount()
        with self._journal.locked() as (fd, usage):
            if usage.total is not None and usage.queue is not None:
                tail = self._journal.append(usage.queue, sorted(kept)).stop
                Usage(usage.total - freed, range(head, tail)).write(fd)
        self._journal.trim(before.queue.start, head)
        return freed > 0

    def _consider(self, record: Record, spares: bool) -> Record | None:
        """Deletes a record's file, or returns the record with which the file queues again."""
        path = f"{self._folder}/{record.name}"
        try:
            used_ns = os.stat(path).st_mtime_ns
            if spares and used_ns > record.used_ns:
                return record._replace(used_ns=used_ns)
            os.unlink(path)
            self.evicted += 1
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            warn_once(f"a KV block cannot be evicted: {error}", topic=f"evicting {self._folder}")
            return record
        if record.name.count("/") > 1:
            # A block's folder goes with its last part.
            with suppress(OSError):
                os.rmdir(os.path.dirname(path))
        return None

    def _recount(self) -> bool:
        """Builds the journal from a listing, unless it is valid. Returns whether it did."""
        with self._journal.locked() as (fd, usage):
            if usage.queue is not None:
                return False
            log.info("hetccl: listing the KV store %s, which has no journal", self._folder)
            remove_orphans(self._folder)
            records = sorted(self._list(""))
            self._journal.clear()
            queue = self._journal.append(range(0), records)
            Usage(sum(record.nbytes for record in records), queue).write(fd)
        return True

    def _list(self, prefix: str) -> Iterator[Record]:
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(f"{self._folder}/{prefix}")):
                name = prefix + entry.name
                if BLOCK_NAME.fullmatch(name):
                    with suppress(FileNotFoundError):
                        found = entry.stat()
                        yield Record(found.st_mtime_ns, found.st_size, name)
                elif len(name) in (2, 67) and not entry.name.strip("0123456789abcdef"):
                    yield from self._list(f"{name}/")
