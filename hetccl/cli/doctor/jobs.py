"""A job as its ranks' dumps show it, and the words in which the doctor names its ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...fault import dumps
from ...fault.dumps import Dump, GroupState
from ..terminal import say

MOST_NAMED = 16
# Collectives that cannot end on any rank until every rank has begun them.
_MADE_BY_ALL = "all_reduce(", "all_gather(", "reduce_scatter(", "barrier("


class Span(NamedTuple):
    """The time in which a collective was a rank's oldest in its group, on that rank's clock."""

    start: float
    end: float


def spans_of(state: GroupState, now: float | None = None) -> Iterator[tuple[int, Span]]:
    """Yields each ended call's number and span. With `now`, so too for the call `waiting_in`."""
    free_at = float("-inf")
    for number, (made, reached, ended) in state.times.items():
        end = now if ended is None and number == state.waiting_in else ended
        if end is not None:
            yield number, Span(min(end, max(made, free_at) if reached is None else reached), end)
            free_at = end


class Job:
    """The latest dump of each rank of one job."""

    def __init__(self, found: list[Dump]) -> None:
        self.dumps: dict[int, Dump] = {}
        for dump in sorted(found, key=lambda dump: dump.time):
            earlier = self.dumps.get(dump.rank)
            # A partial dump does not say why a group failed.
            if not (dump.is_partial and earlier and has_failure(earlier)):
                self.dumps[dump.rank] = dump
        # By group, and then by rank.
        self.groups: dict[str, dict[int, GroupState]] = defaultdict(dict)
        for rank, dump in sorted(self.dumps.items()):
            for name, state in dump.groups.items():
                self.groups[name][rank] = state
        self.members = {name: next(iter(by.values())).ranks for name, by in self.groups.items()}
        self.ranks = {*self.dumps, *(rank for ranks in self.members.values() for rank in ranks)}
        # Each group's calls, as any member has them.
        self.signatures = {
            name: {n: call for state in by.values() for n, call in state.calls.items() if call}
            for name, by in self.groups.items()
        }
        # The ranks that are known to have made further calls after writing their dumps.
        self.outdated = {rank for group in self.groups for rank in self._outdated_in(group)}

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self.dumps[rank].host}" if rank in self.dumps else f"rank {rank}"

    def describe(self, group: str) -> str:
        return f"the group of {spell_ranks(self.members[group])}"

    def meetings(self, group: str) -> list[int]:
        """The numbers of the group's calls that end on all ranks at about the same moment."""
        return sorted(
            number
            for number, call in self.signatures[group].items()
            if call.startswith(_MADE_BY_ALL) and "count=0," not in call
        )

    def _outdated_in(self, group: str) -> list[int]:
        states = self.groups[group]
        ended = max(s.waiting_in - 1 if s.waiting_in else s.last for s in states.values())
        made_by_all = max((number for number in self.meetings(group) if number <= ended), default=0)
        return [rank for rank, state in states.items() if state.last < made_by_all]


def has_failure(dump: Dump) -> bool:
    return any(state.failure for state in dump.groups.values())


def dump_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("hetccl-*.json")) if folder.is_dir() else []


def read_jobs(paths: Iterable[Path]) -> dict[str, Job]:
    """The jobs that have dumps among `paths`, by name, the oldest first."""
    found: dict[str, list[Dump]] = defaultdict(list)
    for path in paths:
        try:
            dump = dumps.read(path)
        except ValueError as error:
            say(f"Skipping {path}: {error}")
        else:
            found[dump.job].append(dump)
    in_order = sorted(found, key=lambda name: min(dump.time for dump in found[name]))
    return {name: Job(found[name]) for name in in_order}


def some(things: Iterable[object]) -> str:
    words = list(map(str, things))
    more = f" and {len(words) - MOST_NAMED} more" if len(words) > MOST_NAMED else ""
    return ", ".join(words[:MOST_NAMED]) + more


def spell_ranks(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {some(sorted(ranks))}"
