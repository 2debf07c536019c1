"""Keeps ranks that make different calls from meeting in a host library.

Gloo ends the process on a message of the wrong size, and does not notice a wrong op or dtype. So
ranks compare stamps first, unless the call is the one that their common history predicts. Those who
enter are then either all as predicted, or have all heard from all.
"""

from __future__ import annotations

from collections.abc import Callable

from .. import _core
from ..fault.health import Health
from ..link.link import Link

_REMEMBERED_CALLS = 1024

# A call's signature, and how far its number is past that of the one before.
_Turn = tuple[int, int]


class Agreement:
    def __init__(
        self, members: tuple[int, ...], rank: int, link_to: Callable[[int], Link], health: Health
    ) -> None:
        place, size = members.index(rank), len(members)

        def link(distance: int) -> _core.Link:
            return link_to(members[(place + distance) % size]).core

        # In round k a rank hears from the one 2^k places before it, and so at last from all.
        self._rounds = [(link(1 << k), link(-1 << k)) for k in range((size - 1).bit_length())]
        self._health, self._number, self._last = health, 0, (0, 0)
        self._followers: dict[_Turn, _Turn] = {}

    def reach(self, signature: int, number: int) -> None:
        if number == self._number:
            return
        turn = signature, number - self._number
        if self._followers.get(self._last) != turn:
            for after, before in self._rounds:
                if not _core.stamps_agree(self._health.guard, after, before, signature, number):
                    raise self._health.error()
            if len(self._followers) >= _REMEMBERED_CALLS:
                self._followers.clear()
            self._followers[self._last] = turn
        self._number, self._last = number, turn
