"""A link: one channel in each direction between two ranks, as a transport builds it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from .. import _core
from ..bootstrap.connection import Connection
from ..bootstrap.peer_info import PeerInfo
from ..device.contract import Backend, DeviceBackend
from ..device.memory import HostMemory, Place
from ..planner.topology import RING_SLOTS, Lane

MoreConnections = Callable[[int], list[Connection]]


class LinkError(Exception):
    """The transport cannot join the two ends after all, and both know. Another may be tried."""


@dataclass
class Meeting:
    """One end of a link that is being made."""

    connection: Connection
    dialed: bool
    backend: Backend
    me: PeerInfo
    peer: PeerInfo
    lane: Lane
    slot_bytes: int
    # Opens further authenticated connections; both ends get them in the same order.
    more_connections: MoreConnections
    # Fails the group, for a cause that a mover has found.
    fail: Callable[[str], None]
    # Whether the core runs the rank's calls on it, and those wait for no other kind of link.
    is_the_only_kind: bool
    # Whether it has a traffic class of its own, and yields to the others.
    is_bulk: bool
    # Whatever the link holds, released when it closes or fails to be made.
    resources: ExitStack = field(default_factory=ExitStack)

    @property
    def ring_bytes(self) -> int:
        return RING_SLOTS * self.slot_bytes

    def private_memory(self, nbytes: int) -> HostMemory:
        """Host memory that begins with a link's page of counters."""
        memory = HostMemory(nbytes)
        _core.page_init(memory.address)
        return memory

    def shared_memory(self, nbytes: int) -> HostMemory:
        """The same, mapped by both ends. It has no name, so nothing outlives the two."""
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
    def __init__(
        self,
        meeting: Meeting,
        memory: HostMemory,
        tx: Place,
        rx: Place,
        *,
        mover: bool,
        driven: bool = False,
    ) -> None:
        """`memory` begins with the counters; `tx` and `rx` are the first slots of the two rings.

        With a `mover`, the counters' other user works for this rank; without, it is the peer.
        If it is `driven`, the rank's own waits do the mover's work.
        """
        self.peer, self.slot_bytes, self.tx, self.rx = meeting.peer, meeting.slot_bytes, tx, rx
        self.direct = tx.base is not None
        # For the statistics and the log.
        self.transport = self.details = ""
        self._resources = meeting.resources
        # What to add to a counter's address for a device stream to reach it.
        self.device_shift = 0
        if isinstance(meeting.backend, DeviceBackend):
            pinned = self._resources.enter_context(meeting.backend.pinned(memory))
            self.device_shift = pinned - memory.address
        by_stream = bool(meeting.peer.device) and meeting.lane is not Lane.P2P
        by_core = not (meeting.me.device or meeting.peer.device)
        # A device's stream cannot read descriptors, so a link between two of them has none.
        self.needs_descriptors = mover or not by_stream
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
            # A host library's own threads need the core while its ranks compare stamps.
            meeting.me.cores > (mover and not driven) and meeting.lane is not Lane.STAMP,
            by_core and not mover and abs(tx.address - rx.address) == meeting.ring_bytes,
            lifeline,
            meeting.lane is Lane.P2P,
            memory,
        )

    def close(self) -> None:
        """The peer can still read what was sent. Its guard must have been closed."""
        self._resources.close()
