"""Checks the splits of all-to-alls, though each rank knows only its own.

A rank adds a hash for each block that it sends, and takes one away for each that it expects. The
sums meet on their way up the control tree, and the group's is zero if every pair agrees.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from itertools import count, islice, repeat

_MODULUS = (1 << 61) - 1
_REMEMBERED_CALLS = 1 << 15
_CALLS_A_REPORT = 4096

# The group's name and size, the call's number, how many ranks are in the sum, and the sum.
Entry = tuple[str, int, int, int, int]


def balance(rank: int, sends: Sequence[int], receives: Sequence[int]) -> int:
    sent = _digest(zip(repeat(rank), count(), sends))
    return (sent - _digest(zip(count(), repeat(rank), receives))) % _MODULUS


def _digest(blocks: Iterable[tuple[int, int, int]]) -> int:
    # A tuple's hash is nearly linear in its last item, so swapped lengths would cancel.
    return sum(map(pow, map(hash, blocks), repeat(3)))


class Balances:
    def __init__(self) -> None:
        self._open: dict[tuple[str, int, int], tuple[int, int]] = {}
        self._lock = threading.Lock()

    def add(self, entries: Iterable[Entry]) -> list[tuple[str, int]]:
        """Returns the group and number of each call that is now known not to balance."""
        wrong = []
        with self._lock:
            for group, size, number, more_ranks, more in entries:
                ranks, total = self._open.pop((group, size, number), (0, 0))
                ranks, total = ranks + more_ranks, (total + more) % _MODULUS
                if ranks < size:
                    self._open[group, size, number] = ranks, total
                elif total:
                    wrong.append((group, number))
            for key in list(islice(self._open, max(0, len(self._open) - _REMEMBERED_CALLS))):
                del self._open[key]
        return wrong

    def take_open(self) -> list[list[Entry]]:
        """For the parent, in lots that fit a message."""
        with self._lock:
            entries = [(*key, *value) for key, value in self._open.items()]
            self._open.clear()
        return [
            entries[at : at + _CALLS_A_REPORT] for at in range(0, len(entries), _CALLS_A_REPORT)
        ]
