"""Carries a link's messages over its lifeline, while it has no rail. Slots must be in host memory.

The proxies do what the NICs would: the receiver copies each write to its address, and acknowledges
it. A message is one write, since the detour is its flow's only path.
"""

from __future__ import annotations

import ctypes

from hetccl._core import RING_SLOTS

from .flow import Flow
from .in_place import InPlace, Offer
from .lifeline import Lifeline
from .messages import Message, VerbsError
from .rail import End, Layout, Path

# In place of an address at the receiver, whose own layout says where these are.
_SLOT, _OFFER = -1, -2


class Detour(Path):
    """The path over TCP. It borrows the link's first port, whose keys it ignores."""

    def __init__(
        self, port: Message, layout: Layout, flow: Flow, in_place: InPlace, lifeline: Lifeline
    ) -> None:
        super().__init__(0, port)
        self._layout, self._flow, self._in_place, self._lifeline = layout, flow, in_place, lifeline

    def write(self, slot: int, aim: tuple[int, int, int]) -> None:
        _, nbytes, immediate = aim
        self.write_between(slot, *self.slot_ends(slot), nbytes, immediate)

    def write_between(self, slot: int, here: End, there: End, nbytes: int, immediate: int) -> None:
        layout = self._layout
        descriptor = ctypes.string_at(layout.tx_descriptors[slot], layout.descriptor_bytes)
        data = ctypes.string_at(here[1], nbytes)
        self._lifeline.send("write", data, to=there[1], slot=slot, descriptor=descriptor.hex())

    def slot_ends(self, slot: int) -> tuple[End, End]:
        return (0, self._layout.tx_slots[slot]), (0, _SLOT)

    def offer_ends(self) -> tuple[End, End]:
        return (0, self._layout.tx_offer), (0, _OFFER)

    def signal(self, immediate: int) -> None:
        self._lifeline.send("credit", immediate=immediate)

    def on_frame(self, frame: Message, data: memoryview) -> None:
        if frame["kind"] == "write":
            self._land(frame, data)
            self._lifeline.send("written", slot=frame["slot"])
        elif frame["kind"] == "written":
            self._flow.on_sent(frame["slot"], 0)
        elif frame["kind"] == "credit":
            self._lifeline.send("credited")
            self._flow.on_credit(frame["immediate"])
        else:
            self._flow.on_credited(0)

    def _land(self, frame: Message, data: memoryview) -> None:
        layout, slot, address = self._layout, self._flow.received % RING_SLOTS, frame["to"]
        if address == _SLOT:
            address, fits = layout.rx_slots[slot], len(data) <= layout.slot_bytes
        elif address == _OFFER:
            address, fits = layout.rx_offer, len(data) == ctypes.sizeof(Offer)
        else:
            fits = self._in_place.has_offered(address, len(data))
        descriptor = bytes.fromhex(frame["descriptor"])
        if not fits or frame["slot"] != slot or len(descriptor) != layout.descriptor_bytes:
            raise VerbsError(f"a message of {len(data)} bytes came over TCP, and has no place")
        ctypes.memmove(address, (ctypes.c_char * len(data)).from_buffer(data), len(data))
        ctypes.memmove(layout.rx_descriptors[slot], descriptor, len(descriptor))
        self._flow.on_arrived(RING_SLOTS + slot)
