"""Finds the ranks that are habitually late, by comparing durations and never two ranks' clocks.

An all-reduce ends on all ranks at about the same moment. So the rank that spent the least time in
it came last, by the difference. That is the rank's own doing only if it had also spent longer than
the others outside of hetccl, and not in waiting for some third rank or for a link.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise
from statistics import median_high, median_low
from typing import NamedTuple

from ...fault.dumps import Dump, GroupState
from .jobs import Job, Span, spans_of

# Shorter delays are within the noise of a busy host, and of the sampling of a device's stream.
_LEAST_SECONDS = 0.01
# A rank is named only if its delays take this part of the time, if they add up to this many times
# those of a typical rank, and if chance would single any rank out so clearly at most this often.
_LEAST_SHARE = 0.01
_LEAST_RATIO = 4
_MOST_CHANCE = 0.01


class Habit(NamedTuple):
    """One rank's lateness in one group."""

    rank: int
    group: str
    delays: list[float]
    compared: int  # how many of the group's calls
    share: float  # of the time since the first delay
    with_its_domain: bool  # whether a library hides which of the domain's devices was late

    def __str__(self) -> str:
        return (
            f"{median_high(self.delays) * 1e3:.0f} ms late for {len(self.delays)} of "
            f"{self.compared} collectives"
        )


class _Arrival(NamedTuple):
    """One rank's part in one call. A *lead* is a time before the call's end."""

    # Ranks whose devices a library joins reach their links together, and so have one vote.
    team: Hashable
    lead: float
    host_lead: float
    is_exact: bool  # if not, the rank's stream may have come later than `lead` says
    own_time: float  # since the group's previous meeting, outside of all of hetccl's calls


class _Calendar:
    """The times in which one rank was in any call of any group."""

    def __init__(self, dump: Dump) -> None:
        states = dump.groups.values()
        spans = [span for state in states for _, span in spans_of(state)]
        spans += [
            Span(each.ended - each.waited, each.ended)
            for state in states
            for each in state.past_transfers
            if each.ended and each.waited
        ]
        # Spans that do not overlap: where each starts, and the total time before and after it.
        self._starts, self._totals, covered_to = [-math.inf], [0.0, 0.0], -math.inf
        for start, end in sorted(spans):
            if end > (start := max(start, covered_to)):
                self._starts.append(start)
                self._totals.append(self._totals[-1] + end - start)
                covered_to = end

    def free_time(self, start: float, end: float) -> float:
        return max(0.0, end - start - self._busy_until(end) + self._busy_until(start))

    def _busy_until(self, moment: float) -> float:
        index = bisect_right(self._starts, moment) - 1
        return min(self._totals[index] + moment - self._starts[index], self._totals[index + 1])


def late_ranks(job: Job) -> list[Habit]:
    """Each late rank's habit in the group where it costs the most, the worst first."""
    calendars = {rank: _Calendar(dump) for rank, dump in job.dumps.items()}
    habits = [habit for group in job.groups for habit in _habits(job, group, calendars)]
    worst = {habit.rank: habit for habit in sorted(habits, key=lambda habit: habit.share)}
    return sorted(worst.values(), key=lambda habit: (-round(habit.share, 2), habit.rank))


def _habits(job: Job, group: str, calendars: dict[int, _Calendar]) -> Iterator[Habit]:
    states, meetings = job.groups[group], job.meetings(group)
    calls: dict[int, dict[int, _Arrival]] = defaultdict(dict)
    for rank, state in states.items():
        for number, arrival in _arrivals(rank, state, meetings, calendars[rank]):
            calls[number][rank] = arrival
    compared = sorted(number for number, arrivals in calls.items() if len(arrivals) > 1)
    delays: dict[int, dict[int, float]] = {rank: {} for rank in states}
    hidden: Counter[int] = Counter()
    for number in compared:
        for rank, delay, is_hidden in _late_in(calls[number]):
            delays[rank][number] = delay
            hidden[rank] += is_hidden
    totals = {rank: sum(own.values()) for rank, own in delays.items()}
    teams = {rank: _team(rank, state) for rank, state in states.items()}
    for rank, every_delay in delays.items():
        own = {number: delay for number, delay in every_delay.items() if delay >= _LEAST_SECONDS}
        if not own:
            continue
        times = states[rank].times
        last = max(each.ended or each.made for each in times.values())
        seconds = last - (times[min(own)].ended or last) + own[min(own)]
        share = min(1.0, sum(own.values()) / seconds)
        others = [r for r in states if teams[r] != teams[rank]] or states.keys() - {rank}
        usual = median_low(totals[r] for r in others)
        if share < _LEAST_SHARE or totals[rank] < _LEAST_RATIO * usual:
            continue
        if _is_beyond_chance(list(own.values()), [delays[r] for r in others]):
            is_hidden = 2 * hidden[rank] > len(every_delay)
            yield Habit(rank, group, list(own.values()), len(compared), share, is_hidden)


def _team(rank: int, state: GroupState) -> Hashable:
    return state.library_domain if state.on_device and state.library_domain else rank


def _arrivals(
    rank: int, state: GroupState, meetings: list[int], calendar: _Calendar
) -> Iterator[tuple[int, _Arrival]]:
    spans = dict(spans_of(state))
    for before, number in pairwise(meetings):
        if before in spans and number in spans:
            (start, end), (made, reached, _) = spans[number], state.times[number]
            # A stream that is still in the previous call has not come to this one.
            lead = end - (start if state.on_device else made)
            is_exact = not state.on_device or reached is not None
            own_time = calendar.free_time(spans[before].end, start)
            yield number, _Arrival(_team(rank, state), lead, end - made, is_exact, own_time)


def _late_in(arrivals: dict[int, _Arrival]) -> Iterator[tuple[int, float, bool]]:
    """Yields the ranks that were late for one call, each with its delay, and with whether the
    cause may lie with another rank of its team."""
    exact = {each.team: each for each in arrivals.values() if each.is_exact}
    is_sure = len(exact) > 1
    voters = (exact if is_sure else arrivals).values()
    usual_lead = median_high(each.lead for each in voters)
    usual_own_time = median_low(each.own_time for each in voters)
    teams: dict[Hashable, dict[int, _Arrival]] = defaultdict(dict)
    for rank, each in arrivals.items():
        teams[each.team][rank] = each
    for team in teams.values():
        lead = min(each.lead for each in team.values())
        delay = usual_lead - lead
        # The others' hosts may only have run ahead, unless the call ended as this team came.
        if delay < _LEAST_SECONDS / 10 or not (is_sure or lead < delay):
            continue
        hosts = {r: each for r, each in team.items() if usual_lead - each.host_lead >= delay / 2}
        late = hosts or {r: each for r, each in team.items() if usual_lead - each.lead >= delay / 2}
        guilty = [r for r, each in late.items() if each.own_time - usual_own_time >= delay / 2]
        if hosts:
            yield from ((rank, delay, False) for rank in guilty)
        elif len(guilty) == len(late):
            yield from ((rank, delay, len(team) > 1) for rank in team)


def _is_beyond_chance(own: list[float], others: list[dict[int, float]]) -> bool:
    """Whether a rank's delays are clearly more frequent than a typical other rank's."""
    # Another rank's delays count against this one's even if they are somewhat shorter.
    alike = median_low(own) / 2
    counts = len(own), median_low(sum(d >= alike for d in each.values()) for each in others)
    # Chernoff's bound on the chance that a fair coin shares two ranks' delays out so unevenly.
    chance = math.exp(-sum(n * math.log(2 * n / sum(counts)) for n in counts if n))
    return counts[0] > counts[1] and (len(others) + 1) * chance < _MOST_CHANCE
