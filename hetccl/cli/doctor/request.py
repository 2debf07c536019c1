"""`hetccl doctor DUMP_DIR --request`: asks the running ranks for dumps, and waits for them."""

from __future__ import annotations

import secrets
import time
from contextlib import suppress
from pathlib import Path

from ...fault import dumps
from ...fault.dump_requests import REQUEST_FILE
from ..flags import writing
from .jobs import dump_files

# A rank looks for a request twice a second, and gives its Python a second to answer.
_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.1


def request_dumps(folder: Path) -> list[Path]:
    """Returns the dumps that answer the request. Older ones would mislead, and are left out."""
    if not folder.is_dir():
        raise ValueError(f"{str(folder)!r} is not a folder; name the job's HETCCL_DUMP_DIR")
    before = _versions(folder)
    with writing(request := folder / REQUEST_FILE):
        request.write_text(secrets.token_hex(16), "utf-8")
    answers: dict[Path, tuple[str, int]] = {}
    awaited: set[tuple[str, int]] = set()
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline and not (answers and awaited <= {*answers.values()}):
        time.sleep(_POLL_SECONDS)
        for path, version in _versions(folder).items():
            if path not in answers and version != before.get(path):
                with suppress(ValueError):
                    dump = dumps.read(path)
                    answers[path] = dump.job, dump.rank
                    awaited |= {(dump.job, r) for each in dump.groups.values() for r in each.ranks}
                    deadline = time.monotonic() + _WAIT_SECONDS
    if not answers:
        raise ValueError(
            f"no rank answered in {_WAIT_SECONDS:g} s; the job must be running, with "
            f"HETCCL_DUMP_DIR={folder} and on a host that has this folder"
        )
    return [path for path, version in _versions(folder).items() if version != before.get(path)]


def _versions(folder: Path) -> dict[Path, tuple[int, int]]:
    """What shows that a dump has been replaced, with no need to compare two hosts' clocks."""
    versions = {}
    for path in dump_files(folder):
        with suppress(OSError):
            status = path.stat()
            versions[path] = status.st_ino, status.st_mtime_ns
    return versions
