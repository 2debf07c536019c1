"""Keeps a process's buffers within its limits, however many groups and peers it has.

A group reserves when it is made, and allocates when a link is first used. Each reservation gets a
share of what is left, so the first groups get large slots and the hundredth still gets some.
"""

from __future__ import annotations

import os
import threading
from typing import NamedTuple

from ..bootstrap.peer_info import PeerInfo
from ..common.constants import DEVICE_MEMORY, HOST_MEMORY
from ..planner.topology import RING_SLOTS
from .contract import Transport

# In wide slots. A device also keeps a workspace, for slots in host memory and for wide sums.
SCRATCH_SLOTS = 8
WORKSPACE_SLOTS = 2
_SMALLEST_SLOT = 1 << 10


class Bytes(NamedTuple):
    device: int = 0
    host: int = 0

    def plus(self, other: Bytes, times: int = 1) -> Bytes:
        return Bytes(self.device + times * other.device, self.host + times * other.host)


DEFAULT_LIMIT = Bytes(DEVICE_MEMORY, HOST_MEMORY)


def slots_of_link(transport: Transport, me: PeerInfo) -> Bytes:
    slots = transport.rings * RING_SLOTS
    direct = transport.direct(me)
    return Bytes(device=slots * direct, host=slots * (transport.fallible or not direct))


def suited_to(bandwidth: float, best: int) -> int:
    """On a link that is known to be slow, longer slots would only lengthen the pipeline's fill."""
    return min(best, max(256 << 10, int(bandwidth * 1e-3))) if bandwidth else best


class Budget:
    def __init__(self, limit: Bytes, for_one_group: bool = False) -> None:
        """One of hetccl's own groups takes all that it is given, and mostly to reach any rank."""
        self.limit = limit
        self._wide_share, self.mesh_share = (0.25, 1.75) if for_one_group else (0.75, 0.25)
        self.reserved = Bytes()
        self._lock = threading.RLock()

    def slot_bytes(self, slots: Bytes, best: int, share: float) -> int:
        """The slot size at which `slots` take `share` of the next reservation's allowance."""
        size = best
        for count, limit, used in zip(slots, self.limit, self.reserved, strict=True):
            if count:
                # Half of the limit at first; what is left then falls as 1/n, and not as 1/2^n.
                allowance = (limit - used) ** 2 / (2 * max(limit, 1))
                size = min(size, int(allowance * share / count))
        return max(size - size % _SMALLEST_SLOT, _SMALLEST_SLOT)

    def wide_bytes(self, links: Bytes, scratch: Bytes, best: int) -> tuple[int, int]:
        """A wide slot and the scratch, given how many slots each takes."""
        slot = self.slot_bytes(links.plus(scratch), best, self._wide_share)
        # Many peers make the slots small, but a rank then holds more of each chunk, and not less.
        roomy = self.slot_bytes(scratch, best, self._wide_share / 4)
        if roomy > slot and any(scratch):
            return self.slot_bytes(links, best, self._wide_share * 3 / 4), SCRATCH_SLOTS * roomy
        return slot, SCRATCH_SLOTS * slot

    def check(self, amount: Bytes) -> None:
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


budget = Budget(DEFAULT_LIMIT)
# A forked child has none of its parent's groups.
os.register_at_fork(after_in_child=lambda: vars(budget).update(vars(Budget(DEFAULT_LIMIT))))
