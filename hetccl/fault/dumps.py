"""Writes and reads dumps: a rank's recent calls and its groups' state, as JSON.

`hetccl doctor DUMP_DIR` reads them after a failure. docs/faults.md has the format.
"""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

from ..bootstrap.peer_info import Contact
from ..common.constants import VERSION

FORMAT, FORMAT_VERSION = "hetccl-dump", 1
MOST_BYTES = 64 << 20


class GroupState(NamedTuple):
    """One group, as one rank saw it when it wrote its dump."""

    ranks: list[int]
    calls: dict[int, str]  # the signatures of recent calls, by number
    waiting_in: int | None  # the number of the collective that had not finished
    # The outstanding sends and receives: the call, the peer (None for any) and the tag.
    transfers: list[tuple[str, int | None, int]]
    # The name of the error's class, its cause, and the ranks that it blames.
    failure: tuple[str, str, list[int]] | None

    @property
    def last(self) -> int:
        return max(self.calls, default=0)


class Dump(NamedTuple):
    """The contents of one rank's dump file."""

    job: str
    time: float
    rank: int
    host: str
    groups: dict[str, GroupState]


def write(folder: Path, job: str, me: Contact, groups: list[dict[str, Any]]) -> Path:
    """Writes this rank's dump into `folder`, replacing any earlier one, and returns its path."""
    dump = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "hetccl": VERSION,
        "job": job,
        "time": time.time(),
        "rank": me.rank,
        "host": me.host,
        "groups": groups,
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"hetccl-{job}-rank{me.rank}.json"
    # Write and then rename, so that a rank killed halfway leaves its previous dump intact.
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(dump, indent=1), "utf-8")
    return draft.replace(path)


def read(path: Path) -> Dump:
    """Reads a dump. Raises ValueError, with the reason, if the file is not a complete dump."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES >> 20} MiB")
        dump = json.loads(path.read_bytes())
        if dump["format"] != FORMAT:
            raise ValueError(f"its format is {dump['format']!r}, and not {FORMAT!r}")
        if dump["version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {dump['version']!r}; use a newer hetccl")
        groups = {str(group["name"]): _group(group) for group in dump["groups"]}
        return Dump(str(dump["job"]), float(dump["time"]), int(dump["rank"]), dump["host"], groups)
    except KeyError as error:
        raise ValueError(f"it has no {error}") from None
    except (OSError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _group(group: dict[str, Any]) -> GroupState:
    def optional(number: Any) -> int | None:
        return None if number is None else int(number)

    failure = group["failure"]
    return GroupState(
        list(map(int, group["ranks"])),
        {int(call["number"]): str(call["call"]) for call in group["calls"]},
        optional(group["waiting_in"]),
        [(str(t["call"]), optional(t["peer"]), int(t["tag"])) for t in group["transfers"]],
        (str(failure["error"]), str(failure["cause"]), list(map(int, failure["ranks"])))
        if failure
        else None,
    )
