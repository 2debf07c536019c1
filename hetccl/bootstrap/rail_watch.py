"""Notices that a TCP rail has gone silent, and that it has come back."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from .line import Line
from .paths import is_connected, start_connecting
from .reach import Rail

WATCH_SECONDS = 0.25
# A rail may let a test connection through, and yet stall under load. One that stalls again within
# this time of its return is left alone for twice as long as the last time, up to this time.
_FIRST_REST_SECONDS, _PROBATION_SECONDS = 0.5, 60.0


class RailWatch:
    """Looks at the lines that have several paths. A line with one can only wait for TCP."""

    def __init__(self, doubted: set[Rail]) -> None:
        self._doubted = doubted
        # By rail: a socket that has been connecting along it since the last inspection.
        self._probes: dict[Rail, socket.socket] = {}
        # By rail: how long it was last left alone, and until when.
        self._rests: dict[Rail, tuple[float, float]] = {}

    def inspect(self, lines: Sequence[Line]) -> list[Line]:
        """Breaks every line on a stalled rail. Returns the lines that can now go home."""
        stalled = {line.path.rail for line in lines if line.path and line.is_stalled()}
        working = {rail for rail, probe in self._probes.items() if is_connected(probe)} - stalled
        self.close()
        now = time.monotonic()
        for rail in stalled:
            seconds, until = self._rests.get(rail, (0.0, -math.inf))
            is_relapse = now < until + _PROBATION_SECONDS
            seconds = min(2 * seconds, _PROBATION_SECONDS) if is_relapse else _FIRST_REST_SECONDS
            if now >= until:
                self._rests[rail] = seconds, now + seconds
        resting = {rail for rail, (_, until) in self._rests.items() if now < until}
        self._doubted |= stalled
        self._doubted -= working
        returning = []
        for line in lines:
            home = line.missed_home
            # Idle lines move too, so that each does not have to stall in its turn.
            if line.path and line.path.rail in stalled:
                line.on_break()
            elif home and home.rail in working:
                line.wants_home = True
                returning.append(line)
            elif home and home.rail not in self._probes.keys() | resting:
                with suppress(OSError):
                    self._probes[home.rail] = start_connecting(home)
        return returning

    def close(self) -> None:
        while self._probes:
            self._probes.popitem()[1].close()
