"""The log and the count of the network faults that a job has survived."""

from __future__ import annotations

import threading
import time
from typing import Literal, get_args

from .log import log

# A broken connection was made again; traffic left a rail that had failed; or it went back there.
Repair = Literal["reconnects", "failovers", "failbacks"]

# One fault breaks many connections at once, so only the first repair of a kind in this time is a
# warning. The others are logged as information.
_QUIET_SECONDS = 5.0
_warned_at: dict[Repair, float] = {}


class Repairs:
    """How many repairs of each kind one link, or one job's control connections, have had."""

    def __init__(self) -> None:
        self.counts: dict[Repair, int] = dict.fromkeys(get_args(Repair), 0)
        self._lock = threading.Lock()

    def record(self, repair: Repair, what_happened: str) -> None:
        """Counts a repair and logs it. `what_happened` names both ranks, and the rails."""
        now = time.monotonic()
        with self._lock:
            self.counts[repair] += 1
        if repair in _warned_at and now < _warned_at[repair] + _QUIET_SECONDS:
            return log.info("hetccl: %s", what_happened)
        _warned_at[repair] = now
        log.warning("hetccl: %s", what_happened)
