"""A link joins two ranks with one channel in each direction. Transports build links from here."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from .. import _core
from ..bootstrap.connection import Connection
from ..bootstrap.line_socket import HealingConnection
from ..bootstrap.peer_info import PeerInfo
from ..common.repairs import Repairs
from ..device.contract import Backend, DeviceBackend
from ..device.memory import HostMemory, Place
from ..planner.topology import RING_SLOTS, Lane

MoreConnections = Callable[[int], list[HealingConnection]]
# The lanes on which only the ranks' hosts talk, even if the ranks have devices.
HOST_LANES = Lane.PRELUDE, Lane.CONTROL


class LinkError(Exception):
    """The transport failed to join two ranks, and both ends know it. Another may be tried."""


@dataclass
class Meeting:
    """Everything that `Transport.connect` needs in order to make one end of a link."""

    connection: Connection
    # Whether this end opened the connection. Exactly one end did.
    dialed: bool
    backend: Backend
    me: PeerInfo
    peer: PeerInfo
    lane: Lane
    slot_bytes: int
    # Opens that many more connections, over TCP and on the ranks' rails in turn. Both ends get them
    # in the same order.
    more_connections: MoreConnections
    # Fails the group with the given cause. A transport calls this when a working link breaks.
    fail: Callable[[str], None]
    # Whether the C core runs this rank's calls, and they wait on links of this transport only.
    is_the_only_kind: bool
    # Whether the link is in the bulk traffic class, which yields to all other traffic.
    is_bulk: bool
    # Whatever the link holds. It is released when the link closes, or if it cannot be made.
    resources: ExitStack = field(default_factory=ExitStack)
    # Where a transport records each network fault that the link has survived.
    repairs: Repairs = field(default_factory=Repairs)

    @property
    def ring_bytes(self) -> int:
        return RING_SLOTS * self.slot_bytes

    def private_memory(self, nbytes: int) -> HostMemory:
        """Allocates host memory for this end alone. Its first page holds the link's counters."""
        memory = HostMemory(nbytes)
        _core.page_init(memory.address)
        return memory

    def shared_memory(self, nbytes: int) -> HostMemory:
        """Allocates host memory that both ends map. Its first page holds the link's counters.

        Both ends must call this. The memory has no name, so it cannot outlive the two processes.
        """
        fd = os.memfd_create("hetccl") if self.dialed else self.connection.receive_descriptor()
        try:
            if not self.dialed:
                return HostMemory(nbytes, fd)
            os.ftruncate(fd, nbytes)
            memory = HostMemory(nbytes, fd)
            _core.page_init(memory.address)
            self.connection.send_descriptor(fd)
            return memory
        finally:
            os.close(fd)


class Link:
    """One rank's end of a link: a ring of slots to send from, another to receive in, and counters.

    A link may have a *mover*: a thread or process that carries slots to the peer on this rank's
    behalf, as the TCP pump and the RDMA proxy do. The rank then shares its counters with the mover.
    Without a mover, the two ranks share the slots and counters directly.
    """

    def __init__(
        self,
        meeting: Meeting,
        memory: HostMemory,
        tx: Place,
        rx: Place,
        *,
        mover: bool,
        inline: bool = False,
    ) -> None:
        """`memory` begins with the counters. `tx` and `rx` are the first slots of the two rings.

        `inline` means that the mover has no thread: the rank does the mover's work while it waits.
        """
        self.peer, self.slot_bytes, self.tx, self.rx = meeting.peer, meeting.slot_bytes, tx, rx
        self.direct, self.repairs = tx.base is not None, meeting.repairs
        # The transport's name and its own remarks, for the stats and the log.
        self.transport = self.details = ""
        # Whether the mover takes messages that name registered memory. Both ends have the same.
        self.takes_names = False
        self.has_mover = mover
        # False if the mover needs the GIL, which the program may hold while it waits for a stream.
        self.allows_stream_waits = True
        # The peer's process ID as this process sees it, or 0.
        self.peer_pid = 0 if mover else meeting.connection.peer_pid()
        self._resources = meeting.resources
        # Whether the network has delivered what the mover gave it, which a reset could yet lose.
        self.has_delivered: Callable[[], bool] = lambda: True
        # Added to a counter's host address, this gives the address that a device's stream must use.
        self.device_shift = 0
        is_for_hosts = meeting.lane in HOST_LANES
        if isinstance(meeting.backend, DeviceBackend) and not is_for_hosts:
            pinned = self._resources.enter_context(meeting.backend.pinned(memory))
            self.device_shift = pinned - memory.address
        by_stream = bool(meeting.peer.device) and not is_for_hosts
        by_core = not (meeting.me.device or meeting.peer.device)
        # A slot's descriptor holds its length and its call's stamp. A device's stream cannot read
        # descriptors, so they are left out when the peer's stream reads the slots directly.
        self.needs_descriptors = mover or not by_stream
        # The core watches this socket to see the peer go. A mover does that by itself.
        lifeline = (
            -1 if mover else self._resources.enter_context(meeting.connection.twin()).fileno()
        )
        self.core = _core.link_new(
            memory.address,
            meeting.dialed,
            tx.address,
            rx.address,
            meeting.slot_bytes,
            meeting.peer.rank,
            by_stream and not mover,
            # Spin while waiting only with a core to spare, and never on the stamp lane: there the
            # CPU library's own threads need the core.
            meeting.me.cores > (mover and not inline) and meeting.lane is not Lane.STAMP,
            by_core and not mover and abs(tx.address - rx.address) == meeting.ring_bytes,
            lifeline,
            memory,
        )

    def is_flushed(self) -> bool:
        """Whether the peer can get all that was sent, though this end closes."""
        if _core.link_closed(self.core):
            return True
        # A new socket can give the mover bytes to send again, so the mover is asked last too.
        flushed = partial(_core.link_flushed, self.core)
        return flushed() and self.has_delivered() and flushed()

    def close(self) -> None:
        """Releases this end.

        The peer can still read what was sent. Close the group's guard first.
        """
        self._resources.close()
