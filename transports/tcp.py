"""Slots in each rank's own host memory, moved by the core's threads over several sockets."""

from __future__ import annotations

from hetccl import _core
from hetccl.card import Card
from hetccl.contracts import Transport
from hetccl.control.address import interfaces
from hetccl.link import Link, Meeting
from hetccl.memory import PAGE, Place

_BYTES_A_SOCKET = 1 << 20


class TcpTransport(Transport):
    name = "tcp"
    preference = 10
    local = False
    rings = 2

    def nics(self) -> list[str]:
        return interfaces()

    def refusal(self, one: Card, other: Card) -> str | None:
        return None

    def best_slot_bytes(self, one: Card, other: Card) -> int:
        return _BYTES_A_SOCKET * min(one.sockets, other.sockets)

    def connect(self, meeting: Meeting) -> Link:
        # The core cuts no stripe under 256 KiB, so small slots have no use for many sockets.
        count = min(meeting.me.sockets, meeting.peer.sockets, max(1, meeting.slot_bytes >> 18))
        sockets = [meeting.resources.enter_context(w).socket for w in meeting.more_wires(count)]
        memory = meeting.private_memory(PAGE + 2 * meeting.ring_bytes)
        tx = Place(memory.address + PAGE)
        # With no core to spare, threads would only take turns with the rank.
        driven = meeting.is_the_only_kind and count == 1 and meeting.me.cores < 2
        link = Link(meeting, memory, tx, tx.plus(meeting.ring_bytes), mover=True, driven=driven)
        for connection in sockets:
            connection.setblocking(False)
        meeting.resources.callback(_core.pump_stop, _core.pump_start(link.core, sockets, driven))
        return link
