"""Files that are being written, and become blocks when they are renamed.

A writer keeps its drafts locked. So an unlocked draft is an orphan whose writer has died.
"""

from __future__ import annotations

import os
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from .locks import try_lock


class Draft(NamedTuple):
    path: str
    fd: int


def new_draft(folder: str, nbytes: int, held: ExitStack) -> Draft:
    """Makes an empty draft, which `held` closes and, unless it has been renamed, deletes."""
    while True:
        path = f"{folder}/drafts/{secrets.token_hex(16)}.{nbytes}"
        try:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileNotFoundError:
            with suppress(FileExistsError):
                os.mkdir(f"{folder}/drafts")
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        held.callback(os.close, fd)
        held.callback(remove, path)
        # Until it is locked, another process may take the draft for an orphan.
        if try_lock(fd) and os.access(path, os.F_OK):
            return Draft(path, fd)


def remove_orphans(folder: str) -> None:
    for path in Path(folder, "drafts").glob(f"{'[0-9a-f]' * 32}.[0-9]*"):
        with suppress(OSError), path.open("r+b") as file:
            if try_lock(file.fileno()):
                path.unlink()


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def write_all(fd: int, data: bytes, offset: int = 0) -> None:
    """Writes all of `data`, or raises. One write may stop short when the disk fills."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, offset)
        rest, offset = rest[written:], offset + written
