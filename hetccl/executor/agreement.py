"""Ranks show each other their call's stamp before they enter a host library.

Gloo ends the process on a message of the wrong size, and does not notice a wrong op or dtype. In
round k a rank hears from the one 2^k places before it, so after log2(n) it has heard from all.
"""

from __future__ import annotations

from collections.abc import Callable

from .. import _core
from ..futures import SLICE_SECONDS
from ..health import Health
from ..link import Link
from ..topology import RING_SLOTS

_MASK = 0xFFFFFFFF


def agree(
    stamp: int,
    members: tuple[int, ...],
    rank: int,
    link_to: Callable[[int], Link],
    health: Health,
    check: Callable[[], None],
) -> None:
    """`check` raises once the wait has been too long."""

    def reach(counter: int, value: int) -> None:
        while not _core.counter_wait(counter, value & _MASK, SLICE_SECONDS):
            check()

    place, size = members.index(rank), len(members)
    for distance in (1 << k for k in range((size - 1).bit_length())):
        after, before = (link_to(members[(place + way) % size]) for way in (distance, -distance))
        reach(after.tx_drained, _core.link_counts(after.core)[0] + 1 - RING_SLOTS)
        _core.link_publish(after.core, 0, stamp, 0, 0, 0)
        reach(before.rx_filled, _core.link_counts(before.core)[1] + 1)
        message = _core.link_peek(before.core)
        if message and message[2] != stamp:
            health.mismatch(before.peer.rank)
        health.check()
        _core.link_release(before.core)
