"""Carries a link's messages over its lifeline, while it has no rail.

The proxies do what the NICs would: the receiver copies each write to its address, and acknowledges
it. A message is one write, since the detour is its flow's only path.

An end that cannot copy a message drops it and all that follow, as a failed rail would. A check then
finds out which messages must be sent again.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from hetccl._core import RING_SLOTS

from .blocks import STARTING, Block
from .copier import CopyError
from .flow import Flow
from .in_place import InPlace, Offer, Segment
from .lifeline import Lifeline
from .messages import Message, VerbsError
from .rail import End, Layout, Path

# In place of a key, and of an address at the receiver, whose own layout says where these are. The
# key of a segment is its number.
_SLOT, _OFFER = -1, -2
_PAGE = Block()


class Buffers(NamedTuple):
    """What one end of a link sends from, and receives in."""

    layout: Layout
    slots: Block
    in_place: InPlace
    # Whether the rank has failed the link, after which its streams may overwrite any of these.
    are_spoiled: Callable[[], bool]


class Detour(Path):
    """The path over TCP. It borrows the link's first port, whose keys it ignores."""

    def __init__(
        self, port: Message, buffers: Buffers, flow: Flow, lifeline: Lifeline, ban: str
    ) -> None:
        """`ban` says why the link may never take the detour, or is "" if it may."""
        super().__init__(0, port)
        self._layout, self._slots, self._in_place, self._are_spoiled = buffers
        self._flow, self._lifeline, self.ban = flow, lifeline, ban
        # Why the detour is closed at either end, as of the last check, or "" if it is open.
        self.obstacle = ban
        self._announced: str | None = None
        self._is_dropping = False

    def prepare(self) -> bool:
        """Works on opening this end. Returns whether a check is needed, to tell the peer."""
        if not self.ban:
            self._slots.prepare()
        return self._is_dropping or self._announced != (self.ban or self._slots.obstacle)

    def announce(self) -> str:
        """This end's obstacle, for the last exchange of a check, when no write is on its way."""
        self._announced, self._is_dropping = self.ban or self._slots.obstacle, False
        return self._announced

    def agree(self, peers_obstacle: str) -> list[Path]:
        """The paths that a link without rails has, now that both ends have announced."""
        both = filter(None, (self._announced, peers_obstacle))
        self.obstacle = min(both, key=lambda each: (each.endswith(STARTING), each), default="")
        return [] if self.obstacle else [self]

    def write(self, slot: int, aim: tuple[int, int, int]) -> None:
        _, nbytes, immediate = aim
        self.write_between(slot, *self.slot_ends(slot), nbytes, immediate)

    def write_between(self, slot: int, here: End, there: End, nbytes: int, immediate: int) -> None:
        if self._is_dropping:
            return
        layout, (key, address) = self._layout, here
        descriptor = ctypes.string_at(layout.tx_descriptors[slot], layout.descriptor_bytes)
        try:
            data = self._block(key).read(address, nbytes)
            # A copy from a device can take longer than a failed group waits to release its streams.
            self._is_dropping = self._are_spoiled()
        except CopyError:
            self._is_dropping = True
        if not self._is_dropping:
            self._lifeline.send("write", data, to=there[1], slot=slot, descriptor=descriptor.hex())

    def slot_ends(self, slot: int) -> tuple[End, End]:
        return (_SLOT, self._layout.tx_slots[slot]), (_SLOT, _SLOT)

    def offer_ends(self) -> tuple[End, End]:
        return (_OFFER, self._layout.tx_offer), (_OFFER, _OFFER)

    def key_of(self, segment: Segment) -> int:
        return segment.number

    def signal(self, immediate: int) -> None:
        self._lifeline.send("credit", immediate=immediate)

    def on_frame(self, frame: Message, data: memoryview) -> None:
        if frame["kind"] == "write":
            try:
                if not self._is_dropping:
                    self._land(frame, data)
                    self._lifeline.send("written", slot=frame["slot"])
            except CopyError:
                self._is_dropping = True
        elif frame["kind"] == "written":
            self._flow.on_sent(frame["slot"], 0)
        elif frame["kind"] == "credit":
            self._lifeline.send("credited")
            self._flow.on_credit(frame["immediate"])
        else:
            self._flow.on_credited(0)

    def _block(self, key: int) -> Block:
        if key == _OFFER:
            return _PAGE
        return self._slots if key == _SLOT else self._in_place.segments[key].block

    def _land(self, frame: Message, data: memoryview) -> None:
        layout, slot = self._layout, self._flow.received % RING_SLOTS
        key = address = frame["to"]
        if key == _SLOT:
            address, fits = layout.rx_slots[slot], len(data) <= layout.slot_bytes
        elif key == _OFFER:
            address, fits = layout.rx_offer, len(data) == ctypes.sizeof(Offer)
        else:
            key, fits = self._in_place.offered_segment, self._in_place.has_offered(key, len(data))
        descriptor = bytes.fromhex(frame["descriptor"])
        if not fits or frame["slot"] != slot or len(descriptor) != layout.descriptor_bytes:
            raise VerbsError(f"a message of {len(data)} bytes came over TCP, and has no place")
        self._block(key).write(address, data)
        ctypes.memmove(layout.rx_descriptors[slot], descriptor, len(descriptor))
        self._flow.on_arrived(RING_SLOTS + slot)
