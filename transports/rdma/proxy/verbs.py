"""Thin wrappers for NICs, memory regions and queue pairs."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ, CompChannel
from pyverbs.device import Context
from pyverbs.mr import MR, DmaBufMR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr

from hetccl import _core

from .messages import CANNOT_OPEN, OLD_PYVERBS, Message, VerbsError

# The constants are written as numbers: the kernel's ABI fixes those, but pyverbs has moved the
# names.
_LOCAL_WRITE, _REMOTE_WRITE, _REMOTE_READ, _RELAXED_ORDERING = 1, 2, 4, 1 << 20
_RELIABLE_CONNECTED = 2
_GRH_REQUIRED = 1

QUEUE_DEPTH = 16
RAILS_A_NIC = 64
_BATCH = 32
_FIRST_FIELD_OF_A_PYVERBS_OBJECT = 40
_WORD_BYTES = 8
_RETRIES = 6  # Not 7, which Soft-RoCE takes to mean "for ever".
_FOR_EVER = 7
_RNR_DELAY = 12  # 0.64 ms


class Memory(NamedTuple):
    """A range to register. `start` is an address in this process, or an offset into `dma_buf`."""

    start: int
    nbytes: int
    dma_buf: int | None = None


@contextmanager
def explained(doing: str, host_bytes: int = 0) -> Iterator[None]:
    """Turns a pyverbs error in the `with` block into a VerbsError that says "cannot <doing>".

    `host_bytes` is how much host memory is about to be pinned, for advice on the memlock limit.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    limited = limit != resource.RLIM_INFINITY
    needed = host_bytes + (_pinned_bytes() if limited else 0)
    try:
        yield
    except PyverbsError as error:
        cause, code = str(error), getattr(error, "error_code", None)
        if limited and code in (errno.ENOMEM, errno.EPERM):
            cause = (
                f"it needs at least {max(needed, limit + 1)} bytes of locked memory, and the "
                f"memlock limit is {limit}; raise that (ulimit -l unlimited; in Docker, "
                "--ulimit memlock=-1), or lower HETCCL_HOST_MEMORY"
            )
        failure = VerbsError(f"cannot {doing}: {cause}")
        failure.errno = code
        raise failure from None


def _pinned_bytes() -> int:
    with open("/proc/self/status") as status:
        found = re.search(r"VmPin:\s*(\d+)", status.read())
    return int(found[1]) << 10 if found else 0


class Nic:
    """An open NIC. Its rails share one completion queue, so more rails cost no more polling."""

    def __init__(self, name: str, like: Nic | None = None) -> None:
        """`like` is another handle on the same NIC, whose memory regions this one can then use."""
        self.name, self.rails = name, 0
        try:
            self._context: Any = like._context if like else Context(name=name)
        except PyverbsError as error:
            raise VerbsError(f"{CANNOT_OPEN} {name} ({error})") from None
        with explained(f"make a completion queue on {name}"):
            self._domain: Any = like._domain if like else PD(self._context)
            self._channel = CompChannel(self._context)
            # Each rail has three queues: one to send, one to receive, and one for flushes.
            self._queue = CQ(self._context, 3 * QUEUE_DEPTH * RAILS_A_NIC, None, self._channel)
        self.fd = _descriptor_of(self._channel)
        # Returns the ID, the status and the immediate value of each new completion.
        self.poll: Callable[[], list[tuple[int, int, int]]] = self._poll_through_pyverbs
        # pyverbs takes longer to wrap a completion than the proxy takes to handle it.
        if address := _address_of(self._queue, self._channel, self.fd):
            self.poll = partial(_core.completions_poll, address)
        self.polls_natively = bool(address)
        os.set_blocking(self.fd, False)
        self._armed = False

    def _poll_through_pyverbs(self) -> list[tuple[int, int, int]]:
        return [(each.wr_id, each.status, each.imm_data) for each in self._queue.poll(_BATCH)[1]]

    def longest_write(self, port: int) -> int:
        return int(self._context.query_port(port).max_msg_sz)

    @contextmanager
    def room_for_a_rail(self) -> Iterator[None]:
        self.rails += 1
        try:
            yield
        finally:
            self.rails -= 1

    def arm(self) -> None:
        """Asks for the next completion to make `fd` readable."""
        if not self._armed:
            self._queue.req_notify()
            self._armed = True

    def take_event(self) -> None:
        self._channel.get_cq_event(self._queue)
        self._queue.ack_events(1)
        self._armed = False

    def register(self, memory: Memory, flushed: bool = False, relaxed: bool = False) -> Any:
        """Registers a memory region. Work requests address its first byte as `memory.start`.

        `flushed` allows the READs that flush it, and `relaxed` allows PCIe's relaxed ordering.
        """
        access = _LOCAL_WRITE | _REMOTE_WRITE | flushed * _REMOTE_READ | relaxed * _RELAXED_ORDERING
        if memory.dma_buf is None:
            return MR(self._domain, memory.nbytes, access, address=memory.start)
        try:
            return DmaBufMR(
                self._domain, memory.nbytes, access, dmabuf=memory.dma_buf, offset=memory.start
            )
        except TypeError:
            # Before version 44 it takes only a buffer that it has allocated itself.
            raise VerbsError(f"{OLD_PYVERBS}; install pyverbs 44 or later") from None

    def close(self) -> None:
        self._context.close()


class QueuePair:
    """A reliable-connected queue pair. `port` has the port's number, GID and IB settings."""

    def __init__(self, nic: Nic, port: Message) -> None:
        self._port, self._attributes = port, QPAttr(port_num=port["number"])
        self._attributes.qp_access_flags = _REMOTE_WRITE | _REMOTE_READ
        wanted = QPInitAttr(
            qp_type=_RELIABLE_CONNECTED,
            scq=nic._queue,
            rcq=nic._queue,
            cap=QPCap(max_send_wr=QUEUE_DEPTH, max_recv_wr=QUEUE_DEPTH),
            sq_sig_all=0,
        )
        self._pair, self._is_connected = QP(nic._domain, wanted, self._attributes), False
        self.post_send, self.post_recv = self._pair.post_send, self._pair.post_recv
        state = nic._context.query_port(port["number"])
        self.address: Message = {
            "number": self._pair.qp_num,
            # Random, so that late packets for an earlier queue pair with this number are dropped.
            "sequence": int.from_bytes(os.urandom(3), "little"),
            "lid": state.lid,
            "gid": port["gid"],
            "mtu": int(state.active_mtu),
            "routed": not port["infiniband"] or bool(state.flags & _GRH_REQUIRED),
        }

    def connect(self, theirs: Message) -> None:
        """Connects to the queue pair at an address, unless an earlier try has done so."""
        if self._is_connected:
            return
        port, mine, attributes = self._port, self.address, self._attributes
        route = GlobalRoute(
            dgid=GID(theirs["gid"]),
            sgid_index=port["gid_index"],
            hop_limit=255,
            traffic_class=port["traffic_class"],
        )
        attributes.ah_attr = AHAttr(
            dlid=theirs["lid"],
            sl=port["service_level"],
            is_global=int(mine["routed"] or theirs["routed"]),
            port_num=port["number"],
            gr=route,
        )
        attributes.path_mtu = min(mine["mtu"], theirs["mtu"])
        attributes.dest_qp_num = theirs["number"]
        attributes.sq_psn, attributes.rq_psn = mine["sequence"], theirs["sequence"]
        attributes.max_rd_atomic = attributes.max_dest_rd_atomic = 1
        attributes.timeout, attributes.retry_cnt = port["timeout"], _RETRIES
        attributes.min_rnr_timer, attributes.rnr_retry = _RNR_DELAY, _FOR_EVER
        self._pair.to_rts(attributes)
        self._is_connected = True

    def close(self) -> None:
        self._pair.close()


def _address_of(queue: Any, channel: Any, fd: int) -> int:
    """The address of a queue's `ibv_cq`, or 0 if this pyverbs does not keep it where others do.

    Memory is read through /proc, where a wrong guess gives an error and not a crash.
    """
    with suppress(OSError, OverflowError), open("/proc/self/mem", "rb", buffering=0) as memory:

        def word(address: int, nbytes: int = _WORD_BYTES) -> int:
            return int.from_bytes(os.pread(memory.fileno(), nbytes, address), sys.byteorder)

        ours, channels = (word(id(o) + _FIRST_FIELD_OF_A_PYVERBS_OBJECT) for o in (queue, channel))
        # Both structs begin with their context. The queue's channel follows, or the channel's fd.
        found = word(ours), word(ours + _WORD_BYTES), word(channels + _WORD_BYTES, 4)
        if found == (word(channels), channels, fd):
            return ours
    return 0


def _descriptor_of(channel: Any) -> int:
    if hasattr(channel, "fd"):
        return int(channel.fd)
    # Before pyverbs 57, the descriptor is only in the C struct, just after the context's pointer.
    struct = ctypes.c_size_t.from_address(id(channel) + _FIRST_FIELD_OF_A_PYVERBS_OBJECT).value
    return ctypes.c_int.from_address(struct + ctypes.sizeof(ctypes.c_void_p)).value
