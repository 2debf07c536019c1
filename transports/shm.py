"""The `shm` transport, which joins any two ranks on one host."""

from __future__ import annotations

from hetccl.bootstrap.peer_info import PeerInfo
from hetccl.device.memory import PAGE, Place
from hetccl.link.contract import Transport
from hetccl.link.link import Link, Meeting


class ShmTransport(Transport):
    """Keeps the slots in shared host memory. A device rank pins that memory and copies by DMA."""

    name = "shm"
    preference = 30
    local = True
    rings = 2

    def refusal(self, one: PeerInfo, other: PeerInfo) -> str | None:
        return None if one.network == other.network else "the ranks do not share a host"

    def best_slot_bytes(self, one: PeerInfo, other: PeerInfo) -> int:
        if one.device or other.device:
            return 8 << 20
        threads = min(one.threads, other.threads)
        # Small slots stay in the cache. But larger slots are faster when several threads split each
        # message, or when the ranks take turns on a core.
        if threads == 1 and one.cores and other.cores:
            return 64 << 10
        return (256 << 10) * threads

    def connect(self, meeting: Meeting) -> Link:
        memory = meeting.shared_memory(PAGE + 2 * meeting.ring_bytes)
        first = Place(memory.address + PAGE)
        rings = first, first.plus(meeting.ring_bytes)
        return Link(meeting, memory, rings[meeting.dialed], rings[not meeting.dialed], mover=False)
