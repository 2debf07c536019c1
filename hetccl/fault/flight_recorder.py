"""The collectives that this rank has made in one group. Their numbers count from 1."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque

from ..planner.call import Call

RECENT_CALLS = 256
_RECENT_EXCHANGES = 1024


class FlightRecorder:
    def __init__(self) -> None:
        # A call costs its maker one append to this, of its signature.
        self.unreported: list[str] = []
        # By number, all-to-alls, whose splits are not in their signatures.
        self.exchanges: OrderedDict[int, Call] = OrderedDict()
        self._unreported_exchanges: list[tuple[int, Call]] = []
        self._reported: deque[str] = deque(maxlen=RECENT_CALLS)
        self._reported_count = 0
        self._lock = threading.RLock()

    def note_exchange(self, number: int, call: Call) -> None:
        with self._lock:
            self._unreported_exchanges.append((number, call))
            self.exchanges[number] = call
            if len(self.exchanges) > _RECENT_EXCHANGES:
                self.exchanges.popitem(last=False)

    def take_news(self) -> tuple[int, list[str], list[tuple[int, Call]]]:
        """Since the last time: the number of the first call, the signatures, and the exchanges."""
        with self._lock:
            first, signatures = self._reported_count + 1, self.unreported.copy()
            del self.unreported[: len(signatures)]
            self._reported.extend(signatures[-RECENT_CALLS:])
            self._reported_count += len(signatures)
            exchanges, self._unreported_exchanges = self._unreported_exchanges, []
        return first, signatures, exchanges

    def recent(self, most: int = RECENT_CALLS) -> list[tuple[int, str]]:
        with self._lock:
            newer = self.unreported.copy()
            signatures = [*self._reported, *newer[-most:]][-most:]
            last = self._reported_count + len(newer)
        return list(enumerate(signatures, last - len(signatures) + 1))

    def last(self) -> tuple[int, str]:
        return next(iter(self.recent(1)), (0, ""))
