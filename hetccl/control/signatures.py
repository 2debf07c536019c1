"""Compares the calls that ranks make, off the data path.

Ranks report their recent calls up the control tree. Two that differ meet at a common ancestor.
"""

from __future__ import annotations

from .wire import Message

_REMEMBERED_CALLS = 1 << 13


class Signatures:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, int], tuple[str, int]] = {}

    def compare(self, report: Message) -> tuple[Message | None, str | None]:
        """The part of the report that is news to this subtree, and a disagreement if it has one."""
        news = []
        for number, signature, rank in report["calls"]:
            key = report["group"], number
            if key not in self._seen:
                self._seen[key] = signature, rank
                news.append((number, signature, rank))
            elif self._seen[key][0] != signature:
                sides = sorted([self._seen[key][::-1], (rank, signature)])
                told = ", but ".join(f"rank {who} called {what}" for who, what in sides)
                return None, f"ranks disagree on the group's call number {number}: {told}"
        while len(self._seen) > _REMEMBERED_CALLS:
            del self._seen[next(iter(self._seen))]
        return ({"group": report["group"], "calls": news} if news else None), None
