"""Names the ranks that made a job fail, or that hold it up now."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...fault.dumps import Dump, GroupState
from .jobs import Job, has_failure, spans_of, spell_ranks

# A dump of a running job finds ranks in the middle of calls. A wait there is a stall only if it
# has lasted this long, and twice as long as all but a few of the rank's earlier waits.
_STALL_SECONDS = 1.0
_UNUSUAL_WAITS = 2


class Finding(NamedTuple):
    """The ranks to blame for a job's failure, and the lines that explain why."""

    culprits: list[int]
    reasons: list[str]


def diagnose(job: Job) -> Finding | None:
    """The most telling finding, or None if nothing went wrong.

    Mismatched calls come first, then direct failures, then stalls. A timeout comes last, since
    the rank that it names may itself be waiting for another.
    """
    failures = [s.failure for d in job.dumps.values() for s in d.groups.values() if s.failure]
    # A launcher that ends a job signals its ranks one by one, and some see others die first.
    terminated = {rank for rank, dump in job.dumps.items() if dump.is_terminated}
    ended = [each for each in failures if _follows_sigterm(job, each, terminated)]
    failures = [each for each in failures if each not in ended]
    told = [Finding(ranks, [f"{error}: {cause}"]) for error, cause, ranks in failures]
    direct = [
        finding
        for finding, failure in zip(told, failures, strict=True)
        if "Timeout" not in failure[0] and not _is_an_effect(job, failure)
    ]
    # A dump has the first death that its rank heard of, and there may have been several.
    if len(lost := _without_dumps(job, direct)) > 1 and direct[0] in lost:
        culprits = sorted({rank for each in lost for rank in each.culprits})
        direct = [Finding(culprits, [reason for each in lost for reason in each.reasons])]
    if ended and terminated != job.ranks:
        told.append(Finding(sorted(terminated), [f"{spell_ranks(terminated)} got SIGTERM"]))
    return next(_mismatches(job), None) or next(
        iter(direct or _stall(job, bool(failures)) or told), None
    )


def _follows_sigterm(job: Job, failure: tuple[str, str, list[int]], terminated: set[int]) -> bool:
    """Whether `failure` only says that a rank has gone which had had SIGTERM."""
    error, cause, ranks = failure
    signalled = [job.dumps[rank] for rank in terminated.intersection(ranks)]
    # A rank that has reported an exception or an abort of its own was not ended by the signal.
    is_own = any(s.failure == failure for dump in signalled for s in dump.groups.values())
    return error == "PeerError" and bool(signalled) and (not is_own or "SystemExit" in cause)


def _without_dumps(job: Job, findings: list[Finding]) -> list[Finding]:
    """The distinct findings whose culprits have all left no dump of any failure."""
    failed = {rank for rank, dump in job.dumps.items() if has_failure(dump)}
    lost = (each for each in findings if each.culprits and failed.isdisjoint(each.culprits))
    first_of_each = {tuple(each.culprits): each for each in reversed(list(lost))}
    return [first_of_each[culprits] for culprits in sorted(first_of_each)]


def _is_an_effect(job: Job, failure: tuple[str, str, list[int]]) -> bool:
    """Whether `failure` blames a rank that had already failed in some other way."""
    for rank in job.dumps.keys() & failure[2]:
        own = [state.failure for state in job.dumps[rank].groups.values() if state.failure]
        if own and failure not in own:
            return True
    return False


def _mismatches(job: Job) -> Iterator[Finding]:
    """Yields each call on which ranks disagree, and blames the ranks in the minority."""
    for group, states in job.groups.items():
        callers: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, state in states.items():
            for number, call in state.calls.items():
                if call:
                    callers[number][call].append(rank)
        for number, sides in sorted(callers.items()):
            if len(sides) > 1:
                most = max(map(len, sides.values()))
                fewer = [ranks for ranks in sides.values() if len(ranks) < most]
                culprits = sorted(rank for ranks in fewer or sides.values() for rank in ranks)
                heading = f"Ranks disagree on call number {number} of {job.describe(group)}:"
                lines = [f"{spell_ranks(ranks)} called {call}" for call, ranks in sides.items()]
                yield Finding(culprits, [heading, *lines])


def _stall(job: Job, has_failed: bool) -> list[Finding]:
    """Follows who waits for whom. Blames the awaited ranks that are idle, or else a cycle."""
    # Ranks that wait for the same thing share one entry, which keeps this linear in the ranks.
    waiters: dict[tuple[str, frozenset[int]], list[int]] = defaultdict(list)
    patience = {rank: 0 if has_failed else _patience(dump) for rank, dump in job.dumps.items()}
    is_stalled = has_failed
    for group, states in job.groups.items():
        for rank, what, awaited, seconds in _waits(job, group, states):
            if awaited and rank not in job.outdated:
                waiters[what, awaited].append(rank)
                is_stalled |= seconds is None or seconds >= patience[rank]
    if not (waiters and is_stalled):
        return []
    waiting = {rank for ranks in waiters.values() for rank in ranks}
    awaited_by_any = {rank for _, awaited in waiters for rank in awaited}
    lines = [
        f"{spell_ranks(ranks)} waited in {what}, for {spell_ranks(awaited)}"
        for (what, awaited), ranks in waiters.items()
    ]
    if idle := sorted(awaited_by_any - waiting):
        return [Finding(idle, [*(_why_idle(job, rank) for rank in idle[:4]), *lines])]
    return [Finding(sorted(awaited_by_any), ["Ranks wait for each other:", *lines])]


def _patience(dump: Dump) -> float:
    """The seconds after which a wait of this rank's is a stall."""
    states = dump.groups.values()
    waits = [end - start for state in states for _, (start, end) in spans_of(state)]
    waits += [each.waited or 0 for state in states for each in state.past_transfers]
    usual = heapq.nlargest(_UNUSUAL_WAITS + 1, waits)[_UNUSUAL_WAITS:]
    return max([_STALL_SECONDS, *(2 * seconds for seconds in usual)])


def _waits(
    job: Job, group: str, states: dict[int, GroupState]
) -> Iterator[tuple[int, str, frozenset[int], float | None]]:
    """Yields each wait in a group: the rank, its call, whom it waits for, and how long it has."""
    members, absent, behind = job.members[group], {}, {}
    last = {rank: state.last for rank, state in states.items()}
    for rank, state in states.items():
        if number := state.waiting_in:
            if number not in absent:
                absent[number] = frozenset(r for r in members if last.get(r, 0) < number)
                behind[number] = absent[number] | {
                    r for r, s in states.items() if s.stream_is_behind and s.waiting_in == number
                }
            call = job.signatures[group].get(number, "a collective")
            what = f"{call}, number {number} of {job.describe(group)}"
            if state.stream_is_behind:
                # The device may just be busy, so the time since the call was made is no wait.
                yield rank, what, absent[number], 0.0
            else:
                span = dict(spans_of(state, job.dumps[rank].clock)).get(number)
                yield rank, what, behind[number], span.end - span.start if span else None
        for each in state.transfers:
            peers = set(members) - {rank} if each.peer is None else {each.peer}
            yield rank, f"{each.call} with tag {each.tag}", frozenset(peers), each.waited


def _why_idle(job: Job, rank: int) -> str:
    if not (dump := job.dumps.get(rank)):
        return f"rank {rank} left no dump: it died, is frozen, or its file was not gathered"
    if rank in job.outdated:
        return f"{job.name(rank)} has only an earlier dump: it died, is frozen, or wrote no new one"
    if any(state.stream_is_behind for state in dump.groups.values()):
        return f"{job.name(rank)} had made the call, but its device had not reached it"
    if dump.is_partial:
        return f"{job.name(rank)} was in no collective, and its Python could not run; see its stack"
    return f"{job.name(rank)} was alive, but waiting in no hetccl call; see its own stack"
