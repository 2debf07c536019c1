"""A rail: one queue pair of a link, and the work requests that are posted to it."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from hetccl import _core

from . import work
from .messages import Message
from .verbs import QUEUE_DEPTH, Nic, QueuePair

if TYPE_CHECKING:
    from .in_place import Segment

# A memory region's key, and an address in that region.
End = tuple[int, int]

_PROOF_BYTES = 64
_FLUSH_BYTES = 4
_SLOTS = _core.RING_SLOTS

# The kinds of completion. A work request's ID is its rail's `first_id` plus its kind. SENT is the
# first of several kinds, one for each slot.
RECEIVED, FLUSHED, CREDITED, PROVEN, MARKED, FENCED, SENT = range(7)
IDS_A_RAIL = SENT + _SLOTS

_first_ids = itertools.count(0, IDS_A_RAIL)


class Layout(NamedTuple):
    """The addresses of one end's slots and descriptors, as its NICs see them.

    A descriptor is the header of a slot's message. `unused` is spare host memory for flushes to
    read into. The two offers are in host memory too; see in_place.py.
    """

    tx_slots: Sequence[int]
    rx_slots: Sequence[int]
    tx_descriptors: Sequence[int]
    rx_descriptors: Sequence[int]
    slot_bytes: int
    descriptor_bytes: int
    unused: int
    tx_offer: int
    rx_offer: int


class Regions(NamedTuple):
    """One NIC's memory regions for a link: its descriptors, its slots, and what a flush reads."""

    page: Any
    rings: Any
    # It begins at the first slot. It is None if the link needs no flushes.
    flush: Any


class Path(ABC):
    """What carries a link's messages: a rail, or else the detour over TCP.

    `index` is the number of its `port` among the link's, and is the same at both ends.
    """

    def __init__(self, index: int, port: Message) -> None:
        self.index, self.port = index, port

    @abstractmethod
    def write(self, slot: int, aim: tuple[int, int, int]) -> None:
        """Writes a stripe and then the slot's descriptor, whose arrival notifies the peer.

        `aim` has the stripe's start and end within the slot, and the descriptor's immediate value.
        """

    @abstractmethod
    def write_between(self, slot: int, here: End, there: End, nbytes: int, immediate: int) -> None:
        """Like `write`, for a stripe that may lie outside the slots."""

    @abstractmethod
    def slot_ends(self, slot: int) -> tuple[End, End]: ...

    @abstractmethod
    def offer_ends(self) -> tuple[End, End]: ...

    @abstractmethod
    def key_of(self, segment: Segment) -> int:
        """The key with which this path reads a segment."""

    @abstractmethod
    def signal(self, immediate: int) -> None:
        """Sends a credit, as an empty write with this immediate value."""


class Rail(Path):
    """A queue pair between one of our ports and one of the peer's."""

    def __init__(
        self, index: int, nic: Nic, port: Message, layout: Layout, regions: Regions
    ) -> None:
        super().__init__(index, port)
        page, rings, self._flush_region = regions
        self.first_id = next(_first_ids)
        self._nic, self._layout = nic, layout
        # Why the rail has failed, if it has.
        self.failure = ""
        # Whether our last marker has been acknowledged, and whether the peer's fence has come.
        self.is_answered = self.is_fenced = False
        # The immediate values of the stripes that have arrived, and that wait for their flushes.
        self.flushing: deque[int] = deque()
        self._page_key, self._rings_key = page.lkey, rings.lkey
        self._pair = QueuePair(nic, port)
        self._post = self._pair.post_send
        self._loopback: QueuePair | None = None
        # By slot: posts a flush, which is a small READ from the device. PCIe answers the read only
        # after this NIC's earlier writes have landed.
        self.flushes: list[Callable[[], None]] = []
        self._closed = False
        self._requests = work.spare.pop() if work.spare else work.Requests()
        # By slot: the `aim` that its work requests were last filled in for, and the first request
        # to post for it.
        self._aims: list[tuple[int, int, int] | None] = [None] * _SLOTS
        self._heads: list[Any] = [None] * _SLOTS
        self._requests.receive.wr_id = self.first_id + RECEIVED
        # Posts one receive request. Each incoming WRITE with an immediate consumes one.
        self.expect = partial(self._pair.post_recv, self._requests.receive)
        for _ in range(QUEUE_DEPTH):
            self.expect()
        self.address: Message = {
            "pair": self._pair.address,
            "page_key": page.rkey,
            "rings_key": rings.rkey,
            "slots": list(layout.rx_slots),
            "descriptors": list(layout.rx_descriptors),
            "offer": layout.rx_offer,
        }

    def connect(self, theirs: Message) -> None:
        """Connects the rail. It may be called again after an error."""
        self._theirs, mine, layout = theirs, self._requests, self._layout
        self._pair.connect(theirs["pair"])
        for slot, notice in enumerate(mine.notices):
            there = theirs["page_key"], theirs["descriptors"][slot]
            notice.aim(
                (self._page_key, layout.tx_descriptors[slot]), there, layout.descriptor_bytes
            )
            notice.whole.wr_id = mine.stripes[slot].whole.wr_id = self.first_id + SENT + slot
        for empty, kind in ((mine.credit, CREDITED), (mine.marker, MARKED)):
            empty.whole.set_wr_rdma(theirs["page_key"], theirs["descriptors"][0])
            empty.whole.wr_id = self.first_id + kind
        if self._flush_region:
            # Flushes use a loopback queue pair, so they never wait behind data or cross the
            # network.
            self._loopback = self._loopback or QueuePair(self._nic, self.port)
            self._loopback.connect(self._loopback.address)
            there = self._flush_region.rkey, layout.tx_slots[0]
            for flush in mine.flushes:
                flush.aim((self._page_key, layout.unused), there, _FLUSH_BYTES)
                flush.whole.wr_id = self.first_id + FLUSHED
                self.flushes.append(partial(self._loopback.post_send, flush.whole))

    def write(self, slot: int, aim: tuple[int, int, int]) -> None:
        if aim != self._aims[slot]:
            start, end, immediate = self._aims[slot] = aim
            here = self._rings_key, self._layout.tx_slots[slot] + start
            there = self._theirs["rings_key"], self._theirs["slots"][slot] + start
            self._aim(slot, here, there, end - start, immediate)
        self._post(self._heads[slot])

    def write_between(self, slot: int, here: End, there: End, nbytes: int, immediate: int) -> None:
        self._aims[slot] = None
        self._aim(slot, here, there, nbytes, immediate)
        self._post(self._heads[slot])

    def slot_ends(self, slot: int) -> tuple[End, End]:
        here = self._rings_key, self._layout.tx_slots[slot]
        return here, (self._theirs["rings_key"], self._theirs["slots"][slot])

    def offer_ends(self) -> tuple[End, End]:
        here = self._page_key, self._layout.tx_offer
        return here, (self._theirs["page_key"], self._theirs["offer"])

    def key_of(self, segment: Segment) -> int:
        return int(segment.regions[self.port["device"]].lkey)

    def _aim(self, slot: int, here: End, there: End, nbytes: int, immediate: int) -> None:
        stripe, notice = self._requests.stripes[slot], self._requests.notices[slot]
        stripe.aim(here, there, nbytes)
        notice.whole.imm_data = immediate
        # An empty stripe is skipped, since some NICs take a length of 0 to mean 2 GiB.
        self._heads[slot] = stripe.whole if nbytes else notice.whole

    def signal(self, immediate: int) -> None:
        credit = self._requests.credit.whole
        credit.imm_data = immediate
        self._post(credit)

    def mark(self, immediate: int) -> None:
        """Sends a marker: an empty WRITE, which is acknowledged after all that went before it."""
        marker, self.is_answered = self._requests.marker.whole, False
        marker.imm_data = immediate
        self._post(marker)

    def flush_as(self, kind: int) -> bool:
        """Posts a flush whose completion is of this kind. Returns False if the rail needs none."""
        if not self.flushes:
            return False
        flush = self._requests.flushes[0].whole
        flush.wr_id = self.first_id + kind
        self.flushes[0]()
        flush.wr_id = self.first_id + FLUSHED
        return True

    def prove(self) -> None:
        """Posts a test write, to the peer's first slot."""
        proof = self._requests.proof
        there = self._theirs["rings_key"], self._theirs["slots"][0]
        proof.aim((self._rings_key, self._layout.tx_slots[0]), there, _PROOF_BYTES)
        proof.whole.wr_id = self.first_id + PROVEN
        self._post(proof.whole)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        work.spare.append(self._requests)
        self._pair.close()
        if self._loopback:
            self._loopback.close()
