"""A store's folder, whatever the format of its files: adding them, and reporting bad ones."""

from __future__ import annotations

import errno
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ...common.log import warn_once
from ...common.settings import parse_bytes
from .drafts import Draft, new_draft, remove, remove_orphans
from .eviction import Evictor
from .header import BadBlock
from .journal import Journal, Record, Usage

_COUNTS = (
    "bytes_read", "blocks_saved", "blocks_unsaved", "blocks_evicted", "blocks_missing",
    "blocks_unreadable", "blocks_torn", "blocks_corrupt", "blocks_foreign", "blocks_newer",
)  # fmt: skip
# One prompt may fill this fraction of the limit. Any more would evict the prompt's own blocks.
_ONE_PROMPT = 0.9
# New files are published in batches, since taking a lock is slow on a shared file system.
_BATCH_FILES, _BATCH_BYTES = 16, 64 << 20

# Writes the files of the blocks with the given indices, each to its descriptor.
Write = Callable[[Sequence[int], Sequence[int]], None]


def size_of(name: str, given: int | str) -> int:
    """Parses the argument `name` as a positive number of bytes, such as 1024 or "2G"."""
    try:
        nbytes = parse_bytes(str(given))
    except ValueError as error:
        raise ValueError(f"{name}={error}") from None
    if not nbytes:
        raise ValueError(f"{name}={given!r} leaves no room; give a size such as '2G'")
    return nbytes


def used_at(now: int, index: int) -> int:
    """Returns the time of last use to record for the block at `index` of a prompt.

    A block is useless without the blocks before it. So later blocks are dated slightly earlier, and
    are evicted first.
    """
    return now - 1000 * index


class Folder:
    """The files of a store, by their names within its folder."""

    def __init__(self, path: Path, limit: int | str | None) -> None:
        self._limit = None if limit is None else size_of("limit", limit)
        try:
            # Parent folders are not made, since that would hide a volume that is not mounted.
            path.mkdir(exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"cannot make the KV store {path}: {error.strerror}; name a folder, or a "
                "new one inside a folder that exists"
            ) from None
        self.path, self._journal = str(path), Journal(str(path))
        self._evictor = Evictor(self.path, self._journal, self._limit)
        self._counts: Counter[str] = Counter()
        self._counting = threading.Lock()
        # A store may be read-only. If it is not, the first save meets the same error and warns.
        with suppress(OSError):
            remove_orphans(self.path)
            self._evictor.adopt()

    def has(self, name: str) -> bool:
        return os.access(f"{self.path}/{name}", os.F_OK)

    def touch(self, name: str, used_ns: int) -> bool:
        """Marks a file as used, and returns whether it exists."""
        try:
            os.utime(f"{self.path}/{name}", ns=(used_ns, used_ns))
        except FileNotFoundError:
            return False
        except OSError:
            # utime also fails on a file that exists, if the store is read-only or another user's.
            return self.has(name)
        return True

    def count_found(self, keys: Sequence[str], is_found: Callable[[str], bool]) -> int:
        """Counts a prompt's blocks up to the first that is not found."""
        count = next((index for index, key in enumerate(keys) if not is_found(key)), len(keys))
        if keys and not count and not os.path.isdir(self.path):
            warn_once(f"the KV store {self.path} has gone, so every prompt is computed in full")
        return count

    def save(
        self, names: dict[int, str], now: int, file_bytes: int, block_bytes: int, write: Write
    ) -> int:
        """Adds a file for each block of a prompt that `names` has, and returns how many it added.

        The sizes are upper bounds, for one file and for all files of a block. A failure only logs
        a warning.
        """
        most = self._limit and int(_ONE_PROMPT * self._limit / block_bytes)
        wanted = [(n, name) for n, name in sorted(names.items()) if most is None or n < most]
        added: list[str] = []

        def add(blocks: Sequence[tuple[int, str]], step: int) -> None:
            for start in range(0, len(blocks), step):
                self._add(dict(blocks[start : start + step]), now, file_bytes, write, added)

        unsaved, cause = len(names) - len(wanted), "the prompt is longer than its limit"
        try:
            try:
                # The last block goes first, so that it is also the first to be evicted.
                add(wanted[::-1], max(1, min(_BATCH_FILES, _BATCH_BYTES // file_bytes)))
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                # The prompt's end is useless without its beginning, so it gives up its room.
                while added:
                    remove(f"{self.path}/{added.pop()}")
                add(wanted, 1)
        except OSError as error:
            unsaved, cause = sum(not self.has(name) for name in names.values()), str(error)
        if unsaved:
            self.count("blocks_unsaved", unsaved)
            warn_once(
                f"the KV store {self.path} did not take {unsaved} blocks, which will be computed "
                f"again: {cause}",
                topic=f"saving to {self.path}",
            )
        self.count("blocks_saved", len(added))
        return len(added)

    def report(self, name: str, error: BadBlock | OSError, tokens: int) -> str:
        """Counts and logs a file that could not be loaded, and returns the message."""
        path = f"{self.path}/{name}"
        if isinstance(error, BadBlock):
            kind, cause = error.kind, str(error)
        else:
            kind = "missing" if isinstance(error, FileNotFoundError) else "unreadable"
            cause = f"cannot be read: {error.strerror}"
        if kind in ("torn", "corrupt", "foreign"):
            # Delete the bad file, so that the block is saved again once it has been computed.
            with suppress(OSError):
                os.unlink(path)
        self.count(f"blocks_{kind}", 1)
        message = f"the KV block {path} {cause}, so tokens from {tokens} on must be computed"
        warn_once(message, topic=f"{kind} in {self.path}")
        return message

    def count(self, name: str, amount: int) -> None:
        with self._counting:
            self._counts[name] += amount

    def stats(self) -> dict[str, int]:
        counts = {name: self._counts[name] for name in _COUNTS}
        return counts | {"blocks_evicted": self._evictor.evicted}

    def _add(
        self, names: dict[int, str], now: int, file_bytes: int, write: Write, added: list[str]
    ) -> None:
        """Writes and publishes a batch, and appends each new file's name to `added`."""
        self._evictor.start(len(names), file_bytes)
        with ExitStack() as held:
            drafts = [new_draft(self.path, file_bytes, held) for _ in names]
            write([*names], [draft.fd for draft in drafts])
            written = {}
            for (index, name), draft in zip(names.items(), drafts, strict=True):
                os.utime(draft.fd, ns=(used_at(now, index),) * 2)
                # The file system may round the time.
                found = os.fstat(draft.fd)
                written[draft] = Record(found.st_mtime_ns, found.st_size, name)
            while not self._publish(written, added):
                self._evictor.make_room(sum(record.nbytes for record in written.values()))

    def _publish(self, written: dict[Draft, Record], added: list[str]) -> bool:
        """Turns drafts into blocks. Returns False if there is no room."""
        with self._journal.locked() as (fd, usage):
            # Never replace a block. Another writer's copy may differ in its bits, and a reader may
            # already hold that copy's checksums.
            new = {record.name: draft for draft, record in written.items()}
            new = {name: draft for name, draft in new.items() if not self.has(name)}
            records = [written[draft] for draft in new.values()]
            nbytes = sum(record.nbytes for record in records)
            if usage.total is None or not self._evictor.fits(usage, nbytes):
                return False
            # The records go first, so that no file is ever uncounted.
            queue = None if usage.queue is None else self._journal.append(usage.queue, records)
            Usage(usage.total + nbytes, queue).write(fd)
            for name, draft in new.items():
                self._rename(draft, name)
                added.append(name)
        return True

    def _rename(self, draft: Draft, name: str) -> None:
        # The evictor deletes a block's folder when it is empty, so this may take several tries.
        for _ in range(3):
            with suppress(FileNotFoundError):
                return os.rename(draft.path, f"{self.path}/{name}")
            for parent in (name[:2], os.path.dirname(name)):
                with suppress(FileExistsError):
                    os.mkdir(f"{self.path}/{parent}")
        os.rename(draft.path, f"{self.path}/{name}")
