"""Keeps a folder within its limit, by deleting the files at the head of its journal.

A file that has been used since it joined the queue gets a second chance: it goes to the tail. One
process at a time evicts, under the lock `evicting`. It holds the writers' lock only to note what it
has done. A record leaves the queue only after its file has gone, so a killed process loses nothing.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import suppress

from ...common.log import log, warn_once
from .drafts import remove_orphans
from .journal import BLOCK_NAME, DamagedJournal, Journal, Record, Usage
from .locks import locked

# Eviction begins at this fraction of the limit, and the rest is room for writers to go on.
_FULL = 0.95
# Deleting a file can wait long for the disk, so a thread does it. It frees this much more of the
# limit than it must, so that it seldom has to start.
_AHEAD = 0.01
# A limit of fewer files than this leaves too little room for a thread to get ahead of the writers.
_FEW_FILES = 1280
_RECORDS_A_TURN = 32
# When room has run out, eviction stops sparing used files once it has met this many in a row. A
# writer would otherwise wait for a search whose length grows with the store.
_MOST_SPARED = _FEW_FILES


class Evictor:
    """Makes room in a folder. `evicted` counts the files that this object has deleted."""

    def __init__(self, folder: str, journal: Journal, limit: int | None) -> None:
        self._folder, self._journal, self._limit = folder, journal, limit
        self._lock, self.evicted = f"{folder}/evicting", 0
        self._thread: threading.Thread | None = None

    def fits(self, usage: Usage, nbytes: int) -> bool:
        return usage.total is not None and not (self._limit and usage.total + nbytes > self._limit)

    def adopt(self) -> None:
        """Gives a journal to a folder that has a limit and blocks, but no valid journal."""
        usage = self._journal.glance()
        if self._limit and usage.total is not None and usage.queue is None:
            with locked(self._lock):
                self._recount()

    def start(self, files: int, file_bytes: int) -> None:
        """Starts evicting if new files would fill the folder, unless another process is at it."""
        nbytes = files * file_bytes
        if not self._limit or self._excess(self._journal.glance(), nbytes) <= 0:
            return
        if self._limit < _FEW_FILES * file_bytes:
            self._evict_ahead(nbytes)
        elif not (self._thread and self._thread.is_alive()):
            ahead = [nbytes + int(_AHEAD * self._limit)]
            thread = threading.Thread(None, self._evict_ahead, "hetccl-evict", ahead, daemon=True)
            # No thread can start once Python is exiting. Writers then evict at the limit.
            with suppress(RuntimeError):
                thread.start()
                self._thread = thread

    def make_room(self, nbytes: int) -> None:
        """Evicts, or waits for another evictor, until `nbytes` more fit. Raises OSError if not."""

        def fits() -> bool:
            return self.fits(self._journal.glance(), nbytes)

        with suppress(BlockingIOError), locked(self._lock, gives_up=fits):
            # Listing the folder is slow, so it is followed by enough evictions to make it rare.
            if not self._evict_for(nbytes, is_ahead=self._recount()):
                raise OSError(f"its limit of {self._limit} bytes leaves no room")

    def _evict_ahead(self, nbytes: int) -> None:
        try:
            with suppress(BlockingIOError), locked(self._lock, gives_up=lambda: True):
                self._evict_for(nbytes, is_ahead=True)
        except OSError as error:
            message = f"the KV store {self._folder} cannot evict: {error}"
            warn_once(message, topic=f"evicting {self._folder}")

    def _evict_for(self, nbytes: int, is_ahead: bool) -> bool:
        """Evicts until `nbytes` more fit, and if `is_ahead` until they leave the folder not full.

        Returns False if they cannot be made to fit.
        """
        fruitless = spared = 0
        while True:
            with self._journal.locked() as (_, usage):
                fits = self.fits(usage, nbytes)
            if usage.queue is None or (self._excess(usage, nbytes) <= 0 if is_ahead else fits):
                return True
            if fruitless >= 2 * len(usage.queue):
                return fits
            # Readers could use every file again and again, so only one round spares them.
            spares = fruitless < len(usage.queue) and (fits or spared < _MOST_SPARED)
            has_freed = self._evict(usage, nbytes, spares)
            fruitless = 0 if has_freed else fruitless + min(_RECORDS_A_TURN, len(usage.queue))
            spared = fruitless if spares else spared

    def _excess(self, usage: Usage, nbytes: int) -> float:
        if not self._limit or usage.total is None or usage.queue is None:
            return 0
        return usage.total + nbytes - _FULL * self._limit

    def _evict(self, before: Usage, nbytes: int, spares: bool) -> bool:
        """Considers a few records at the head, as room requires. Returns whether any has left."""
        assert before.queue is not None
        excess, head, freed, kept = self._excess(before, nbytes), before.queue.start, 0, []
        try:
            for record in self._journal.read(before.queue[:_RECORDS_A_TURN]):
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
