"""Writes and reads dumps: a rank's recent calls and its groups' state, as JSON.

`hetccl doctor DUMP_DIR` reads them. docs/monitoring.md has the format. csrc/dumper.c writes partial
dumps in the same format.
"""

from __future__ import annotations

import json
import time
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from ..bootstrap.peer_info import Contact
from ..common.constants import VERSION

FORMAT, FORMAT_VERSION = "hetccl-dump", 2
MOST_BYTES = 64 << 20
_MICROSECOND = 1e-6
_drafts = count()


class Times(NamedTuple):
    """A collective's times, in seconds on its rank's own clock."""

    made: float
    reached: float | None  # when a device's stream reached the call, if that could be seen
    ended: float | None


class Transfer(NamedTuple):
    """A send or a receive. Its times are None in a dump of version 1."""

    call: str
    peer: int | None  # None for any rank
    tag: int
    nbytes: int | None
    made: float | None
    waited: float | None  # for how many seconds a caller has waited for it
    ended: float | None


class Rates(NamedTuple):
    """The speed of one end of a link, in bytes a second. A rate that is not known is 0."""

    transport: str
    best: float  # the highest at which this end has sent, over a second
    latest: float  # the highest at which it can have sent, in its latest such second
    intake: float  # what it has lately received, for each second that it waited on the link


class GroupState(NamedTuple):
    """One group, as one rank saw it when it wrote its dump."""

    ranks: list[int]
    # The signatures of recent calls, by number. In a partial dump they are None.
    calls: dict[int, str | None]
    waiting_in: int | None  # the number of the collective that had not finished
    transfers: list[Transfer]  # those that were outstanding
    # The name of the error's class, its cause, and the ranks that it blames.
    failure: tuple[str, str, list[int]] | None
    # A dump of version 1 has none of the rest.
    times: dict[int, Times]
    past_transfers: list[Transfer]
    links: dict[tuple[int, str], Rates]  # by the peer and the link's name
    on_device: bool
    # The name of the rank's domain, if a library joins the domain's ranks.
    library_domain: str | None
    # Whether the rank's stream had yet to reach the call `waiting_in`.
    stream_is_behind: bool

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
    clock: float | None  # the rank's own clock at `time`, or None in a dump of version 1
    is_partial: bool
    is_terminated: bool


def heading(job: str, me: Contact) -> dict[str, Any]:
    """The members of a rank's dumps that never change."""
    versions = {"format": FORMAT, "version": FORMAT_VERSION, "hetccl": VERSION}
    return {**versions, "job": job, "rank": me.rank, "host": me.host}


def members_of(entry: dict[str, Any]) -> str:
    """An object's JSON without its braces, for the core to add further members to."""
    return json.dumps(entry)[1:-1]


def path_of(folder: Path, job: str, rank: int, is_partial: bool = False) -> Path:
    return folder / f"hetccl-{job}-rank{rank}{'-partial' * is_partial}.json"


def calls_with_times(guard: _core.Guard, recent: list[tuple[int, str]]) -> list[dict[str, Any]]:
    """A dump's entries for a group's `recent` calls, which are numbers with their signatures."""
    times = _core.guard_call_times(guard, recent[0][0], recent[-1][0]) if recent else []
    return [
        {"number": number, "call": signature}
        | {key: at for key, at in zip(Times._fields, own, strict=True) if at}
        for (number, signature), own in zip(recent, times, strict=True)
    ]


def write(folder: Path, job: str, me: Contact, groups: list[dict[str, Any]]) -> Path:
    """Writes this rank's dump into `folder`, replacing any earlier one, and returns its path."""
    dump = {
        **heading(job, me),
        "time": time.time(),
        "clock": time.clock_gettime_ns(time.CLOCK_MONOTONIC) // 1000,
        "partial": False,
        "terminated": _core.is_terminated(),
        "groups": groups,
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = path_of(folder, job, me.rank)
    # Write and then rename, so that a rank killed halfway leaves its previous dump intact.
    # Each draft has its own name, since a signal handler may write a dump in the middle of another.
    draft = path.with_suffix(f".{next(_drafts)}.draft")
    try:
        draft.write_text(json.dumps(dump), "utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    path_of(folder, job, me.rank, is_partial=True).unlink(missing_ok=True)
    return path


def read(path: Path) -> Dump:
    """Reads a dump. Raises ValueError, with the reason, if the file is not a complete dump."""
    try:
        if not path.is_file():
            raise ValueError("it is not a regular file")
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES >> 20} MiB")
        dump = json.loads(path.read_bytes())
        if dump["format"] != FORMAT:
            raise ValueError(f"its format is {dump['format']!r}, and not {FORMAT!r}")
        if dump["version"] not in (1, FORMAT_VERSION):
            raise ValueError(f"it has format version {dump['version']!r}; use a newer hetccl")
        return Dump(
            str(dump["job"]),
            _finite(dump["time"]),
            int(dump["rank"]),
            dump["host"],
            {str(group["name"]): _group(group) for group in dump["groups"]},
            _finite(dump["clock"]) * _MICROSECOND if dump["version"] > 1 else None,
            bool(dump.get("partial")),
            bool(dump.get("terminated")),
        )
    except KeyError as error:
        raise ValueError(f"it has no {error}") from None
    except (OSError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _finite(number: Any) -> float:
    # The core's numbers have 64 bits. A larger one could overflow in the doctor's sums.
    if not abs(value := float(number)) < 2**64:
        raise ValueError(f"it has {value} in place of a number")
    return value


def _optional(number: Any) -> int | None:
    return None if number is None else int(number)


def _seconds(entry: dict[str, Any], key: str) -> float | None:
    return None if entry.get(key) is None else _finite(entry[key]) * _MICROSECOND


def _transfer(entry: dict[str, Any]) -> Transfer:
    times = (_seconds(entry, key) for key in ("made", "waited", "ended"))
    peer, nbytes = _optional(entry["peer"]), _optional(entry.get("bytes"))
    return Transfer(str(entry["call"]), peer, int(entry["tag"]), nbytes, *times)


def _group(group: dict[str, Any]) -> GroupState:
    failure, calls = group["failure"], {int(call["number"]): call for call in group["calls"]}
    return GroupState(
        list(map(int, group["ranks"])),
        {n: None if call["call"] is None else str(call["call"]) for n, call in calls.items()},
        _optional(group["waiting_in"]),
        list(map(_transfer, group["transfers"])),
        (str(failure["error"]), str(failure["cause"]), list(map(int, failure["ranks"])))
        if failure
        else None,
        {
            number: Times(made, _seconds(call, "reached"), _seconds(call, "ended"))
            for number, call in sorted(calls.items())
            if (made := _seconds(call, "made")) is not None
        },
        list(map(_transfer, group.get("past_transfers", ()))),
        {
            (int(link["peer"]), str(link["name"])): Rates(
                str(link["transport"]), *(_finite(link[f"{key}_rate"]) for key in Rates._fields[1:])
            )
            for link in group.get("links", ())
        },
        bool(group.get("on_device")),
        str(group["domain"]) if group.get("library") else None,
        bool(group.get("stream_is_behind")),
    )
