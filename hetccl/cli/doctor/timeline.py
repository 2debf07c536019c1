"""Writes all ranks' calls as one timeline, in the Trace Event format that Perfetto opens."""

from __future__ import annotations

import heapq
import json
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from ...fault.dumps import GroupState
from ..flags import writing
from ..terminal import say
from .clocks import align
from .jobs import Job, spans_of, spell_ranks


class _Slice(NamedTuple):
    """One call of one rank, on that rank's clock."""

    start: float
    end: float
    name: str
    details: dict[str, Any]


def write(path: Path, jobs: Mapping[str, Job]) -> None:
    """Each rank is a process of the timeline, and each of its groups has tracks there."""
    labels: list[dict[str, Any]] = []
    placed: list[tuple[dict[str, int], _Slice]] = []
    ids = count(1)
    for name, job in jobs.items():
        clocks, untied = align(job)
        if untied:
            say(
                f"No collective ties {spell_ranks(untied)} of job {name} to the others, so the "
                "timeline relies on the hosts' clocks there"
            )
        for rank, clock in sorted(clocks.items()):
            process, dump = {"pid": next(ids)}, job.dumps[rank]
            title = job.name(rank) + f" (job {name})" * (len(jobs) > 1)
            labels.append({"ph": "M", "name": "process_name", **process, "args": {"name": title}})
            for label, slices in _tracks(job, rank, dump.clock or 0):
                track = {**process, "tid": next(ids)}
                labels.append({"ph": "M", "name": "thread_name", **track, "args": {"name": label}})
                placed += [
                    (track, s._replace(start=clock(s.start), end=clock(s.end))) for s in slices
                ]
    if not placed:
        raise ValueError("these dumps have no call with times, which dumps of version 1 lack")
    origin, events = min(each.start for _, each in placed), []
    for track, (start, end, name, details) in placed:
        # Round both ends, so that a call never overlaps the next.
        first, last = (round((moment - origin) * 1e6) for moment in (start, end))
        when = {"ts": first, "dur": last - first}
        events.append({"ph": "X", "name": name, **track, **when, "args": details})
    with writing(path):
        path.write_text(json.dumps({"traceEvents": labels + events}), "utf-8")
    say(f"Wrote {len(events)} calls to {path}; open it in Perfetto")


def _tracks(job: Job, rank: int, now: float) -> Iterator[tuple[str, list[_Slice]]]:
    for group, state in job.dumps[rank].groups.items():
        label = f"{spell_ranks(state.ranks)} ({group})"
        if collectives := list(_collectives(state, job.signatures[group], now)):
            yield label, collectives
        for slices in _without_overlaps(sorted(_transfers(state, now), key=lambda s: s.start)):
            yield f"sends and receives of {label}", slices


def _collectives(state: GroupState, signatures: dict[int, str], now: float) -> Iterator[_Slice]:
    for number, (start, end) in spans_of(state, now):
        call, times = signatures.get(number, "collective"), state.times[number]
        details = {"number": number, "call": call, "ended": times.ended is not None}
        details["ms_after_it_was_made"] = round((start - times.made) * 1e3, 3)
        yield _Slice(start, end, call.partition("(")[0], details)


def _transfers(state: GroupState, now: float) -> Iterator[_Slice]:
    for call, peer, tag, nbytes, made, waited, ended in state.past_transfers + state.transfers:
        if made:
            name = f"{call} {'to' if call == 'send' else 'from'} {'any' if peer is None else peer}"
            details: dict[str, Any] = {"tag": tag, "bytes": nbytes, "ended": ended is not None}
            details["ms_waited"] = round((waited or 0) * 1e3, 3)
            yield _Slice(made, max(made, ended or now), name, details)


def _without_overlaps(slices: list[_Slice]) -> list[list[_Slice]]:
    """Shares sorted slices among few tracks, since Perfetto drops those that overlap on one."""
    tracks: list[list[_Slice]] = []
    ends: list[tuple[float, int]] = []
    for each in slices:
        if ends and ends[0][0] <= each.start:
            index = heapq.heappop(ends)[1]
        else:
            index = len(tracks)
            tracks.append([])
        tracks[index].append(each)
        heapq.heappush(ends, (each.end, index))
    return tracks
