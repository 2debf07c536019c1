"""The `tcp` transport, which joins any two ranks."""

from __future__ import annotations

import socket
from collections.abc import Sequence

from hetccl import _core
from hetccl.bootstrap.address import interfaces
from hetccl.bootstrap.peer_info import PeerInfo
from hetccl.common.settings import number
from hetccl.device.contract import Backend
from hetccl.device.memory import PAGE, Place
from hetccl.link.contract import Transport
from hetccl.link.link import Link, Meeting

_BYTES_A_SOCKET = 1 << 20
# The marks for bulk traffic: DSCP CS1, the usual low priority in a network, and TC_PRIO_BULK, which
# is the same for this host's own queues.
_BULK_DSCP, _BULK_PRIORITY = 8, 2


class TcpTransport(Transport):
    """Keeps each rank's slots in its own host memory, and stripes messages over several sockets.

    The C core's pump threads move the bytes. On an inline link, the calling thread moves them
    itself while it waits.
    """

    name = "tcp"
    preference = 10
    local = False
    rings = 2
    settings = ("BULK_DSCP",)

    def nics(self) -> list[str]:
        return interfaces()

    def advertise(self, backend: Backend, wanted: str, nics: Sequence[str] = ()) -> None:
        self._bulk_dscp = number("BULK_DSCP", 0, 63, default=_BULK_DSCP)

    def refusal(self, one: PeerInfo, other: PeerInfo) -> str | None:
        return None

    def best_slot_bytes(self, one: PeerInfo, other: PeerInfo) -> int:
        return _BYTES_A_SOCKET * min(one.sockets, other.sockets)

    def connect(self, meeting: Meeting) -> Link:
        # The pump makes no stripe under 256 KiB, so small slots cannot use many sockets.
        count = min(meeting.me.sockets, meeting.peer.sockets, max(1, meeting.slot_bytes >> 18))
        sockets = [
            meeting.resources.enter_context(each).socket for each in meeting.more_connections(count)
        ]
        memory = meeting.private_memory(PAGE + 2 * meeting.ring_bytes)
        tx = Place(memory.address + PAGE)
        # Without a spare core, pump threads would only take turns with the calling thread.
        inline = meeting.is_the_only_kind and count == 1 and meeting.me.cores < 2
        link = Link(meeting, memory, tx, tx.plus(meeting.ring_bytes), mover=True, inline=inline)
        for sock in sockets:
            sock.setblocking(False)
            if meeting.is_bulk:
                self._mark_as_bulk(sock)
        pump = _core.pump_start(link.core, sockets, inline, meeting.is_bulk)
        meeting.resources.callback(_core.pump_stop, pump)
        return link

    def _mark_as_bulk(self, sock: socket.socket) -> None:
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, self._bulk_dscp << 2)
        else:
            sock.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, self._bulk_dscp << 2)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, _BULK_PRIORITY)
