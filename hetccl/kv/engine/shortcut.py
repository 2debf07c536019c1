"""Lets two engines on one host exchange their messages through shared memory."""

from __future__ import annotations

import ctypes

from ... import _core
from ...link.link import Link
from ...planner.topology import RING_SLOTS
from .loop import Loop


class Shortcut:
    """Carries a session's bytes on a link in shared memory, in place of its line.

    A fetch from a neighbour takes four messages, and its copy may take less time than those. On a
    line, each would also need two system calls, and a turn of the mender's thread with the GIL.
    """

    def __init__(self, link: Link, loop: Loop) -> None:
        self._link, self._slot_bytes, self._loop = link.core, link.slot_bytes, loop
        # `ctypes.memmove` would give up the GIL, which a busy program is slow to give back.
        ring = (ctypes.c_char * (RING_SLOTS * link.slot_bytes)).from_address(link.tx.address)
        self._ring, self._first_slot = memoryview(ring).cast("B"), link.tx.address

    def put(self, unsent: bytearray) -> bool:
        """Removes and sends as many bytes as there is room for. Returns whether there were any."""
        before = len(unsent)
        while unsent and (slot := _core.link_room(self._link)):
            part, start = unsent[: self._slot_bytes], slot - self._first_slot
            self._ring[start : start + len(part)] = part
            _core.link_publish(self._link, len(part), 0, 0, 0, 0)
            del unsent[: len(part)]
        if unsent:
            self._loop.sending.append(self._link)
        return len(unsent) < before

    def take(self) -> bytes:
        parts = []
        while found := _core.link_peek(self._link):
            parts.append(ctypes.string_at(*found[:2]))
            _core.link_release(self._link)
        self._loop.receiving.append(self._link)
        return b"".join(parts)
