"""Work requests that are created once, and then updated only where they change.

Creating a request takes longer than the proxy can spend on a chunk. pyverbs also never frees one,
so a closed rail leaves its requests in `spare` for a later rail.
"""

from __future__ import annotations

from pyverbs.wr import SGE, RecvWR, SendWR

from hetccl import _core

WRITE, _WRITE_WITH_IMMEDIATE, READ = 0, 1, 4
_SIGNALED = 2


class Request:
    """A send work request (`whole`) with one scatter-gather entry (`part`)."""

    def __init__(self, opcode: int, flags: int = _SIGNALED) -> None:
        self.part = SGE(0, 0, 0)
        self.whole = SendWR(opcode=opcode, num_sge=1, sg=[self.part], send_flags=flags)
        self.whole.sg_list = self.part

    def aim(self, local: tuple[int, int], remote: tuple[int, int], nbytes: int) -> None:
        """Points the request at memory. `local` and `remote` are each a key and an address."""
        self.part.lkey, self.part.addr = local
        self.part.length = nbytes
        self.whole.set_wr_rdma(*remote)


class Requests:
    """All the work requests of one rail. A notice writes a slot's descriptor after a stripe."""

    def __init__(self) -> None:
        self.stripes = [Request(WRITE, flags=0) for _ in range(_core.RING_SLOTS)]
        self.notices = [Request(_WRITE_WITH_IMMEDIATE) for _ in range(_core.RING_SLOTS)]
        for stripe, notice in zip(self.stripes, self.notices, strict=True):
            stripe.whole.next_wr = notice.whole
        self.flushes = [Request(READ) for _ in range(_core.RING_SLOTS)]
        self.proof = Request(WRITE)
        self.credit, self.marker = Request(_WRITE_WITH_IMMEDIATE), Request(_WRITE_WITH_IMMEDIATE)
        self.receive = RecvWR(num_sge=1, sg=[SGE(0, 0, 0)])
        self.credit.whole.num_sge = self.marker.whole.num_sge = self.receive.num_sge = 0


spare: list[Requests] = []
