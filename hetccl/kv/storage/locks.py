"""File locks, which the kernel or the file server releases if their holder is killed."""

from __future__ import annotations

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOCK_SECONDS = 30.0


def try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: str, gives_up: Callable[[], bool] = lambda: False) -> Iterator[int]:
    """Holds the lock on a file, and gives its descriptor.

    While the lock is busy, this raises BlockingIOError if `gives_up()`, and at last TimeoutError.
    """
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not try_lock(fd):
            if gives_up():
                raise BlockingIOError
            if time.monotonic() > deadline:
                cause = f"another writer has held the store's lock for {_LOCK_SECONDS:g} s"
                raise OSError(errno.ETIMEDOUT, cause, path)
            time.sleep(0.0005)
        try:
            yield fd
        finally:
            # Closing the file would not release the lock if a forked child shares the descriptor.
            fcntl.flock(fd, fcntl.LOCK_UN)
    finally:
        os.close(fd)
