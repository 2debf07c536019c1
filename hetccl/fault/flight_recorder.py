"""The flight recorder keeps the collectives that this rank has made in one group."""

from __future__ import annotations

import threading
from collections import deque
from itertools import islice

from .. import _core
from ..planner.call import Counts

# The core keeps the times of as many calls.
RECENT_CALLS = _core.LOGGED_CALLS
_RECENT_ALL_TO_ALLS = 1024


class FlightRecorder:
    """Calls are numbered from 1. A caller only appends to the two lists, and takes no lock."""

    def __init__(self) -> None:
        # The signatures of the calls that have not been compared with the other ranks' yet.
        self.unreported: list[str] = []
        # The same for the numbers and counts of all-to-alls, whose signatures have no sizes.
        self.counts: list[tuple[int, Counts]] = []
        self._reported: deque[str] = deque(maxlen=RECENT_CALLS)
        self._reported_counts: deque[tuple[int, Counts]] = deque(maxlen=_RECENT_ALL_TO_ALLS)
        self._reported_count = 0
        self._lock = threading.RLock()

    def take_news(self) -> tuple[int, list[str], list[tuple[int, Counts]]]:
        """The calls since the last time: the first one's number, the signatures, and the counts."""
        with self._lock:
            first, signatures = self._reported_count + 1, self.unreported.copy()
            del self.unreported[: len(signatures)]
            self._reported.extend(signatures[-RECENT_CALLS:])
            self._reported_count += len(signatures)
            counts = self.counts.copy()
            del self.counts[: len(counts)]
            self._reported_counts.extend(counts)
        return first, signatures, counts

    def counts_of(self, number: int) -> Counts | None:
        """The counts of a call, if it is a recent all-to-all."""
        with self._lock:
            return dict([*self._reported_counts, *self.counts]).get(number)

    def recent(self, most: int = RECENT_CALLS) -> list[tuple[int, str]]:
        """The numbers and signatures of the latest calls, the oldest first."""
        with self._lock:
            newer = self.unreported.copy()
            older = [*islice(reversed(self._reported), most)]
            signatures = [*reversed(older), *newer[-most:]][-most:]
            last = self._reported_count + len(newer)
        return list(enumerate(signatures, last - len(signatures) + 1))

    def last(self) -> tuple[int, str]:
        return next(iter(self.recent(1)), (0, ""))
