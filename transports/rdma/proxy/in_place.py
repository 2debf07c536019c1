"""Messages that a NIC reads from, or writes to, a rank's registered memory instead of a slot.

The rank registers each *segment* of that memory under a number. A message's descriptor then has
flags, and names a byte of a segment; see hetccl/csrc/channel.h.

A message lands in the peer's tensor only if the peer has offered that tensor for the same call. The
offer is written to the link's page, with the key for each rail, just before the empty message that
announces it. So keys need no exchange of their own, and no key is used after the call's end.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from ctypes import c_uint32, c_uint64

from hetccl._core import IS_LENT, IS_OFFER, LANDS, OFFSET_BITS, RING_SLOTS
from hetccl.device.memory import HostMemory

from .blocks import Block
from .messages import DMA_BUF, HOST, MOST_RAILS, Message, VerbsError
from .rail import Layout, Path
from .verbs import Memory, Nic, explained

_OFFSET_MASK = (1 << OFFSET_BITS) - 1
_LENGTH_MASK = IS_LENT - 1


class Segment:
    """A segment's memory regions, by the name of their NIC."""

    def __init__(
        self, order: Message, fds: Sequence[int], nics: Sequence[Nic], block: Block
    ) -> None:
        """`fds` has the segment's memfd or dma-buf, unless it is registered by its address."""
        self.number: int = order["segment"]
        self.block = block
        route, self.start, self.nbytes = order["route"], order["start"], order["nbytes"]
        if route == HOST:
            self._mapping = HostMemory(os.fstat(fds[0]).st_size, fds[0])
            self.start += self._mapping.address
        memory = Memory(self.start, self.nbytes, fds[0] if route == DMA_BUF else None)
        doing = f"register {self.nbytes} bytes of {route} with {', '.join(n.name for n in nics)}"
        with ExitStack() as held, explained(doing, len(nics) * self.nbytes * (route == HOST)):
            self.regions = {
                nic.name: held.enter_context(
                    closing(nic.register(memory, relaxed=order["is_relaxed"]))
                )
                for nic in nics
            }
            held.callback(block.close)
            self.close = held.pop_all().close


class Offer(ctypes.Structure):
    """A tensor in which one call's messages may land. With no `nbytes`, they go to the slots."""

    _fields_ = (
        ("stamp", c_uint32),
        ("messages", c_uint32),
        ("address", c_uint64),
        ("nbytes", c_uint64),
        ("keys", c_uint32 * MOST_RAILS),
    )


class _Header(ctypes.Structure):
    """An outgoing slot's `Descriptor` and `InPlace`, as in channel.h."""

    _fields_ = (
        ("length", c_uint32),
        ("stamp", c_uint32),
        ("for_send_and_receive", c_uint64 * 3),
        ("source", c_uint64),
        ("landing", c_uint64),
    )


class InPlace:
    """Posts the messages of one link whose descriptors have flags."""

    def __init__(
        self, layout: Layout, segments: Mapping[int, Segment], devices: Sequence[str]
    ) -> None:
        """`devices` has the name of each rail's NIC."""
        self.segments, self._devices = segments, devices
        # By slot: the number of the last message that was taken from it, and its flagged length.
        self._taken: dict[int, tuple[int, int]] = {}
        # The name of the tensor that this end offered last.
        self._offered = 0
        self._headers = [_Header.from_address(at) for at in layout.tx_descriptors]
        self._ours, self._theirs = map(Offer.from_address, (layout.tx_offer, layout.rx_offer))
        self._source: tuple[Segment, int] | None = None
        self._landing: int | None = None
        self._is_offer = False

    def take(self, number: int) -> int | None:
        """Makes the message with this number the one that `write` posts, and returns its length.

        Returns None if the message is to land, but the peer has made no offer for this call.
        """
        slot = number % RING_SLOTS
        header, offer = self._headers[slot], self._theirs
        flags: int = header.length
        length = flags & _LENGTH_MASK
        self._source = self._find(header.source, length) if flags & IS_LENT else None
        self._landing, self._is_offer = None, bool(flags & IS_OFFER)
        if self._is_offer:
            self._make_offer(header)
        if flags & LANDS:
            if offer.stamp != header.stamp or not offer.messages:
                return None
            if offer.nbytes:
                if header.landing + length > offer.nbytes:
                    raise VerbsError("a message does not fit the tensor that the peer has offered")
                self._landing = offer.address + header.landing
            # The peer makes its next offer only once it has this offer's last message.
            offer.messages -= 1
        header.length, self._taken[slot] = length, (number, flags)
        return length

    def put_back(self, first: int) -> None:
        """Undoes `take` for the messages from number `first` on, which the peer has not received.

        So the peer's offer is still the one for which they were taken.
        """
        for slot, (number, flags) in self._taken.items():
            if number >= first:
                self._headers[slot].length = flags
                self._theirs.messages += bool(flags & LANDS)
        self._taken.clear()

    @property
    def offered_segment(self) -> int:
        """The number of the segment that holds the tensor that this end offered last."""
        return self._offered >> OFFSET_BITS

    def has_offered(self, address: int, nbytes: int) -> bool:
        """Whether a range lies in the tensor that this end offered last."""
        is_registered = self.offered_segment in self.segments
        return is_registered and 0 <= address - self._ours.address <= self._ours.nbytes - nbytes

    def write(self, rail: Path, slot: int, aim: tuple[int, int, int]) -> None:
        """Like `Path.write`."""
        start, end, immediate = aim
        if self._is_offer:
            return rail.write_between(slot, *rail.offer_ends(), ctypes.sizeof(Offer), immediate)
        (lkey, here), (rkey, there) = rail.slot_ends(slot)
        if self._source:
            segment, here = self._source
            lkey = rail.key_of(segment)
        if self._landing is not None:
            rkey, there = self._theirs.keys[rail.index], self._landing
        rail.write_between(
            slot, (lkey, here + start), (rkey, there + start), end - start, immediate
        )

    def _make_offer(self, header: _Header) -> None:
        offer, self._offered = self._ours, header.source
        offer.stamp, offer.messages = header.stamp, header.landing >> OFFSET_BITS
        offer.nbytes = header.landing & _OFFSET_MASK if header.source else 0
        if header.source:
            segment, offer.address = self._find(header.source, offer.nbytes)
            # Rails that are down get keys too, since they may return during the call.
            keys = [segment.regions[device].rkey for device in self._devices]
            offer.keys[: len(keys)] = keys

    def _find(self, name: int, nbytes: int) -> tuple[Segment, int]:
        """The segment that holds a named range, and the address at which NICs see the range."""
        segment, offset = self.segments.get(name >> OFFSET_BITS), name & _OFFSET_MASK
        if not segment or offset + nbytes > segment.nbytes:
            raise VerbsError(f"{nbytes} bytes of a tensor are not in registered memory")
        return segment, segment.start + offset
