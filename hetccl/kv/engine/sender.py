"""The sending end of a session, which serves a peer from this endpoint's offers and its store."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain

from ... import _core
from ...bootstrap.connection import Message
from ...common.log import log
from ...common.worker import Worker
from ...device.memory import Place
from ...link.ledger import count_in_place
from ...link.link import Link
from .copiers import Table
from .geometry import Geometry, Piece
from .handshake import SLOT_BYTES, Peer
from .leases import Lease, Leases
from .loop import Loop
from .plans import Plan, Route
from .session import IDLE_SECONDS, Session
from .staging import Staging, StoredForm, key_from_json
from .store_reads import StoreRead, StoreReads
from .transfers import cells_of

# No read has this number, so the receiver ignores a message that has it.
_VOID = 0


class _Stream(ABC):
    """The answer to one of the peer's reads."""

    def __init__(self, sender: Sender, request: Message) -> None:
        self._sender, self._copier, self.number = sender, sender.loop.copier, request["number"]
        self._tokens = range(request["start"], request["stop"])

    @property
    @abstractmethod
    def is_ready(self) -> bool:
        """Whether it has KV for a slot."""

    @abstractmethod
    def fill(self, slot: Place, nbytes: int) -> range:
        """Queues the copy of its next bytes of the wire, and returns those."""

    @abstractmethod
    def may_send(self, span: range) -> bool:
        """Called once that copy has completed. Returns whether the slot holds the right KV."""

    def end(self) -> None:
        self._sender.streams.pop(self.number, None)

    def fail(self, reason: str) -> None:
        self.end()
        self._sender.send("failed", number=self.number, error=reason)


class _OfferStream(_Stream):
    """Tokens of an offer. It sends nothing if the peer reads them from the cache by itself."""

    def __init__(self, sender: Sender, request: Message, plan: Plan, leases: Leases) -> None:
        super().__init__(sender, request)
        self.name, self._is_direct = request["name"], request["is_direct"]
        self._plan, self._leases, self._rest = plan, leases, range(0)
        self._lease: Lease | None = None
        self._blocks: Table | None = None

    def grant(self, lease: Lease) -> None:
        offered, wanted = lease.task.tokens, self._tokens
        if not offered.start <= wanted.start < offered.stop:
            return self.fail(f"the offer has the tokens {offered}, and not token {wanted.start}")
        self._lease, self._tokens = lease, range(wanted.start, min(wanted.stop, offered.stop))
        lease.readers.add(self)
        blocks = None
        if self._is_direct:
            # A neighbour has this host's byte order, and JSON is slow to parse a list of numbers.
            needed = cells_of(self._tokens, self._plan.source_tokens).stop
            blocks = lease.task.blocks[:needed].tobytes().hex()
        else:
            self._rest, self._blocks = self._plan.wire.span_of(self._tokens), lease.blocks
        self._sender.send("granted", number=self.number, stop=self._tokens.stop, blocks=blocks)
        if 0 < len(self._rest) <= SLOT_BYTES:
            self._sender.short_streams.append(self)

    @property
    def is_intact(self) -> bool:
        """Whether its lease has lasted until now. One that has gone will fail the stream."""
        return bool(self._lease and self._lease.is_intact)

    @property
    def nbytes(self) -> int:
        return len(self._plan.wire.span_of(self._tokens))

    @property
    def is_ready(self) -> bool:
        return bool(self._rest)

    def fill(self, slot: Place, nbytes: int) -> range:
        assert self._blocks
        span = self._plan.wire.first_part(self._rest, nbytes)
        self._copier.gather(self._plan, self._blocks, self._tokens, span, slot)
        self._rest = range(span.stop, self._rest.stop)
        return span

    def may_send(self, span: range) -> bool:
        if not self.is_intact:
            return False
        if span.stop == self._rest.stop:
            self.end()
        return True

    def end(self) -> None:
        super().end()
        self._leases.withdraw(self.name, self)


class _StoreStream(_Stream):
    """Blocks that this endpoint reads from its store, in the form in which the peer loads them."""

    def __init__(
        self, sender: Sender, request: Message, reads: StoreReads, staging: Staging
    ) -> None:
        super().__init__(sender, request)
        self._wire, keys = staging.form.wire, list(map(key_from_json, request["keys"]))
        cells = cells_of(self._tokens, self._wire.cell_tokens)
        self._read = reads.add(StoreRead(staging, keys, cells, self._on_shortfall))
        sender.send("granted", number=self.number, stop=self._tokens.stop)

    @property
    def is_ready(self) -> bool:
        return bool(self._read.chunks)

    def fill(self, slot: Place, nbytes: int) -> range:
        span = self._wire.first_part(self._read.chunks[0].span, nbytes)
        self._read.take(span, lambda source: self._copier.copy(slot, source, len(span)))
        if self._read.is_over:
            self.end()
        return span

    def may_send(self, span: range) -> bool:
        return True

    def end(self) -> None:
        super().end()
        self._read.close()

    def _on_shortfall(self, reason: str) -> None:
        stop = max(self._tokens.start, self._read.cells.stop * self._wire.cell_tokens)
        self._sender.send("granted", number=self.number, stop=stop)
        if self._read.is_over:
            self.end()


class Sender(Session):
    """A session that a peer has dialed."""

    def __init__(self, senders: Senders, closer: Worker, name: str) -> None:
        super().__init__(senders.loop, closer, name)
        self._senders, self.streams = senders, dict[int, _Stream]()
        # The streams that need about one slot. They do not wait behind longer ones.
        self.short_streams: deque[_Stream] = deque()
        self._plans: dict[int, Plan] = {}
        self._staging: Staging | None = None
        # Since when KV has been waiting for a slot.
        self._stalled_at: float | None = None

    def expire(self, now: float) -> None:
        if self._stalled_at and now - self._stalled_at > self.loop.timeout:
            self.close(f"{self.name} has taken no KV for {self.loop.timeout:g} s")
        elif now - self.used_at > 2 * IDLE_SECONDS + self.loop.timeout:
            self.close(f"{self.name} was not in use")

    def _on_message(self, peer: Peer, message: Message) -> None:
        kind, leases = message["type"], self._senders.leases
        if kind == "select":
            pieces = tuple(Piece(*each) for each in message["pieces"])
            route = Route.between(self._senders.geometry, peer.geometry, pieces)
            self._plans[message["route"]] = route.gather
        elif kind == "read":
            read = _OfferStream(self, message, self._plans[message["route"]], leases)
            self.streams[read.number] = read
            if not leases.request(read.name, read):
                self.send("waits", number=read.number)
        elif kind == "forward":
            self._forward(peer, message)
        elif kind == "release":
            leases.release(message["name"], peer.geometry.worker, peer.geometry.workers)
        elif kind == "copied":
            self._confirm(peer, message["numbers"])
        elif stream := self.streams.get(message["number"]):
            stream.end()

    def _confirm(self, peer: Peer, numbers: list[int]) -> None:
        """Tells a peer which of the reads that it has copied had their leases throughout."""
        streams = map(self.streams.get, numbers)
        held = [each for each in streams if isinstance(each, _OfferStream) and each.is_intact]
        self.send("held", numbers=[stream.number for stream in held])
        self.loop.counts["bytes_sent"] += (nbytes := sum(stream.nbytes for stream in held))
        count_in_place(peer.info, "bytes_sent", nbytes)
        for stream in held:
            stream.end()

    def _forward(self, peer: Peer, request: Message) -> None:
        reads = self._senders.reads
        if not reads or reads.store.fingerprint != request["fingerprint"]:
            problem = "its store is for another model or layout" if reads else "it has no store"
            return self.send("failed", number=request["number"], error=problem)
        if not self._staging:
            # Each peer has staging of its own, so that a frozen one holds up no other.
            form = StoredForm(reads.store, peer.geometry, tuple(request["shard"]))
            self._staging = Staging(form, self.loop.copier)
            peer.resources.callback(self._staging.close)
        self.streams[request["number"]] = _StoreStream(self, request, reads, self._staging)

    def _move(self, peer: Peer) -> bool:
        link, before = peer.link, self._ahead
        while stream := self._next_stream():
            if not (link and (address := _core.link_room_ahead(link.core, self._ahead))):
                break
            span = stream.fill(Place(address, link.tx.base), link.slot_bytes)
            self._ahead += 1
            self._after(partial(self._publish, peer, link, stream, span))
        if stream and link and not self._ahead:
            self.loop.sending.append(link.core)
        is_stalled = stream and not self._ahead
        self._stalled_at = (self._stalled_at or time.monotonic()) if is_stalled else None
        return self._ahead > before

    def _next_stream(self) -> _Stream | None:
        short = self.short_streams
        while short and not (short[0].is_ready and short[0].number in self.streams):
            short.popleft()
        return next((each for each in chain(short, self.streams.values()) if each.is_ready), None)

    def _publish(self, peer: Peer, link: Link, stream: _Stream, span: range) -> None:
        self._ahead -= 1
        number = stream.number if stream.may_send(span) else _VOID
        _core.link_publish(link.core, len(span), 0, number, span.start, 0)
        self.loop.counts["bytes_sent"] += len(span)
        if peer.health.me.device and not link.direct and isinstance(stream, _OfferStream):
            self.loop.counts["host_staged_bytes"] += len(span)

    def _abandon(self, reason: str) -> None:
        if self._stalled_at and not self.loop.stopped:
            log.warning("hetccl: %s could not send KV: %s", self.loop.who, reason)
        for stream in list(self.streams.values()):
            stream.end()
        self.short_streams.clear()


class Senders(list[Sender]):
    """An endpoint's senders, and what they serve."""

    def __init__(
        self,
        loop: Loop,
        closer: Worker,
        geometry: Geometry,
        leases: Leases,
        reads: StoreReads | None,
    ) -> None:
        self.loop, self.geometry, self.leases, self.reads = loop, geometry, leases, reads
        self._new: Callable[[str], Sender] = partial(Sender, self, closer)

    def add(self, peer: Peer) -> None:
        self.append(sender := self._new(peer.name))
        sender.attach(peer)

    def advance(self) -> bool:
        return sum(sender.advance() for sender in self) > 0

    def expire(self, now: float) -> None:
        for sender in self:
            sender.expire(now)
        self[:] = [sender for sender in self if not sender.error]

    def close(self, reason: str) -> None:
        for sender in self:
            sender.close(reason)
