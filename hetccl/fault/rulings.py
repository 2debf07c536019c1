"""Rulings make a group's survivors blame the same ranks, when several ranks are lost at once.

Notices reach ranks in different orders. So the root of the control tree repeats the deaths and the
PeerErrors that it has heard of, as *rulings*. Those come from one rank, and so arrive everywhere in
one order. A group raises the first ruling that concerns it.
"""

from __future__ import annotations

import math
import time

from ..bootstrap.connection import Message
from ..errors import PeerError

# The root waits this long for further deaths, so that one ruling usually names them all.
GATHER_SECONDS = 0.02
# Any other rank waits this long for the root, which may be frozen or cut off, and then rules.
PATIENCE_SECONDS = 0.4


class Docket:
    """The notices that are yet to be ruled on. Every rank keeps them, as it may become the root."""

    def __init__(self) -> None:
        # By a dead rank, or by a failed group's name: the first notice, and when it came.
        self._open: dict[int | str, tuple[Message, float]] = {}

    def note(self, notice: Message) -> bool:
        """Takes any notice. Returns whether it calls for a ruling."""
        match notice:
            case {"type": "died", "rank": key} | {
                "type": "failed", "error": PeerError.__name__, "group": key
            }:  # fmt: skip
                self._open.setdefault(key, (notice, time.monotonic()))
                return True
            case {"type": "deaths ruled", "ranks": ranks}:
                for rank in ranks:
                    self._open.pop(rank, None)
            case {"type": "failure ruled", "group": group}:
                self._open.pop(group, None)
        return False

    def due(self, is_root: bool) -> float:
        """The time at which this rank should rule."""
        since = next((at for _, at in self._open.values()), math.inf)
        return since + (GATHER_SECONDS if is_root else PATIENCE_SECONDS)

    def rule(self) -> list[Message]:
        """The rulings on all open notices, in order. One ruling has all of the deaths."""
        cases, self._open = self._open, {}
        dead = [key for key in cases if isinstance(key, int)]
        deaths: Message = {"type": "deaths ruled", "ranks": sorted(dead)}
        return [
            {**notice, "type": "failure ruled"} if isinstance(key, str) else deaths
            for key, (notice, _) in cases.items()
            if isinstance(key, str) or key == dead[0]
        ]
