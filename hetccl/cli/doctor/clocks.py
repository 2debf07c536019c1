"""Puts the ranks' own clocks on one scale, by the collectives that end on all ranks together."""

from __future__ import annotations

from collections import deque
from statistics import median
from typing import NamedTuple

from .jobs import Job

# Over a shorter time, or with fewer calls, noise would outweigh the drift between two clocks.
_DRIFT_SECONDS, _DRIFT_CALLS = 10.0, 16


class Clock(NamedTuple):
    """Converts a rank's time to the common scale, which is the lowest rank's Unix time."""

    own: float
    common: float
    pace: float = 1.0

    def __call__(self, own: float) -> float:
        return self.common + (own - self.own) * self.pace


def align(job: Job) -> tuple[dict[int, Clock], list[int]]:
    """The clock of each rank that has times; and the ranks that no chain of collectives ties to the
    first, for which only their hosts' time of day is known."""
    clocks: dict[int, Clock] = {}
    untied: list[int] = []
    meetings = {group: job.meetings(group) for group in job.groups}
    for root, dump in sorted(job.dumps.items()):
        if root in clocks or dump.clock is None:
            continue
        tied = set(clocks)
        clocks[root], unvisited = Clock(dump.clock, dump.time), deque([root])
        while unvisited and len(clocks) < len(job.dumps):
            known = unvisited.popleft()
            for group, state in job.dumps[known].groups.items():
                ends = {n: at.ended for n in meetings[group] if (at := state.times.get(n))}
                for rank in job.groups[group].keys() - clocks.keys():
                    times = job.groups[group][rank].times
                    pairs = [
                        (own, clocks[known](end))
                        for number, end in ends.items()
                        if end and number in times and (own := times[number].ended)
                    ]
                    if pairs:
                        clocks[rank] = _fit(pairs)
                        unvisited.append(rank)
        untied += clocks.keys() - tied if tied else ()
    return clocks, untied


def _fit(pairs: list[tuple[float, float]]) -> Clock:
    """A line through pairs of own and common times, which a few odd pairs do not move."""

    def middle(some: list[tuple[float, float]]) -> Clock:
        at = median(own for own, _ in some)
        return Clock(at, at + median(common - own for own, common in some))

    half = len(pairs) // 2
    if len(pairs) >= _DRIFT_CALLS:
        early, late = middle(pairs[:half]), middle(pairs[half:])
        if late.own - early.own >= _DRIFT_SECONDS:
            return early._replace(pace=(late.common - early.common) / (late.own - early.own))
    return middle(pairs)
