"""Keeps a store's folder within its limit, among writers that may be killed at any point.

The file `usage` never counts less than is stored. Once it says that the folder is full, the folder
is counted afresh. A draft is locked while it is written, so one that is not locked is an orphan.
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
# Eviction goes down to this part of the limit, since each one lists the whole folder.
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
    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder, self._limit, self._drafts = folder, limit, folder / "drafts"
        self.evicted = 0

    def publish(self, path: str, content: bytes, used_ns: int) -> None:
        """The file appears whole or not at all."""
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
                # Another writer's bits may differ, and a reader may already have its checksums.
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
                # Closing would not do, if a forked child has the descriptor too.
                fcntl.flock(usage, fcntl.LOCK_UN)

    def _make_room(self, usage: BinaryIO, nbytes: int) -> None:
        text = usage.read(20).strip()
        total = int(text) if text.isdigit() else None
        if total is None or (self._limit and total + nbytes > self._limit):
            total = self._recount(nbytes)
        os.pwrite(usage.fileno(), b"%20d" % (total + nbytes), 0)

    def _recount(self, nbytes: int) -> int:
        # Drafts first: one that is published meanwhile then counts twice, and is not missed.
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
        """Deletes the orphans. Returns the bytes that the other drafts will have."""
        total = 0
        for path in self._drafts.glob(f"{_HEX * 32}.[0-9]*"):
            with suppress(FileNotFoundError, ValueError), path.open("r+b") as file:
                if _try_lock(file):
                    path.unlink()
                else:
                    total += int(path.suffix[1:])
        return total
