"""The `tcp` transport, which joins any two ranks."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from hetccl import _core
from hetccl.bootstrap.address import interfaces
from hetccl.bootstrap.paths import paths_between
from hetccl.bootstrap.peer_info import PeerInfo
from hetccl.common.settings import number
from hetccl.device.contract import Backend
from hetccl.device.memory import PAGE, Place
from hetccl.link.contract import Transport
from hetccl.link.link import Link, Meeting

_BYTES_A_SOCKET = 1 << 20
# On one rail, more stripes only bring more cores to the work. On several they bring more bandwidth.
_LEAST_STRIPE_BYTES, _LEAST_STRIPE_BYTES_ON_RAILS = 256 << 10, 32 << 10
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
        return _BYTES_A_SOCKET * _most_stripes(one, other)

    def connect(self, meeting: Meeting) -> Link:
        rails = paths_between(meeting.me, meeting.peer)
        least = _LEAST_STRIPE_BYTES if len(rails) == 1 else _LEAST_STRIPE_BYTES_ON_RAILS
        count = min(_most_stripes(meeting.me, meeting.peer), max(1, meeting.slot_bytes // least))
        # Each stripe has a second connection, for its acknowledgements.
        connections = meeting.more_connections(2 * count)
        with ExitStack() as on_error:
            for connection in connections:
                on_error.enter_context(connection)
            memory = meeting.private_memory(PAGE + 2 * meeting.ring_bytes)
            tx = Place(memory.address + PAGE)
            # Without a spare core, pump threads would only take turns with the calling thread.
            inline = meeting.is_the_only_kind and count == 1 and meeting.me.cores < 2
            rx = tx.plus(meeting.ring_bytes)
            link = Link(meeting, memory, tx, rx, mover=True, inline=inline)
            pump = _core.pump_start(link.core, count, least, inline, meeting.is_bulk)
            closing = on_error.pop_all()
        dscp = self._bulk_dscp if meeting.is_bulk else None

        @meeting.resources.callback
        def stop() -> None:
            # The mender must leave the pump alone before that stops, and the pump the sockets.
            for connection in connections:
                connection.line.end()
            _core.pump_stop(pump)
            closing.close()

        for index, connection in enumerate(connections):
            connection.hand_over(_PumpSocket(pump, index, dscp if index < count else None))
        link.has_delivered = lambda: all(each.line.has_delivered() for each in connections)
        if len(rails) > 1:
            link.details = f"rails {' and '.join(map(str, rails))}"
        return link


def _most_stripes(one: PeerInfo, other: PeerInfo) -> int:
    """As many as the ranks have threads for, rounded up so that every rail gets as many."""
    rails = len(paths_between(one, other))
    each = -(-min(one.sockets, other.sockets) // rails)
    return min(each, max(1, _core.MAX_SOCKETS // rails)) * min(rails, _core.MAX_SOCKETS)


class _PumpSocket(NamedTuple):
    """One of a pump's sockets, as the carrier of a connection. Bulk traffic has a `dscp`."""

    pump: _core.Pump
    number: int
    dscp: int | None

    def suspend(self) -> int:
        return _core.pump_suspend(self.pump, self.number)

    def resume(self, sock: socket.socket, peer_received: int) -> None:
        if self.dscp is not None:
            if sock.family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, self.dscp << 2)
            else:
                sock.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, self.dscp << 2)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, _BULK_PRIORITY)
        _core.pump_resume(self.pump, self.number, sock.fileno(), peer_received)

    def end(self) -> None:
        _core.pump_end(self.pump, self.number)
