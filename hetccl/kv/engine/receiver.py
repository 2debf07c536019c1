"""The receiving end of a session. Only this end ever writes to its own cache.

So once it has dropped a read, nothing that the peer does, however late, can reach those blocks.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ... import _core
from ...bootstrap.connection import Message
from ...bootstrap.redial_threads import on_new_thread
from ...common.worker import Worker
from ...device.memory import Place
from ...link.ledger import count_in_place
from ...planner.topology import Lane
from .copiers import Table
from .handshake import Greeter, Peer
from .loop import Loop
from .plans import Plan
from .session import IDLE_SECONDS, Session
from .transfers import are_below, cells_of

# A copy on the CPU takes the endpoint's thread, which sees to other work after this many bytes.
_HOST_TURN_BYTES, _DEVICE_TURN_BYTES = 32 << 20, 4 << 30
# One message names all the reads that a turn has copied, so their number has a limit too.
_TURN_READS = 1000
# A refusal and a wrong secret are other subclasses of ConnectionError.
_HANG_UPS = ConnectionError, ConnectionResetError, BrokenPipeError


@dataclass(eq=False)
class Read:
    """Tokens that are on their way from one peer. `on_end` gets the error, or None."""

    plan: Plan
    blocks: Table
    tokens: range
    on_end: Callable[[str | None], None]
    # Whether this end copies straight from the peer's cache, and that cache's blocks if so.
    is_direct: bool = False
    peers_blocks: Table | None = None
    number: int = 0
    asked_at: float = field(default_factory=time.monotonic)
    # The bytes of the wire whose copies have yet to be queued, or None until the peer has agreed.
    rest: range | None = None
    # Whether the peer has said that its blocks were unchanged until they had been copied.
    is_confirmed: bool = False

    @property
    def stop(self) -> int:
        """The token up to which the queued copies leave the right KV."""
        if self.rest is None or (self.is_direct and not self.is_confirmed):
            return self.tokens.start
        wire = self.plan.wire
        whole = self.rest.start // wire.cell_bytes * wire.cell_tokens
        return max(self.tokens.start, min(whole, self.tokens.stop))


class Receiver(Session):
    """A session that this endpoint has dialed."""

    def __init__(self, loop: Loop, closer: Worker, greeter: Greeter, address: str) -> None:
        super().__init__(loop, closer, "a KV endpoint")
        self._greeter, self._reads, self._numbers = greeter, dict[int, Read](), itertools.count(1)
        self._direct: deque[Read] = deque()
        self._has_asked_for_link, self._data_at = False, 0.0
        # Whether the peer took a dial and then hung up, as it does if its own timeout is shorter.
        self.was_hung_up_on = False
        try:
            contact = greeter.addressing.contact_at(address)
        except ValueError as error:
            self.error = str(error)
            return
        self.name = greeter.addressing.name_of(contact)

        def dial() -> None:
            peer = greeter.dial(contact, self._check)
            if not loop.post(partial(self.attach, peer)):
                peer.resources.close()

        self._aside(dial)

    def ask(self, read: Read, kind: str, **fields: Any) -> None:
        """Sends the request for a read, or raises ValueError if that is too long."""
        read.number, tokens = next(self._numbers), read.tokens
        self.send(kind, number=read.number, start=tokens.start, stop=tokens.stop, **fields)
        self._reads[read.number] = read

    def drop(self, read: Read) -> None:
        """Gives a read up, if it is still under way. Its `on_end` is not called."""
        if self._reads.pop(read.number, None):
            self.send("drop", number=read.number)

    def expire(self, now: float) -> None:
        timeout = self.loop.timeout
        for read in list(self._reads.values()):
            since = read.asked_at if read.rest is None else max(read.asked_at, self._data_at)
            if now - since <= timeout or read.number not in self._reads:
                continue
            if self.heard_at < read.asked_at:
                return self.close(f"{self.name} has not answered for {timeout:g} s")
            lack = "made no such offer" if read.rest is None else "sent no KV"
            self.drop(read)
            read.on_end(f"{self.name} {lack} in {timeout:g} s")
        if not self._reads and now - self.used_at > IDLE_SECONDS:
            self.close(f"{self.name} was not in use")

    def _check(self) -> None:
        if self.error or self.loop.stopped:
            raise ValueError("its session has ended")

    def _aside(self, connect: Callable[[], object]) -> None:
        """Runs a step that waits for the peer on a thread of its own."""

        def run() -> None:
            try:
                self._greeter.enter_thread()
                connect()
            except Exception as error:
                self.was_hung_up_on = type(error) in _HANG_UPS
                cause = error.__cause__ if isinstance(error, TimeoutError) else None
                self.loop.post(
                    partial(self.close, f"cannot connect to {self.name}: {cause or error}")
                )

        on_new_thread("hetccl-kv-dial", run)

    def _on_message(self, peer: Peer, message: Message) -> None:
        kind = message["type"]
        numbers = message["numbers"] if kind == "held" else [message["number"]]
        for read in filter(None, map(self._reads.get, numbers)):
            if kind == "granted":
                self._on_grant(peer, read, message)
            elif kind == "held":
                read.is_confirmed = True
                self._end(read, None)
            elif kind == "failed":
                self._end(read, f"{self.name}: {message['error']}")

    def _on_grant(self, peer: Peer, read: Read, message: Message) -> None:
        read.tokens = range(read.tokens.start, min(read.tokens.stop, message["stop"]))
        span, self._data_at = read.plan.wire.span_of(read.tokens), time.monotonic()
        read.rest = range(read.rest.start if read.rest is not None else span.start, span.stop)
        if not read.rest:
            self._end(read, None)
        elif read.is_direct:
            blocks = np.frombuffer(bytes.fromhex(message["blocks"]), np.int64)
            needed = cells_of(read.tokens, peer.geometry.block_tokens).stop
            used = blocks[read.tokens.start // peer.geometry.block_tokens : needed]
            if len(blocks) < needed or not are_below(used, peer.geometry.blocks):
                raise ValueError("it named blocks that its cache does not have")
            read.peers_blocks = self.loop.copier.table(blocks)
            self._direct.append(read)
        elif not self._has_asked_for_link:
            self._has_asked_for_link = True
            self._aside(partial(peer.links.get, 1, Lane.P2P))

    def _move(self, peer: Peer) -> bool:
        return self._read_directly(peer) | self._take_slots(peer)

    def _read_directly(self, peer: Peer) -> bool:
        """Queues a turn's bytes, of as many reads as that takes."""
        if not (self._direct and peer.access):
            return False
        pid, copied = peer.access.pid, list[int]()
        left = _HOST_TURN_BYTES if pid else _DEVICE_TURN_BYTES
        while self._direct and left > 0 and len(copied) < _TURN_READS:
            if (read := self._direct[0]).number in self._reads:
                left -= self._read_part(peer, read, left, pid)
                if read.rest:
                    break
                copied.append(read.number)
            self._direct.popleft()
        if copied:
            self._after(partial(self.send, "copied", numbers=copied))
        return True

    def _read_part(self, peer: Peer, read: Read, most: int, pid: int) -> int:
        """Queues the copy of a read's next bytes, at least one piece, and returns how many."""
        assert read.rest and read.peers_blocks
        span = read.plan.wire.first_part(read.rest, max(most, read.plan.wire.largest_piece))
        self.loop.copier.read(read.plan, read.peers_blocks, read.blocks, read.tokens, span, pid)
        self._note_copy(read, span)
        self.loop.counts["bytes_read_in_place"] += len(span)
        count_in_place(peer.info, "bytes_received", len(span))
        return len(span)

    def _take_slots(self, peer: Peer) -> bool:
        if not (link := peer.link):
            return False
        before = self._ahead
        while found := _core.link_peek_ahead(link.core, self._ahead):
            address, length, number, offset = found
            if read := self._reads.get(number):
                if read.rest is None:
                    break  # The link has overtaken the line.
                span = range(offset, offset + length)
                if read.is_direct or offset != read.rest.start or span.stop > read.rest.stop:
                    raise ValueError(f"it sent the bytes {span} in place of {read.rest}")
                slot = Place(address, link.rx.base)
                self.loop.copier.scatter(read.plan, read.blocks, read.tokens, span, slot)
                self._note_copy(read, span)
                if peer.health.me.device and not link.direct:
                    self.loop.counts["host_staged_bytes"] += length
                if not read.rest:
                    self._end(read, None)
            self._ahead += 1
            self._after(partial(self._release, link.core))
        if not (found or self._ahead):
            self.loop.receiving.append(link.core)
        return self._ahead > before

    def _note_copy(self, read: Read, span: range) -> None:
        assert read.rest
        read.rest = range(span.stop, read.rest.stop)
        self.heard_at = self._data_at = time.monotonic()
        self.loop.counts["bytes_received"] += len(span)

    def _release(self, link: _core.Link) -> None:
        self._ahead -= 1
        _core.link_release(link)

    def _end(self, read: Read, error: str | None) -> None:
        if self._reads.pop(read.number, None):
            read.on_end(error)

    def _abandon(self, reason: str) -> None:
        for read in list(self._reads.values()):
            self._end(read, reason)


class Receivers(dict[str, Receiver]):
    """An endpoint's receivers, by their peers' addresses. A lost peer is dialed at its next use."""

    def __init__(self, loop: Loop, closer: Worker, greeter: Greeter) -> None:
        self._new = partial(Receiver, loop, closer, greeter)

    def at(self, address: str) -> Receiver:
        if address not in self or self[address].error:
            self[address] = self._new(address)
        # A fetch may have to wait for its other sources, and this one must not close meanwhile.
        self[address].used_at = time.monotonic()
        return self[address]

    def advance(self) -> bool:
        return sum(receiver.advance() for receiver in list(self.values())) > 0

    def expire(self, now: float) -> None:
        for address, receiver in list(self.items()):
            receiver.expire(now)
            if receiver.error and self.get(address) is receiver:
                del self[address]

    def close(self, reason: str) -> None:
        for receiver in list(self.values()):
            receiver.close(reason)
