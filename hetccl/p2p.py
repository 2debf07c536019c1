"""Send and receive, matched by tag on the host. No counter wait ever goes on a stream.

A short message goes at once, and waits at the receiver if it is early. A long one is offered, and
flows only when a receive has claimed it; so it blocks no other tag and needs no buffer.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import _core
from .card import Card
from .contracts import Backend, DeviceBackend
from .counters import Counters, tally_of_transfer
from .errors import HetcclError, MismatchError, PeerError
from .health import Health
from .hostdriven import host_driven
from .link import Link
from .links import Links
from .pending import SLICE_SECONDS, Pending
from .staging import Staging
from .topology import RING_SLOTS, Lane

_WHOLE, _OFFER, _CLAIM, _PIECE = range(4)
_EAGER_BYTES = 64 << 10
# A caller that waits drives its own transfer, so the thread first gives it this long to start.
_STAND_BY_SECONDS = 0.001


class Transfer(Pending):
    def __init__(
        self, owner: PointToPoint, tensor: Tensor, sends: bool, peer: int | None, tag: int
    ):
        super().__init__(owner.health)
        self._owner, self.sends, self.peer, self.tag = owner, sends, peer, tag
        backend = owner.backend
        # Copies reach host and device memory alike, so a tensor stays where it is.
        home = tensor.device if tensor.is_cpu else backend.device
        self._staging = Staging([tensor], home, range(sends), range(not sends))
        self.address, self.nbytes = self._staging.plain[0].data_ptr(), tensor.nbytes
        self.on_device = isinstance(backend, DeviceBackend) and tensor.device == backend.device
        self._start = (
            backend.mark() if isinstance(backend, DeviceBackend) and self.on_device else None
        )
        self.moved = 0
        self.done = False
        self.error: HetcclError | None = None

    def ready(self) -> bool:
        """Whether the caller's stream has finished with the tensor."""
        return self._start is None or self._start.query()

    def ended(self) -> bool:
        if self.done and not self.error:
            self._staging.finish()
        return self.done

    def wait(self, limit: float) -> None:
        start = time.monotonic()

        def drive(seconds: float) -> bool:
            if time.monotonic() - start > self.health.timeout:
                self.health.time_out(self._owner.describe(self))
            return self._owner.drive(self, seconds)

        self._block(drive, limit)
        if self.error:
            raise self.error
        self._staging.finish()


@dataclass
class _Arrival:
    """A message or an offer, as it came from `peer`."""

    peer: int
    link: Link
    tag: int
    nbytes: int
    offer: int | None = None
    data: Tensor | None = None


@dataclass
class _Peer:
    unsent: deque[Transfer] = field(default_factory=deque)
    offered: dict[int, Transfer] = field(default_factory=dict)
    flowing: deque[tuple[int, Transfer]] = field(default_factory=deque)
    claims: deque[int] = field(default_factory=deque)
    incoming: dict[int, Transfer] = field(default_factory=dict)
    dialer: threading.Thread | None = None


class PointToPoint:
    def __init__(
        self,
        backend: Backend,
        cards: Sequence[Card],
        links: Links,
        health: Health,
        counters: Counters,
    ) -> None:
        self.backend, self.health = backend, health
        self._cards, self._links, self._counters = cards, links, counters
        self._lock = threading.RLock()
        self._peers: dict[int, _Peer] = defaultdict(_Peer)
        self._outstanding: dict[Transfer, None] = {}
        self._unready: deque[Transfer] = deque()
        self._posted: list[Transfer] = []
        self._early: list[_Arrival] = []
        self._offers = itertools.count()
        self._resources = ExitStack()
        self._stream = None
        if isinstance(backend, DeviceBackend):
            self._stream = self._resources.enter_context(backend.stream())
        self._last_moved = time.monotonic()
        self._drivers: set[int] = set()
        self._wanted = threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = False

    def post(self, tensor: Tensor, sends: bool, peer: int | None, tag: int) -> Transfer:
        transfer = Transfer(self, tensor, sends, peer, tag)
        with self._lock:
            self._outstanding[transfer] = None
            if self._stream:
                host_driven.join()
            if peer is not None and sends:
                self._peers[peer].unsent.append(transfer)
                self._connect(peer)
            else:
                self._unready.append(transfer)
            self._last_moved = time.monotonic()
            self._advance()
            if not transfer.done:
                self._wake_thread()
        return transfer

    def drive(self, transfer: Transfer, seconds: float) -> bool:
        """Moves all transfers on the caller's thread, until this one is done or the time is up."""
        deadline = time.monotonic() + seconds
        self._drivers.add(threading.get_ident())
        try:
            while not transfer.done:
                self._step(deadline - time.monotonic(), transfer)
                if time.monotonic() >= deadline:
                    break
        finally:
            self._drivers.discard(threading.get_ident())
        return transfer.done

    def describe(self, transfer: Transfer) -> str:
        peer = "any rank" if transfer.peer is None else self._cards[transfer.peer]
        return (
            f"{peer} to {'receive' if transfer.sends else 'send'} a message with tag {transfer.tag}"
        )

    def stop_receiving(self) -> None:
        """Returns once every peer that is owed a message has a link on which to find it."""
        with self._lock:
            for transfer in [t for t in self._outstanding if not t.sends]:
                cause = "the group was destroyed before this receive ended"
                self._finish(transfer, self.health.local_error(HetcclError, cause))
            dialers = [peer.dialer for peer in self._peers.values() if peer.dialer]
        for dialer in dialers:
            dialer.join()

    def close(self) -> None:
        """Waits for the sends that are still outstanding."""
        for transfer in list(self._outstanding):
            with suppress(HetcclError):
                transfer.wait(math.inf)
        self._closed = True
        self._wanted.set()
        _core.guard_ring(self.health.guard)
        if self._thread:
            self._thread.join()
        self._resources.close()

    def _connect(self, peer: int) -> None:
        # On a thread: the peer's answer can be held up by its driver, and isend must not block.
        if self._peers[peer].dialer is None:
            thread = threading.Thread(target=self._dial, args=(peer,), daemon=True)
            self._peers[peer].dialer = thread
            thread.start()

    def _dial(self, peer: int) -> None:
        card = self._cards[peer]
        try:
            if isinstance(self.backend, DeviceBackend):
                self.backend.enter_thread()
            self._links.get(peer, Lane.P2P)
        except OSError as error:
            if not self.health.hears_that_it_left(card.rank):
                self.health.fail(PeerError, f"{self.health.me} cannot reach {card}: {error}")
        except Exception as error:
            self.health.fail_on(error, f"connecting to {card}")

    def _wake_thread(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="hetccl-p2p", daemon=True)
            self._thread.start()
        self._wanted.set()
        _core.guard_ring(self.health.guard)

    def _run(self) -> None:
        if isinstance(self.backend, DeviceBackend):
            self.backend.enter_thread()
        while self._wanted.wait() and not self._closed:
            self._wanted.clear()
            time.sleep(_STAND_BY_SECONDS)
            while self._outstanding:
                if self._drivers:
                    time.sleep(2 * _STAND_BY_SECONDS)
                else:
                    self._step(SLICE_SECONDS)

    def _step(self, seconds: float, goal: Transfer | None = None) -> None:
        seen = _core.guard_activity(self.health.guard)
        with self._lock:
            moved = self._advance()
            # No counter moves when the caller's stream reaches a transfer.
            polls = self._unready or any(peer.unsent for peer in self._peers.values())
        idle = time.monotonic() - self._last_moved
        if not moved and self._outstanding and not (goal and goal.done):
            limit = min(seconds, max(idle / 16, 2e-5)) if polls else seconds
            _core.guard_wait_activity(self.health.guard, seen, idle, limit)

    def _advance(self) -> bool:
        """One pass over everything that can move. Returns whether anything did."""
        moved = False
        try:
            self.health.check()
            # Read first: whatever these ranks sent is then already on a link, or in its ring.
            left = self.health.left.copy()
            links = {p: k for (p, lane), k in self._links.existing().items() if lane is Lane.P2P}
            open_to = {peer for peer, link in links.items() if not _core.link_closed(link.core)}
            with (
                self.backend.active() if isinstance(self.backend, DeviceBackend) else nullcontext()
            ):
                while self._unready and self._unready[0].ready():
                    self._admit(self._unready.popleft())
                for peer, link in links.items():
                    for _ in range(RING_SLOTS):
                        if not self._read(peer, link) | self._write(peer, link):
                            break
                        moved = True
            if left and not moved:
                self._give_up_on(left, open_to)
        except BaseException as error:
            if not self.health.failed:
                self.health.fail_on(error, "sending or receiving")
            for transfer in list(self._outstanding):
                self._finish(transfer, self.health.error())
            if not isinstance(error, Exception):
                raise
        if moved:
            self._last_moved = time.monotonic()
        return moved

    def _admit(self, receive: Transfer) -> None:
        for index, arrival in enumerate(self._early):
            if _matches(receive, arrival):
                del self._early[index]
                address = 0 if arrival.data is None else arrival.data.data_ptr()
                return self._deliver(receive, arrival, address)
        self._posted.append(receive)

    def _read(self, peer: int, link: Link) -> bool:
        message = _core.link_peek(link.core)
        if message is None:
            return False
        slot, length, kind, tag, nbytes, offer = message
        state = self._peers[peer]
        if kind == _CLAIM and offer in state.offered:
            state.flowing.append((offer, state.offered.pop(offer)))
        elif kind == _PIECE and offer in state.incoming:
            receive = state.incoming[offer]
            if receive.moved + length > receive.nbytes:
                raise ConnectionError(f"{link.peer} sent more than it offered")
            self._copy(
                receive.address + receive.moved, slot, length, receive.on_device or link.direct
            )
            self._count(receive, link, length)
            if receive.moved == receive.nbytes:
                self._finish(receive)
        elif kind == _OFFER:
            self._arrive(_Arrival(peer, link, tag, nbytes, offer), slot)
        elif kind == _WHOLE:
            self._arrive(_Arrival(peer, link, tag, length), slot)
        _core.link_release(link.core)
        return True

    def _arrive(self, arrival: _Arrival, slot: int) -> None:
        link = arrival.link
        for receive in self._posted:
            if _matches(receive, arrival):
                self._posted.remove(receive)
                return self._deliver(receive, arrival, slot)
        if arrival.offer is None:
            # From this stream's own pool, where no kernel of the caller's is still at work.
            with self._stream.current() if self._stream else nullcontext():
                place = self.backend.device if link.direct else "cpu"
                arrival.data = torch.empty(arrival.nbytes, dtype=torch.uint8, device=place)
            self._copy(arrival.data.data_ptr(), slot, arrival.nbytes, link.direct)
        self._early.append(arrival)

    def _deliver(self, receive: Transfer, arrival: _Arrival, address: int) -> None:
        if arrival.nbytes != receive.nbytes:
            self.health.fail(
                MismatchError,
                f"{self._cards[arrival.peer]} sent {arrival.nbytes} bytes with tag {arrival.tag}, "
                f"but {self.health.me} receives {receive.nbytes}",
            )
            raise self.health.error()
        receive.peer = receive.source = arrival.peer
        if arrival.offer is not None:
            self._peers[arrival.peer].incoming[arrival.offer] = receive
            self._peers[arrival.peer].claims.append(arrival.offer)
            return
        self._copy(
            receive.address, address, arrival.nbytes, receive.on_device or arrival.link.direct
        )
        self._count(receive, arrival.link, arrival.nbytes)
        self._finish(receive)

    def _write(self, peer: int, link: Link) -> bool:
        state, slot = self._peers[peer], _core.link_room(link.core)
        if slot is None:
            return False
        if state.claims:
            _core.link_publish(link.core, 0, _CLAIM, 0, 0, state.claims.popleft())
            return True
        if state.unsent and state.unsent[0].ready():
            send, kind, offer = state.unsent.popleft(), _WHOLE, next(self._offers)
            if send.nbytes > min(_EAGER_BYTES, link.slot_bytes):
                state.offered[offer] = send
                _core.link_publish(link.core, 0, _OFFER, send.tag, send.nbytes, offer)
                return True
        elif state.flowing:
            (offer, send), kind = state.flowing[0], _PIECE
        else:
            return False
        length = min(link.slot_bytes, send.nbytes - send.moved)
        self._copy(slot, send.address + send.moved, length, send.on_device or link.direct)
        _core.link_publish(link.core, length, kind, send.tag, send.nbytes, offer)
        self._count(send, link, length)
        if send.moved == send.nbytes:
            self._finish(send)
        return True

    def _count(self, transfer: Transfer, link: Link, length: int) -> None:
        transfer.moved += length
        sent, received = (length, 0) if transfer.sends else (0, length)
        tally = tally_of_transfer(link, self.health.me.domain, sent, received)
        self._counters.add(tally, transfer.on_device)

    def _copy(self, target: int, source: int, nbytes: int, by_device: bool) -> None:
        if nbytes and by_device and self._stream:
            self._stream.copy(target, source, nbytes)
            self._stream.synchronize()
        elif nbytes:
            ctypes.memmove(target, source, nbytes)

    def _give_up_on(self, left: set[int], open_to: set[int]) -> None:
        gone = {peer for peer, card in enumerate(self._cards) if card.rank in left}
        for transfer in list(self._outstanding):
            if transfer.sends or transfer.peer is not None:
                # A rank that has left still delivers what it had begun to send.
                hopeless = transfer.peer in (gone if transfer.sends else gone - open_to)
            else:
                hopeless = len(gone - open_to) == len(self._cards) - 1
            if hopeless and transfer not in self._unready:
                cause = f"it waits for {self.describe(transfer)}, but that rank has left the group"
                self._finish(transfer, self.health.local_error(PeerError, cause))

    def _finish(self, transfer: Transfer, error: HetcclError | None = None) -> None:
        del self._outstanding[transfer]
        if transfer.peer is not None:
            state = self._peers[transfer.peer]
            state.flowing = deque(entry for entry in state.flowing if entry[1] is not transfer)
            state.incoming = {k: t for k, t in state.incoming.items() if t is not transfer}
            if error:
                state.offered = {k: t for k, t in state.offered.items() if t is not transfer}
                state.unsent = deque(t for t in state.unsent if t is not transfer)
        if error:
            self._unready = deque(t for t in self._unready if t is not transfer)
            self._posted = [t for t in self._posted if t is not transfer]
        transfer.error, transfer.done = error, True
        if self._stream:
            host_driven.leave()
        # Another thread may be waiting for this one.
        _core.guard_ring(self.health.guard)


def _matches(receive: Transfer, arrival: _Arrival) -> bool:
    return receive.tag == arrival.tag and receive.peer in (None, arrival.peer)
