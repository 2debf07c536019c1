"""Makes bulk links, which carry KV caches, yield to a rank's other links between chunks."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hetccl._core import RING_SLOTS

if TYPE_CHECKING:
    from .flow import Flow

# Bulk links may send one chunk after this many chunks of other links, so they never starve.
_OTHERS_TURNS = 99


class Precedence:
    """Decides when a bulk link may send.

    All bulk links together have at most one ring of slots in flight, which takes about a
    millisecond to send.
    """

    def __init__(self, flows: Iterable[Flow]) -> None:
        every = list(flows)
        self.bulk = deque(flow for flow in every if flow.is_bulk)
        self._others = [flow for flow in every if not flow.is_bulk]
        self._last_turn = self._others_sent()

    def next_to_send(self) -> Flow | None:
        """A bulk flow that may post one chunk now, if there is one. Bulk flows take turns."""
        waiting = next((flow for flow in self.bulk if flow.has_chunk), None)
        if not waiting or sum(flow.in_flight for flow in self.bulk) >= RING_SLOTS:
            return None
        sent = self._others_sent()
        if any(flow.in_flight for flow in self._others) and sent - self._last_turn < _OTHERS_TURNS:
            return None
        self._last_turn = sent
        self.bulk.remove(waiting)
        self.bulk.append(waiting)
        return waiting

    def _others_sent(self) -> int:
        return sum(flow.sent for flow in self._others)
