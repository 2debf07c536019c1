"""Keeps a process's buffers within its memory limits, however many groups and peers it has.

A group reserves memory when it is made, and allocates it when a link is first used. Each
reservation gets a share of what is left, so the first groups get large slots and the hundredth
group still gets small ones.
"""

from __future__ import annotations

import os
import threading
from typing import NamedTuple

from ..bootstrap.peer_info import PeerInfo
from ..common.constants import DEVICE_MEMORY, HOST_MEMORY
from ..planner.topology import RING_SLOTS
from .contract import Transport

# The sizes of a group's scratch and of a device's workspace, counted in wide slots. The workspace
# holds data on its way to or from a slot in host memory, and sums made in a wider dtype.
SCRATCH_SLOTS = 8
WORKSPACE_SLOTS = 2
_SMALLEST_SLOT = 1 << 10


class Bytes(NamedTuple):
    """An amount of device memory and of host memory. Some callers count slots in it, not bytes."""

    device: int = 0
    host: int = 0

    def plus(self, other: Bytes, times: int = 1) -> Bytes:
        return Bytes(self.device + times * other.device, self.host + times * other.host)


DEFAULT_LIMIT = Bytes(DEVICE_MEMORY, HOST_MEMORY)


def slots_of_link(transport: Transport, me: PeerInfo) -> Bytes:
    """How many slots this rank's end of one link takes in each kind of memory.

    A direct transport that may fail to connect is also charged for host slots, since the transport
    that replaces it may stage.
    """
    slots = transport.rings * RING_SLOTS
    direct = transport.direct(me)
    return Bytes(device=slots * direct, host=slots * (transport.fallible or not direct))


def suited_to(bandwidth: float, best: int) -> int:
    """Shortens the slot size `best` for a slow link. A bandwidth of 0 means that it is unknown.

    A slot holds about a millisecond of traffic. Longer slots would only make the pipeline take
    longer to fill.
    """
    return min(best, max(256 << 10, int(bandwidth * 1e-3))) if bandwidth else best


class Budget:
    """A memory limit, and how much of it has been reserved."""

    def __init__(self, limit: Bytes, for_one_group: bool = False) -> None:
        """`for_one_group` makes a private budget, for a group that hetccl creates for itself.

        Such a group may take the whole limit, and spends most of it on the mesh lane.
        """
        self.limit = limit
        self._wide_share, self.mesh_share = (0.25, 1.75) if for_one_group else (0.75, 0.25)
        self.reserved = Bytes()
        self._lock = threading.RLock()

    def slot_bytes(self, slots: Bytes, best: int, share: float) -> int:
        """The slot size, at most `best`, at which `slots` take `share` of the next allowance."""
        size = best
        for count, limit, used in zip(slots, self.limit, self.reserved, strict=True):
            if count:
                # The first allowance is half of the limit. Squaring makes what is left after n
                # reservations fall as 1/n, where always taking half would give 1/2^n.
                allowance = (limit - used) ** 2 / (2 * max(limit, 1))
                size = min(size, int(allowance * share / count))
        return max(size - size % _SMALLEST_SLOT, _SMALLEST_SLOT)

    def wide_bytes(self, links: Bytes, scratch: Bytes, best: int) -> tuple[int, int]:
        """The bytes of a wide slot and of the scratch. `links` and `scratch` count slots."""
        slot = self.slot_bytes(links.plus(scratch), best, self._wide_share)
        # Many peers make the slots small, but a rank's share of a chunk does not shrink with them.
        # So the scratch is also sized on its own, and the larger answer is used.
        roomy = self.slot_bytes(scratch, best, self._wide_share / 4)
        if roomy > slot and any(scratch):
            return self.slot_bytes(links, best, self._wide_share * 3 / 4), SCRATCH_SLOTS * roomy
        return slot, SCRATCH_SLOTS * slot

    def check(self, amount: Bytes) -> None:
        """Raises ValueError if reserving `amount` would exceed the limit."""
        total = self.reserved.plus(amount)
        for kind, needed, limit in zip(Bytes._fields, total, self.limit, strict=True):
            if needed > limit:
                raise ValueError(
                    f"hetccl needs {needed} bytes of {kind} memory for its buffers, but "
                    f"HETCCL_{kind.upper()}_MEMORY={limit}; raise it, or destroy unused groups"
                )

    def reserve(self, amount: Bytes) -> None:
        with self._lock:
            self.check(amount)
            self.reserved = self.reserved.plus(amount)

    def release(self, amount: Bytes) -> None:
        with self._lock:
            self.reserved = self.reserved.plus(amount, -1)


# The budget that all of the user's groups in this process share.
budget = Budget(DEFAULT_LIMIT)
# A forked child has none of its parent's groups.
os.register_at_fork(after_in_child=lambda: vars(budget).update(vars(Budget(DEFAULT_LIMIT))))
