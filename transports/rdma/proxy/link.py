"""The proxy's side of one link: its setup, its errors and its end.

flow.py moves the data, and healer.py keeps it moving when rails fail.
"""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from pyverbs.pyverbs_error import PyverbsError

from hetccl import _core
from hetccl.device.memory import PAGE, HostMemory

from .blocks import Block
from .detour import Buffers
from .flow import FENCE, Flow, Handler
from .healer import Healer, Services
from .in_place import InPlace, Segment
from .messages import DMA_BUF, HOST, UNREACHED, Message, VerbsError
from .rail import FENCED, MARKED, PROVEN, Layout, Rail, Regions
from .rail_set import Completions, RailSet
from .verbs import Memory, Nic, explained

# Values of `ibv_wc_status`.
_RETRY_EXCEEDED = 12
# The local protection, remote access and remote operation errors.
_MEMORY_ERRORS = (4, 10, 11)
# In place of a count of completions, for a rail whose peer's address has not been resolved.
_UNRESOLVED = -1
# Where the two offers begin in the link's page, whose first half is the core's.
_TX_OFFER, _RX_OFFER = 2048, 2560
_FULL_BAR = "the device's BAR may be full: turn on Resizable BAR, or lower HETCCL_DEVICE_MEMORY"


class ProxyLink:
    """One link's registered memory and rails.

    The rank takes it through `connect`, `prove`, `start` and `end`, in that order. Its `relay` is
    the C core's view of the counters that it shares with the rank. It has a `healer` once it has
    started.
    """

    def __init__(
        self,
        order: Message,
        fds: Sequence[int],
        nics: Sequence[Nic],
        segments: Mapping[int, Segment],
        completions: Completions,
        slots_block: Block,
    ) -> None:
        """`fds` has the link's host memory, then any dma-buf. `nics` has the NIC of each rail."""
        self.number, self._flushes = order["link"], order["flushes"]
        rings_bytes = 2 * _core.RING_SLOTS * order["slot_bytes"]
        host = HostMemory(os.fstat(fds[0]).st_size, fds[0])
        if order["route"] == HOST:
            rings = Memory(host.address + PAGE, rings_bytes)
        else:
            rings = Memory(
                order["start"], rings_bytes, fds[1] if order["route"] == DMA_BUF else None
            )
        self.relay = _core.relay_new(host.address, order["side"], order["keeps_awake"], host)
        tx, rx, stride, descriptor_bytes = _core.relay_descriptors(self.relay)
        slots = range(rings.start, rings.start + rings_bytes, order["slot_bytes"])
        page = range(host.address, host.address + PAGE)
        layout = Layout(
            tx_slots=slots[: _core.RING_SLOTS],
            rx_slots=slots[_core.RING_SLOTS :],
            tx_descriptors=page[tx::stride][: _core.RING_SLOTS],
            rx_descriptors=page[rx::stride][: _core.RING_SLOTS],
            slot_bytes=order["slot_bytes"],
            descriptor_bytes=descriptor_bytes,
            unused=page[-descriptor_bytes],
            tx_offer=page[_TX_OFFER],
            rx_offer=page[_RX_OFFER],
        )
        lengths = [ctypes.c_uint32.from_address(at) for at in layout.tx_descriptors]
        in_place = InPlace(layout, segments, [nic.name for nic in nics])
        # A second relay can look at the page, and takes no news away from the first.
        onlooker = _core.relays_new((_core.relay_new(host.address, order["side"], False, host),))
        self._buffers = Buffers(
            layout,
            slots_block,
            in_place,
            lambda: any(failed for *_, failed in _core.relays_news(onlooker)),
        )
        self.flow = Flow(self.relay, lengths, self._flushes, order["is_bulk"], in_place)
        self.healer: Healer | None = None
        self.ended = False
        # By rail: how many completions its test write still needs, or why the rail failed.
        self._proofs: dict[Rail, int | str] = {}
        distinct = list(dict.fromkeys(nics))
        doing = f"register {order['route']} with {', '.join(nic.name for nic in distinct)}"
        with ExitStack() as held, explained(doing, len(distinct) * host.nbytes):

            def register(nic: Nic, memory: Memory, **access: bool) -> Any:
                return held.enter_context(closing(nic.register(memory, **access)))

            def register_rings(nic: Nic) -> Any:
                try:
                    return register(nic, rings, relaxed=order["is_relaxed"])
                except PyverbsError as error:
                    if order["route"] == HOST:
                        raise
                    # The route worked in its trial, so the device has probably run out of room.
                    raise VerbsError(f"cannot {doing}: {error}; {_FULL_BAR}") from None

            # A flush reads through a region without relaxed ordering, so that the read cannot
            # overtake the writes. Any address on the device will do.
            first_page = rings._replace(nbytes=min(PAGE, rings.nbytes))
            regions = {
                nic: Regions(
                    page=register(nic, Memory(host.address, PAGE)),
                    rings=register_rings(nic),
                    flush=register(nic, first_page, flushed=True) if self._flushes else None,
                )
                for nic in distinct
            }
            self.rails = RailSet(order, nics, layout, regions, completions, self._handlers)
            held.callback(self.rails.close)
            held.callback(slots_block.close)
            for index, (nic, port) in enumerate(zip(nics, order["ports"], strict=True)):
                # A rail keeps its room in the completion queue while it is down.
                held.enter_context(nic.room_for_a_rail())
                self.rails.add(index, port)
            self._held = held.pop_all()

    def connect(self, addresses: Sequence[Message | None], is_last_try: bool) -> None:
        """Connects the rails that have an address.

        `problems` then has None for each that is worth another try.
        """
        # A timeout takes the kernel a second, so it stands for all queue pairs on the same path.
        timed_out: dict[str, int | str] = {}
        for rail, theirs in zip(self.rails.open.values(), addresses, strict=True):
            path = rail.port["path"]
            if not theirs or self._proofs.get(rail, _UNRESOLVED) != _UNRESOLVED:
                continue
            try:
                if path not in timed_out:
                    with explained(f"find a route {path}"):
                        rail.connect(theirs)
                self._proofs[rail] = timed_out.get(path, 0)
            except VerbsError as error:
                self._proofs[rail] = str(error)
                # On RoCE, one lost ARP packet is enough for a timeout.
                if error.errno == errno.ETIMEDOUT:
                    self._proofs[rail] = timed_out[path] = (
                        str(error) if is_last_try else _UNRESOLVED
                    )

    def prove(self, indices: Sequence[int], is_flush: bool) -> None:
        """Posts a test write on each of the given rails, or else a flush if the link has those."""
        for rail in map(self.rails.open.__getitem__, indices):
            try:
                if is_flush:
                    self._proofs[rail] = int(rail.flush_as(PROVEN))
                else:
                    rail.prove()
                    self._proofs[rail] = 1
            except PyverbsError as error:
                self._proofs[rail] = f"the NIC refused a test write {rail.port['path']}: {error}"

    def problems(self) -> list[str | None]:
        """For each rail: why it failed, "" if it has not, or None while that is unknown."""
        proofs = [rail.failure or self._proofs.get(rail, 0) for rail in self.rails.open.values()]
        return [proof if isinstance(proof, str) else None if proof else "" for proof in proofs]

    def _handlers(self, rail: Rail) -> dict[int, Handler]:
        def on_proof(_: int) -> None:
            if isinstance(left := self._proofs[rail], int):
                self._proofs[rail] = left - 1

        def on_answer(_: int) -> None:
            rail.is_answered = True
            self._advance()

        def on_marker(immediate: int) -> None:
            if immediate == FENCE and not rail.flush_as(FENCED):
                on_fenced(immediate)

        def on_fenced(_: int) -> None:
            rail.is_fenced = True
            self._advance()

        own = {PROVEN: on_proof, MARKED: on_answer, FENCED: on_fenced}
        return {**self.flow.handlers(rail, on_marker), **own}

    def _advance(self) -> None:
        if self.healer:
            self.healer.advance()

    def start(self, order: Message, services: Services) -> Healer:
        """Closes all but the given rails, and makes the healer that will start the messages."""
        rails = self.rails
        rails.barred = set(order["barred"])
        rails.carrying = [rails.open[index] for index in order["rails"]]
        for rail in set(rails.open.values()) - set(rails.carrying):
            # The rail may still be retrying its test write, which would overwrite a message.
            rails.drop(rail)
        self._proofs.clear()
        self.healer = Healer(order, self.flow, rails, self._buffers, services)
        return self.healer

    def on_error(self, rail: Rail, status: int) -> None:
        """Handles a failed completion. Raises VerbsError if no other rail would do better."""
        # Only the first error is kept. It cancels the rest of the queue with a generic status.
        rail.failure = rail.failure or _explain(status, rail.port["path"])
        if self.healer and status in _MEMORY_ERRORS:
            # The error may only mean that the peer has closed. If so, its lifeline already says so.
            self.healer.lifeline.move()
            if not self.healer.peer_has_gone:
                raise VerbsError(_explain(status, rail.port["path"]))
        self._advance()

    def on_refusal(self, error: Exception, rail: Rail | None) -> None:
        """Handles a work request that a NIC has refused, perhaps at a completion of `rail`."""
        cause = f"the NIC refused a work request: {error}"
        if rail and not (self.flow.may_post and rail in self.rails.carrying):
            rail.failure = rail.failure or cause
        elif self.healer:
            # The request may have been for any of the rails, and a check finds out which.
            self.healer.failover.refusal = cause
        self._advance()

    def end(self, failed: bool) -> None:
        """Closes the link. Afterwards no NIC touches the link's memory."""
        self.ended = True
        if self.healer:
            self.healer.leave(failed)
        try:
            # A rank that sees the link closed takes its tensors back, so the NICs must stop first.
            self.rails.close()
        finally:
            _core.relay_end(self.relay, failed)
        self._held.close()


def _explain(status: int, path: str) -> str:
    if status == _RETRY_EXCEEDED:
        return (
            f"RDMA retry exceeded {path}; check that the fabric joins the two, and HETCCL_IB_HCA "
            "and HETCCL_IB_GID_INDEX, or NCCL's; if it is congested, raise HETCCL_IB_TIMEOUT"
        )
    if status in _MEMORY_ERRORS:
        cure = f"{UNREACHED}; for a device's, check ACS and the IOMMU"
    else:
        cure = "check that the port is up and still has that GID, and the kernel's log"
    return f"an RDMA write {path} ended with status {status}; {cure}"
