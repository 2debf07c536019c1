"""Has a job's dump written on SIGTERM, and whenever the request file in its folder changes.

The core notices both, and needs no GIL for that; see csrc/dumper.h and csrc/sigterm.h. It wakes the
thread that this module starts, which writes the dumps.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sized
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from .. import _core
from ..bootstrap.peer_info import Contact
from ..common.log import log
from . import dumps

REQUEST_FILE = "hetccl-request"


class Dumpable(Protocol):
    """A job, as this module sees it."""

    def dump(self, folder: Path) -> Path: ...

    def assembled_groups(self) -> Sized: ...


_jobs: dict[Dumpable, tuple[Path, Contact]] = {}
# The thread that writes dumps, once it has started. It lasts as long as the process.
_threads: dict[str, threading.Thread] = {}
os.register_at_fork(after_in_child=_jobs.clear)
os.register_at_fork(after_in_child=_threads.clear)


@contextmanager
def served(job: Dumpable, name: str, me: Contact, folder: Path | None) -> Iterator[None]:
    """Serves requests for a job's dump while the block runs, if the job has a dump folder."""
    if not folder:
        yield
        return
    # The core cannot make the folder. If this cannot either, a dump will say so.
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    thread = threading.Thread(target=_serve, name="hetccl-dump", daemon=True)
    if _threads.setdefault(thread.name, thread) is thread:
        thread.start()
    partial = dumps.path_of(folder, name, me.rank, is_partial=True)
    draft, request = partial.with_suffix(".draft"), folder / REQUEST_FILE
    heading = dumps.members_of(dumps.heading(name, me))
    _core.dumper_add(me.local_name, bytes(partial), bytes(draft), bytes(request), heading)
    _jobs[job] = folder, me
    try:
        yield
    finally:
        _core.dumper_remove(me.local_name)
        _jobs.pop(job, None)


def _serve() -> None:
    answered = 0
    while True:
        answered = _core.dumper_await(answered)
        _dump_all()


def _dump_all() -> None:
    for job, (folder, me) in _jobs.copy().items():
        try:
            # A job that is ending must not replace a dump that says why.
            if job.assembled_groups():
                job.dump(folder)
        except Exception as error:
            log.warning("hetccl: rank %d cannot write a dump to %s: %r", me.rank, folder, error)
