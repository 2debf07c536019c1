"""The messages on send/receive links, and how they are matched. Nothing here waits for a peer.

A short message is sent whole at once, and the receiver keeps a copy if no receive matches it yet.
For a long message the sender first sends an offer. The receiver answers with a claim once a receive
matches, and only then does the data flow, in pieces. So a long message blocks no other tag, and
needs no buffer.
"""

from __future__ import annotations

import ctypes
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import _core
from ..device.contract import Stream
from ..device.memory import Place
from ..errors import MismatchError
from ..fault.health import Health
from ..link.link import Link
from ..link.stats import Stats, tally_of_transfer
from ..planner.topology import RING_SLOTS
from .transfer import Transfer

# The kinds of message.
_WHOLE, _OFFER, _CLAIM, _PIECE = *range(_core.PIECE), _core.PIECE
_EAGER_BYTES = 64 << 10
_NOWHERE = Place(0)


@dataclass
class _Arrival:
    """A short message, or the offer of a long one, that has come from `peer`."""

    peer: int
    link: Link | None  # None if this rank sent to itself
    tag: int
    nbytes: int
    offer: int | None = None
    data: Tensor | None = None
    place: Place = _NOWHERE

    def matches(self, receive: Transfer) -> bool:
        return receive.tag == self.tag and receive.peer in (None, self.peer)


@dataclass
class _Peer:
    """The state of this rank's transfers with one peer."""

    unsent: deque[Transfer] = field(default_factory=deque)
    # Long transfers, by the number of their offer: sends that await a claim, sends that have been
    # claimed, and receives that have claimed an offer.
    offered: dict[int, Transfer] = field(default_factory=dict)
    flowing: dict[int, Transfer] = field(default_factory=dict)
    incoming: dict[int, Transfer] = field(default_factory=dict)
    claims: deque[int] = field(default_factory=deque)
    posted_sends: int = 0
    arrivals: int = 0


def _take_ready(queue: deque[Transfer]) -> Transfer | None:
    """Removes and returns the first transfer whose tensor is ready on the caller's stream.

    A transfer may overtake earlier ones, unless they have the same tag and may have the same peer.
    """
    held: set[tuple[int | None, int]] = set()
    for transfer in queue:
        peer, tag = transfer.peer, transfer.tag
        behind = any(tag == other and (None in (peer, to) or peer == to) for to, other in held)
        if not behind and transfer.ready():
            queue.remove(transfer)
            return transfer
        held.add((peer, tag))
    return None


class Protocol:
    """Matches one group's sends with its receives, and copies their data to and from slots.

    It calls `completed` for each transfer that ends. The caller must hold a lock around every
    method.
    """

    def __init__(
        self,
        stream: Stream | None,
        device: torch.device,
        rank: int,
        health: Health,
        stats: Stats,
        completed: Callable[[Transfer], None],
    ) -> None:
        self._stream, self._device, self._rank, self._health = stream, device, rank, health
        self._stats, self._completed = stats, completed
        self._peers: dict[int, _Peer] = defaultdict(_Peer)
        # Receives wait in `_unready` for the caller's stream, and then in `_posted` for a message.
        # Messages that no receive matches yet wait in `_early`.
        self._unready: deque[Transfer] = deque()
        self._posted: list[Transfer] = []
        self._early: list[_Arrival] = []
        self._offers = itertools.count()

    def post(self, transfer: Transfer) -> None:
        if transfer.sends and transfer.peer is not None:
            self._peers[transfer.peer].unsent.append(transfer)
            self._peers[transfer.peer].posted_sends += 1
        else:
            self._unready.append(transfer)

    def cancel(self, transfer: Transfer) -> None:
        state = _Peer() if transfer.peer is None else self._peers[transfer.peer]
        for queue in (self._unready, self._posted, state.unsent):
            if transfer in queue:
                queue.remove(transfer)
        for table in (state.offered, state.flowing, state.incoming):
            for offer in [offer for offer, entry in table.items() if entry is transfer]:
                del table[offer]

    def posted_sends(self) -> dict[int, int]:
        return {peer: state.posted_sends for peer, state in self._peers.items()}

    def arrivals(self, peer: int) -> int:
        return self._peers[peer].arrivals

    def is_unmatched(self, receive: Transfer) -> bool:
        return receive in self._posted

    def waits_for_a_stream(self) -> bool:
        """Whether a transfer awaits the caller's stream, which must be polled to see it arrive."""
        queues = self._unready, *(state.unsent for state in self._peers.values())
        return any(transfer.on_device for queue in queues for transfer in queue)

    def advance(self, links: dict[int, Link]) -> bool:
        """Makes one bounded pass over all transfers, and returns whether anything moved."""
        moved = False
        while receive := _take_ready(self._unready):
            self._admit(receive)
        while send := _take_ready(self._peers[self._rank].unsent):
            moved = True
            self._arrive(_Arrival(self._rank, None, send.tag, send.nbytes), send.rest())
            self._completed(send)
        for peer, link in links.items():
            state = self._peers[peer]
            flows = (state.flowing or state.incoming) and not (state.claims or link.direct)
            by_core = bool(flows) and self._move_pieces(state, link)
            moved |= by_core
            # The core moves pieces faster than this loop does, so return to it after one turn.
            for _ in range(1 if by_core else RING_SLOTS):
                read, wrote = self._read(peer, link), self._write(peer, link)
                moved |= read or wrote
                if not (read or wrote):
                    break
        return moved

    def _move_pieces(self, state: _Peer, link: Link) -> bool:
        """Has the core move pieces of the oldest send and receive, if they are in host memory."""
        tables = state.flowing, state.incoming
        sides = []
        for table in tables:
            offer, transfer = next(iter(table.items()), (0, None))
            if transfer and not transfer.on_device:
                left = transfer.nbytes - transfer.moved
                sides.append((offer, transfer.rest().address, left, transfer.nbytes))
            else:
                sides.append((0, 0, 0, 0))
        if not any(left for _, _, left, _ in sides):
            return False
        lengths = _core.link_move_pieces(link.core, *sides)
        for table, (offer, *_), length in zip(tables, sides, lengths, strict=True):
            if length and self._count(table[offer], link, length):
                self._completed(table.pop(offer))
        return any(lengths)

    def _admit(self, receive: Transfer) -> None:
        """Matches a receive with a message that came early, or else posts it to wait for one."""
        for index, arrival in enumerate(self._early):
            if arrival.matches(receive):
                del self._early[index]
                return self._deliver(receive, arrival, arrival.place)
        self._posted.append(receive)

    def _read(self, peer: int, link: Link) -> bool:
        message = _core.link_peek(link.core)
        if message is None:
            return False
        address, length, kind, tag, nbytes, offer = message
        state, slot = self._peers[peer], Place(address, link.rx.base)
        if kind == _CLAIM and offer in state.offered:
            state.flowing[offer] = state.offered.pop(offer)
        elif kind == _PIECE and offer in state.incoming:
            if self._take(state.incoming[offer], link, slot, length):
                self._completed(state.incoming.pop(offer))
        elif kind == _OFFER:
            self._arrive(_Arrival(peer, link, tag, nbytes, offer), slot)
        elif kind == _WHOLE:
            self._arrive(_Arrival(peer, link, tag, length), slot)
        _core.link_release(link.core)
        return True

    def _arrive(self, arrival: _Arrival, slot: Place) -> None:
        """Matches a message with a posted receive, or else keeps it for a later one."""
        self._peers[arrival.peer].arrivals += 1
        for receive in self._posted:
            if arrival.matches(receive):
                self._posted.remove(receive)
                return self._deliver(receive, arrival, slot)
        if arrival.offer is None:
            direct = slot.base is not None
            # Allocate on hetccl's own stream. Memory from the caller's stream could still be in use
            # by one of the caller's kernels.
            with self._stream.current() if self._stream else nullcontext():
                device = self._device if direct else "cpu"
                arrival.data = torch.empty(arrival.nbytes, dtype=torch.uint8, device=device)
            arrival.place = Place(arrival.data.data_ptr(), arrival.data if direct else None)
            self._copy(arrival.place, slot, arrival.nbytes)
        self._early.append(arrival)

    def _deliver(self, receive: Transfer, arrival: _Arrival, source: Place) -> None:
        """Completes a receive from a short message, or claims the offer of a long one."""
        if arrival.nbytes != receive.nbytes:
            sender = arrival.link.peer if arrival.link else self._health.me
            self._health.fail(
                MismatchError,
                f"{sender} sent {arrival.nbytes} bytes with tag {arrival.tag}, "
                f"but {self._health.me} receives {receive.nbytes}",
                {sender.rank, self._health.me.rank},
            )
            raise self._health.error()
        receive.peer = arrival.peer
        if arrival.offer is None:
            self._copy(receive.rest(), source, arrival.nbytes)
            if arrival.link:
                self._count(receive, arrival.link, arrival.nbytes)
            self._completed(receive)
        else:
            self._peers[arrival.peer].incoming[arrival.offer] = receive
            self._peers[arrival.peer].claims.append(arrival.offer)

    def _take(self, receive: Transfer, link: Link, source: Place, length: int) -> bool:
        if receive.moved + length > receive.nbytes:
            raise ConnectionError(f"{link.peer} sent more than it offered")
        self._copy(receive.rest(), source, length)
        return self._count(receive, link, length)

    def _write(self, peer: int, link: Link) -> bool:
        """Sends one message if a slot is free: a claim, else a new send, else a piece."""
        state, slot = self._peers[peer], _core.link_room(link.core)
        if slot is None:
            return False
        if state.claims:
            _core.link_publish(link.core, 0, _CLAIM, 0, 0, state.claims.popleft())
            return True
        if send := _take_ready(state.unsent):
            kind, offer = _WHOLE, next(self._offers)
            if send.nbytes > min(_EAGER_BYTES, link.slot_bytes):
                state.offered[offer] = send
                _core.link_publish(link.core, 0, _OFFER, send.tag, send.nbytes, offer)
                return True
        elif state.flowing:
            (offer, send), kind = next(iter(state.flowing.items())), _PIECE
        else:
            return False
        length = min(link.slot_bytes, send.nbytes - send.moved)
        self._copy(Place(slot, link.tx.base), send.rest(), length)
        _core.link_publish(link.core, length, kind, send.tag, send.nbytes, offer)
        if self._count(send, link, length):
            state.flowing.pop(offer, None)
            self._completed(send)
        return True

    def _count(self, transfer: Transfer, link: Link, length: int) -> bool:
        """Counts `length` bytes as moved, and returns whether the transfer is now complete."""
        transfer.moved += length
        sent, received = (length, 0) if transfer.sends else (0, length)
        tally = tally_of_transfer(link, self._health.me.domain, sent, received)
        self._stats.add(tally, transfer.on_device)
        return transfer.moved == transfer.nbytes

    def _copy(self, target: Place, source: Place, nbytes: int) -> None:
        by_device = target.base is not None or source.base is not None
        if nbytes and by_device and self._stream:
            self._stream.copy(target, source, nbytes)
            self._stream.synchronize()
        elif nbytes:
            ctypes.memmove(target.address, source.address, nbytes)
