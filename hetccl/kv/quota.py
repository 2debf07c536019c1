"""Keeps a store's folder within its size limit, even if writers are killed at any point.

The file `usage` holds an upper bound on the bytes stored, and is also the writers' lock. When the
bound reaches the limit, the folder is counted again and old blocks are evicted.

A block is first written as a draft, which its writer keeps locked. So an unlocked draft is an
orphan whose writer has died.
"""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

SUFFIX = ".safetensors"
# Eviction frees space down to this fraction of the limit. Each eviction lists the whole folder, so
# evictions should be rare.
KEPT_FRACTION = 0.9
_HEX = "[0-9a-f]"
_LOCK_SECONDS = 30.0


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Quota:
    """Adds files to a store's folder, and evicts the least recently used blocks to make room."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder, self._limit, self._drafts = folder, limit, folder / "drafts"
        self.evicted = 0

    def publish(self, path: str, content: bytes, used_ns: int) -> None:
        """Writes a file atomically, with `used_ns` as the time of its last use."""
        draft = self._drafts / f"{secrets.token_hex(16)}.{len(content)}"
        with ExitStack() as held:
            with self._locked() as usage:
                self._make_room(usage, len(content))
                self._drafts.mkdir(exist_ok=True)
                file = held.enter_context(draft.open("xb"))
                held.callback(draft.unlink, missing_ok=True)
                _try_lock(file)
            file.write(content)
            file.flush()
            os.utime(draft, ns=(used_ns, used_ns))
            Path(path).parent.mkdir(exist_ok=True)
            with self._locked():
                # Never replace a block. Another writer's copy may differ in its bits, and a reader
                # may already hold that copy's checksums.
                if not os.path.exists(path):
                    draft.rename(path)

    def remove_orphans(self) -> None:
        if any(self._drafts.glob("*")):
            with self._locked():
                self._delete_orphans()

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        fd = os.open(self._folder / "usage", os.O_RDWR | os.O_CREAT, 0o666)
        with open(fd, "r+b", buffering=0) as usage:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(usage):
                if time.monotonic() > deadline:
                    cause = f"another writer has held the store's lock for {_LOCK_SECONDS:g} s"
                    raise OSError(errno.ETIMEDOUT, cause)
                time.sleep(0.001)
            try:
                yield usage
            finally:
                # Closing the file would not release the lock if a forked child shares the
                # descriptor.
                fcntl.flock(usage, fcntl.LOCK_UN)

    def _make_room(self, usage: BinaryIO, nbytes: int) -> None:
        text = usage.read(20).strip()
        total = int(text) if text.isdigit() else None
        if total is None or (self._limit and total + nbytes > self._limit):
            total = self._recount(nbytes)
        os.pwrite(usage.fileno(), b"%20d" % (total + nbytes), 0)

    def _recount(self, nbytes: int) -> int:
        """Evicts blocks if `nbytes` more would not fit, and returns the bytes then in use."""
        # Count drafts first, so that a draft published meanwhile is counted twice instead of
        # missed.
        total, blocks = self._delete_orphans(), []
        for path in self._folder.glob(f"{_HEX * 2}/{_HEX * 64}{SUFFIX}"):
            with suppress(FileNotFoundError):
                found = path.stat()
                blocks.append((found.st_mtime_ns, found.st_size, path))
                total += found.st_size
        if self._limit and total + nbytes > self._limit:
            for _, size, path in sorted(blocks):
                if total + nbytes <= KEPT_FRACTION * self._limit:
                    break
                path.unlink(missing_ok=True)
                total, self.evicted = total - size, self.evicted + 1
            if total + nbytes > self._limit:
                raise OSError(errno.ENOSPC, f"its limit of {self._limit} bytes leaves no room")
        return total

    def _delete_orphans(self) -> int:
        """Deletes orphaned drafts, and returns the total size that the live drafts will reach."""
        total = 0
        for path in self._drafts.glob(f"{_HEX * 32}.[0-9]*"):
            with suppress(FileNotFoundError, ValueError), path.open("r+b") as file:
                if _try_lock(file):
                    path.unlink()
                else:
                    total += int(path.suffix[1:])
        return total
