"""Checks that all ranks of a group make the same calls, without slowing the calls down.

A call's *signature* is the text of what must match on every rank, such as its kind, count and
dtype. Ranks send their signatures up the control tree in the background. If two ranks differ, their
reports meet at a common ancestor, which announces the mismatch.
"""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from ..bootstrap.connection import Message
from ..common.failure import Failure
from ..errors import MismatchError

# This holds several seconds of even the shortest calls. Two ranks' reports of one call arrive far
# closer together than that.
_REMEMBERED_CALLS = 1 << 18
_REMEMBERED_RUNS = 256
_REMEMBERED_GROUPS = 1024
_CALLS_A_REPORT = 4096
_LETTERS = "".join(map(chr, range(ord("0"), ord("0") + _CALLS_A_REPORT)))


class Run(NamedTuple):
    """The signatures of consecutive calls of one rank, beginning with call number `first`."""

    rank: int
    first: int
    signatures: list[str]

    @property
    def end(self) -> int:
        return self.first + len(self.signatures)

    def between(self, first: int, end: int) -> list[str]:
        return self.signatures[first - self.first : end - self.first]

    def reports(self, group: str) -> Iterator[Message]:
        """Encodes the run as messages.

        Programs repeat a few calls, so a message has a table of the distinct signatures, and one
        letter for each call.
        """
        for first in range(self.first, self.end, _CALLS_A_REPORT):
            signatures = self.between(first, first + _CALLS_A_REPORT)
            table = dict(zip(dict.fromkeys(signatures), _LETTERS, strict=False))
            calls = "".join(map(table.__getitem__, signatures))
            yield {
                "type": "calls", "group": group, "rank": self.rank,
                "first": first, "table": list(table), "calls": calls,
            }  # fmt: skip

    @classmethod
    def read(cls, report: Message) -> Run:
        """Decodes one message that `reports` made."""
        table = dict(zip(_LETTERS, map(sys.intern, report["table"]), strict=False))
        return cls(report["rank"], report["first"], list(map(table.__getitem__, report["calls"])))


class Signatures:
    """The recent calls of each group, as first reported by this rank or any rank below it."""

    def __init__(self) -> None:
        self._groups: OrderedDict[str, deque[Run]] = OrderedDict()
        self._calls = 0
        self._lock = threading.Lock()

    def compare(self, group: str, run: Run) -> Run | Failure:
        """Returns a Failure if `run` contradicts a known call, or else the part that is new."""
        with self._lock:
            known = self._groups.setdefault(group, deque())
            self._groups.move_to_end(group)
            overlapping = list(takewhile(lambda each: each.end > run.first, reversed(known)))
            # The oldest goes first, since one wrong call usually makes all later ones differ too.
            for earlier in reversed(overlapping):
                if disagreement := _disagreement(earlier, run):
                    return disagreement
            first = max(run.first, known[-1].end if known else 0)
            news = Run(run.rank, first, run.between(first, run.end))
            if news.signatures:
                known.append(news)
                self._calls += len(news.signatures)
            self._trim(known)
            return news

    def _trim(self, newest: deque[Run]) -> None:
        """Forgets the oldest calls, beginning with the group that has been quiet longest."""
        if len(newest) > _REMEMBERED_RUNS:
            self._calls -= len(newest.popleft().signatures)
        while self._calls > _REMEMBERED_CALLS or len(self._groups) > _REMEMBERED_GROUPS:
            stalest = next(iter(self._groups.values()))
            if stalest:
                self._calls -= len(stalest.popleft().signatures)
            else:
                self._groups.popitem(last=False)


def _disagreement(one: Run, other: Run) -> Failure | None:
    """A MismatchError for the first call in which two runs differ, if there is such a call."""
    first, end = max(one.first, other.first), min(one.end, other.end)
    if first >= end or one.between(first, end) == other.between(first, end):
        return None
    for number in range(first, end):
        sides = sorted((run.rank, run.signatures[number - run.first]) for run in (one, other))
        if sides[0][1] != sides[1][1]:
            break
    told = ", but ".join(f"rank {rank} called {signature}" for rank, signature in sides)
    cause = f"ranks disagree on the group's call number {number}: {told}"
    return Failure.of(MismatchError, cause, [one.rank, other.rank])
