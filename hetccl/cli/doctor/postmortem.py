"""`hetccl doctor DUMP_DIR`: reads the ranks' dumps, and names the ranks that caused a failure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...fault import dumps
from ...fault.dumps import Dump, GroupState
from ..terminal import say

_MOST_NAMED = 16


class Finding(NamedTuple):
    """The ranks to blame for a job's failure, and the lines that explain why."""

    culprits: list[int]
    reasons: list[str]


def examine(folder: Path) -> int:
    """Diagnoses every job that has dumps in `folder`.

    Returns the exit status: 1 if any went wrong.
    """
    jobs: dict[str, list[Dump]] = defaultdict(list)
    for path in sorted(folder.rglob("hetccl-*.json")) if folder.is_dir() else ():
        try:
            dump = dumps.read(path)
        except ValueError as error:
            say(f"Skipping {path}: {error}")
        else:
            jobs[dump.job].append(dump)
    if not jobs:
        raise ValueError(
            f"{str(folder)!r} is not a folder with a dump in it; set HETCCL_DUMP_DIR for the job, "
            "or call hetccl.dump(folder), and gather every host's files"
        )
    findings = []
    for name, found in sorted(jobs.items(), key=lambda job: min(dump.time for dump in job[1])):
        job = _Job(found)
        say(f"Job {name}: dumps from {len(job.dumps)} of {len(job.ranks)} ranks")
        findings.append(finding := job.diagnose())
        if finding:
            named = [job.name(rank) for rank in finding.culprits]
            say(f"Culprit: {_some(named) or 'not known'}")
        for reason in (
            finding.reasons[:_MOST_NAMED] if finding else ["No rank has failed, or waits."]
        ):
            say(f"  {reason}")
    return int(any(findings))


class _Job:
    """The latest dump of each rank of one job."""

    def __init__(self, found: list[Dump]) -> None:
        self.dumps = {dump.rank: dump for dump in sorted(found, key=lambda dump: dump.time)}
        # By group, and then by rank.
        self._groups: dict[str, dict[int, GroupState]] = defaultdict(dict)
        for rank, dump in self.dumps.items():
            for name, state in dump.groups.items():
                self._groups[name][rank] = state
        self._members = {name: next(iter(by.values())).ranks for name, by in self._groups.items()}
        self.ranks = {*self.dumps, *(rank for ranks in self._members.values() for rank in ranks)}

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self.dumps[rank].host}" if rank in self.dumps else f"rank {rank}"

    def diagnose(self) -> Finding | None:
        """The most telling finding, or None if nothing went wrong.

        Mismatched calls come first, then direct failures, then stalls. A timeout comes last, since
        the rank that it names may itself be waiting for another.
        """
        failures = [s.failure for d in self.dumps.values() for s in d.groups.values() if s.failure]
        told = [Finding(ranks, [f"{error}: {cause}"]) for error, cause, ranks in failures]
        direct = [
            finding
            for finding, failure in zip(told, failures, strict=True)
            if "Timeout" not in failure[0] and not self._is_an_effect(failure)
        ]
        return next(self._mismatches(), None) or next(iter(direct or self._stall() or told), None)

    def _is_an_effect(self, failure: tuple[str, str, list[int]]) -> bool:
        """Whether `failure` blames a rank that had already failed in some other way."""
        for rank in self.dumps.keys() & failure[2]:
            own = [state.failure for state in self.dumps[rank].groups.values() if state.failure]
            if own and failure not in own:
                return True
        return False

    def _mismatches(self) -> Iterator[Finding]:
        """Yields each call on which ranks disagree, and blames the ranks in the minority."""
        for group, states in self._groups.items():
            callers: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
            for rank, state in sorted(states.items()):
                for number, call in state.calls.items():
                    callers[number][call].append(rank)
            for number, sides in sorted(callers.items()):
                if len(sides) > 1:
                    most = max(map(len, sides.values()))
                    fewer = [ranks for ranks in sides.values() if len(ranks) < most]
                    culprits = sorted(rank for ranks in fewer or sides.values() for rank in ranks)
                    heading = f"Ranks disagree on call number {number} of {self._describe(group)}:"
                    lines = [f"{_ranks(ranks)} called {call}" for call, ranks in sides.items()]
                    yield Finding(culprits, [heading, *lines])

    def _stall(self) -> list[Finding]:
        """Follows who waits for whom. Blames the awaited ranks that are idle, or else a cycle."""
        # Ranks that wait for the same thing share one entry, which keeps this linear in the ranks.
        waiters: dict[tuple[str, frozenset[int]], list[int]] = defaultdict(list)
        for group, states in self._groups.items():
            for rank, what, awaited in self._waits(group, states):
                waiters[what, awaited].append(rank)
        waiters = {key: ranks for key, ranks in waiters.items() if key[1]}
        waiting = {rank for ranks in waiters.values() for rank in ranks}
        awaited_by_any = {rank for _, awaited in waiters for rank in awaited}
        idle = sorted(awaited_by_any - waiting)
        lines = [
            f"{_ranks(ranks)} waited in {what}, for {_ranks(awaited)}"
            for (what, awaited), ranks in waiters.items()
        ]
        if idle:
            return [Finding(idle, [*map(self._why_idle, idle[:4]), *lines])]
        return [Finding(sorted(awaited_by_any), ["Ranks wait for each other:", *lines])] * bool(
            lines
        )

    def _waits(
        self, group: str, states: dict[int, GroupState]
    ) -> Iterator[tuple[int, str, frozenset[int]]]:
        """Yields each wait in a group: the rank, its call, and the ranks that it waits for."""
        members, behind = self._members[group], {}
        for rank, state in states.items():
            if number := state.waiting_in:
                if number not in behind:
                    late = (r for r in members if r not in states or states[r].last < number)
                    behind[number] = frozenset(late)
                call = state.calls.get(number, "a collective")
                yield rank, f"{call}, number {number} of {self._describe(group)}", behind[number]
            for call, peer, tag in state.transfers:
                peers = set(members) - {rank} if peer is None else {peer}
                yield rank, f"{call} with tag {tag}", frozenset(peers)

    def _why_idle(self, rank: int) -> str:
        if rank not in self.dumps:
            return f"rank {rank} left no dump: it died, is frozen, or its file was not gathered"
        return f"{self.name(rank)} was alive, but waiting in no hetccl call; see its own stack"

    def _describe(self, group: str) -> str:
        return f"the group of {_ranks(self._members[group])}"


def _some(things: Iterable[object]) -> str:
    words = list(map(str, things))
    more = f" and {len(words) - _MOST_NAMED} more" if len(words) > _MOST_NAMED else ""
    return ", ".join(words[:_MOST_NAMED]) + more


def _ranks(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_some(sorted(ranks))}"
