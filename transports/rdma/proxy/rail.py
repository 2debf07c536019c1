"""A rail: one of a link's queue pairs, and the work requests that go over it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from pyverbs.wr import SGE, RecvWR, SendWR

from .messages import Message
from .verbs import QUEUE_DEPTH, Nic, QueuePair

_WRITE, _WRITE_WITH_IMMEDIATE, _READ = 0, 1, 4
_SIGNALED = 2
_PROOF_BYTES = 64
_FLUSH_BYTES = 4

# A completion's id is the rail's number, then one of these, then a byte of detail.
RECEIVED, SENT, FLUSHED, CREDITED, PROVEN = (kind << 8 for kind in range(5))
KIND, DETAIL, RAIL_SHIFT = 0xF00, 0xFF, 12
# An immediate is a stripe's detail, or this and a count of freed slots.
CREDIT = 1 << 8


def _request(opcode: int, flags: int) -> tuple[Any, Any]:
    part = SGE(0, 0, 0)
    request = SendWR(opcode=opcode, num_sge=1, sg=[part], send_flags=flags)
    request.sg_list = part
    return request, part


# Posting copies a request, so one of each serves every rail. To make one costs more than a chunk
# may, and pyverbs never frees them.
_data, _data_part = _request(_WRITE, 0)
_notice, _notice_part = _request(_WRITE_WITH_IMMEDIATE, _SIGNALED)
_data.next_wr = _notice
_flush, _flush_part = _request(_READ, _SIGNALED)
_proof, _proof_part = _request(_WRITE, _SIGNALED)
_credit, _ = _request(_WRITE_WITH_IMMEDIATE, _SIGNALED)
_receive = RecvWR(num_sge=1, sg=[SGE(0, 0, 0)])
_credit.num_sge = _receive.num_sge = 0

_numbers = itertools.count()


class Layout:
    """Where one end's slots and descriptors are, as its NICs address them."""

    def __init__(
        self, slots: Sequence[Sequence[int]], descriptors: Sequence[Sequence[int]], spare: int
    ) -> None:
        self.tx_slots, self.rx_slots = slots
        self.tx_descriptors, self.rx_descriptors = descriptors
        self.spare = spare


class Rail:
    def __init__(
        self, nic: Nic, port: Message, layout: Layout, page: Any, rings: Any, descriptor_bytes: int
    ) -> None:
        """`page` and `rings` are the link's memory, as registered with this NIC."""
        self.nic, self.port, self._layout = nic, port, layout
        self.number = next(_numbers)
        self._id = self.number << RAIL_SHIFT
        self._page_key, self._rings_key = page.lkey, rings.lkey
        self._descriptor_bytes = descriptor_bytes
        self._pair = QueuePair(nic, port)
        self._post = self._pair.post_send
        self._loopback: QueuePair | None = None
        nic.rails += 1
        for _ in range(QUEUE_DEPTH):
            self.expect()
        self.address: Message = {
            "pair": self._pair.address,
            "page_key": page.rkey,
            "rings_key": rings.rkey,
            "slots": list(layout.rx_slots),
            "descriptors": list(layout.rx_descriptors),
        }

    def connect(self, theirs: Message, flushes: bool) -> None:
        self._their_page_key, self._their_rings_key = theirs["page_key"], theirs["rings_key"]
        self._their_slots, self._their_descriptors = theirs["slots"], theirs["descriptors"]
        self._pair.connect(theirs["pair"])
        if flushes:
            # Of its own, so that a flush never queues behind data, nor crosses the network.
            self._loopback = QueuePair(self.nic, self.port)
            self._loopback.connect(self._loopback.address)

    def write(self, slot: int, start: int, end: int, detail: int) -> None:
        """A stripe, and behind it the message's descriptor, whose arrival tells the other end."""
        _notice_part.addr = self._layout.tx_descriptors[slot]
        _notice_part.length = self._descriptor_bytes
        _notice_part.lkey = self._page_key
        _notice.set_wr_rdma(self._their_page_key, self._their_descriptors[slot])
        _notice.imm_data = detail
        _notice.wr_id = _data.wr_id = self._id | SENT | detail
        # Some NICs read a length of 0 as 2 GiB.
        if start == end:
            self._post(_notice)
            return
        _data_part.addr = self._layout.tx_slots[slot] + start
        _data_part.length = end - start
        _data_part.lkey = self._rings_key
        _data.set_wr_rdma(self._their_rings_key, self._their_slots[slot] + start)
        self._post(_data)

    def expect(self) -> None:
        _receive.wr_id = self._id | RECEIVED
        self._pair.post_recv(_receive)

    def credit(self, slots: int) -> None:
        _credit.set_wr_rdma(self._their_page_key, self._their_descriptors[0])
        _credit.imm_data = CREDIT | slots
        _credit.wr_id = self._id | CREDITED
        self._post(_credit)

    def flush(self, slot: int, event: int) -> None:
        """Reads from the device. PCIe answers only when this NIC's earlier writes have landed."""
        assert self._loopback
        _flush_part.addr, _flush_part.length = self._layout.spare, _FLUSH_BYTES
        _flush_part.lkey = self._page_key
        _flush.set_wr_rdma(self.address["rings_key"], self._layout.rx_slots[slot])
        _flush.wr_id = self._id | event
        self._loopback.post_send(_flush)

    def prove(self) -> int:
        """Writes from a slot to a slot, and flushes if it will. Returns the completions to come."""
        _proof_part.addr, _proof_part.length = self._layout.tx_slots[0], _PROOF_BYTES
        _proof_part.lkey = self._rings_key
        _proof.set_wr_rdma(self._their_rings_key, self._their_slots[0])
        _proof.wr_id = self._id | PROVEN
        self._post(_proof)
        if self._loopback:
            self.flush(0, PROVEN)
        return 2 if self._loopback else 1

    def close(self) -> None:
        self.nic.rails -= 1
        self._pair.close()
        if self._loopback:
            self._loopback.close()
