"""Notices that a TCP rail has gone silent, and that it has come back."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from contextlib import suppress

from .line import Line
from .paths import is_connected, start_connecting

WATCH_SECONDS = 0.25


class RailWatch:
    """Looks at the lines that have several paths. A line with one can only wait for TCP."""

    def __init__(self, doubted: set[tuple[str, str]]) -> None:
        self._doubted = doubted
        # By rail: a socket that has been connecting along it since the last inspection.
        self._probes: dict[tuple[str, str], socket.socket] = {}

    def inspect(self, lines: Sequence[Line]) -> list[Line]:
        """Breaks every line on a stalled rail. Returns the lines that can now go home."""
        stalled = {line.path.rail for line in lines if line.path and line.is_stalled()}
        working = {rail for rail, probe in self._probes.items() if is_connected(probe)} - stalled
        self.close()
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
            elif home and home.rail not in self._probes:
                with suppress(OSError):
                    self._probes[home.rail] = start_connecting(home)
        return returning

    def close(self) -> None:
        while self._probes:
            self._probes.popitem()[1].close()
