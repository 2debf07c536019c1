"""Checks that the split sizes of an all-to-all match, although each rank knows only its own.

A rank's *balance* adds a hash for each block that it sends, and subtracts one for each block that
it expects. Balances are summed on their way up the control tree. If every sender and receiver
agree, the group's sum is zero.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from itertools import count, islice, repeat

_MODULUS = (1 << 61) - 1
_REMEMBERED_CALLS = 1 << 15
_CALLS_A_REPORT = 4096

# A partial sum: the group's name and size, the call's number, how many ranks are in the sum, and
# the sum itself.
Entry = tuple[str, int, int, int, int]


def balance(rank: int, sends: Sequence[int], receives: Sequence[int]) -> int:
    """One rank's balance for one all-to-all. A block is hashed as (sender, receiver, length)."""
    sent = _digest(zip(repeat(rank), count(), sends))
    return (sent - _digest(zip(count(), repeat(rank), receives))) % _MODULUS


def _digest(blocks: Iterable[tuple[int, int, int]]) -> int:
    # A tuple's hash is nearly linear in its last item, so two swapped lengths would cancel out.
    # Cubing the hashes prevents that.
    return sum(map(pow, map(hash, blocks), repeat(3)))


class Balances:
    """The sums of balances that do not yet include every rank of their group."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, int, int], tuple[int, int]] = {}
        self._lock = threading.Lock()

    def add(self, entries: Iterable[Entry]) -> list[tuple[str, int]]:
        """Adds partial sums.

        Returns (group, number) for each call whose complete sum is not zero.
        """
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
        """Removes the incomplete sums, and returns them in lists that each fit one report."""
        with self._lock:
            entries = [(*key, *value) for key, value in self._open.items()]
            self._open.clear()
        return [
            entries[at : at + _CALLS_A_REPORT] for at in range(0, len(entries), _CALLS_A_REPORT)
        ]
