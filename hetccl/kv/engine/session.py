"""A session: what an endpoint's thread keeps for one peer, from their handshake until either ends.

KV flows one way in a session. Two endpoints that fetch from each other have two.

    The receiver sends                            The sender answers
    select   pieces, for a route's number
    read     tokens of an offer, by a route       waits, granted or failed
    forward  tokens from the sender's store       granted, and again if the store has fewer
    copied   some reads, from the sender's cache  held, for each whose lease lasted; or failed
    drop     it wants no more of a read
    release  it has finished with an offer

These travel on a line, or between neighbours on a shortcut. KV that is not read straight from the
cache travels on a link.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...bootstrap.connection import MAX_MESSAGE_BYTES, Message, encode, take_message
from ...common.log import log
from ...common.worker import Worker
from ...errors import HetcclError
from ...planner.topology import Lane
from .handshake import Peer
from .loop import Loop
from .shortcut import Shortcut

# A receiver closes a session that has been unused for this long. The sender waits twice as long, so
# only the sessions of peers that have vanished end there first.
IDLE_SECONDS = 600.0


class Session(ABC):
    """Any error in a session ends that session, and leaves the endpoint's others alone."""

    def __init__(self, loop: Loop, closer: Worker, name: str) -> None:
        """`closer` frees a closed session's memory, which may wait for the device or the peer."""
        self.loop, self._closer, self.name = loop, closer, name
        self.peer: Peer | None = None
        self.error: str | None = None
        # When the peer last sent anything, and when a message or some KV last went either way.
        self.heard_at, self.used_at = 0.0, time.monotonic()
        # How many of the link's slots have copies queued, and have not yet been handed over.
        self._ahead = 0
        self._inbox, self._unsent, self._has_news = bytearray(), bytearray(), False
        self._shortcut: Shortcut | None = None

    def attach(self, peer: Peer) -> None:
        if self.error:
            return self._closer.submit(peer.resources.close, _warn_of)
        self.peer, self._has_news = peer, True
        if link := peer.link_on(Lane.CONTROL):
            self._shortcut = Shortcut(link, self.loop)
        peer.links.on_new_link = lambda _: self.loop.wake()
        peer.connection.socket.listen(self._note_news)

    def send(self, kind: str, **fields: Any) -> None:
        """Queues a message for the end of this turn. Raises ValueError if it is too long."""
        message = encode({"type": kind, **fields})
        if len(message) > MAX_MESSAGE_BYTES:
            raise ValueError(f"the request takes {len(message)} bytes to describe; shorten it")
        if not self._unsent:
            self.loop.wake()
        self._unsent += message

    def advance(self) -> bool:
        if self.error or not self.peer:
            return False
        try:
            has_moved = self._take_messages(self.peer) | self._move(self.peer)
            if self._shortcut:
                has_moved |= self._shortcut.put(self._unsent)
            elif self._unsent:
                self.peer.connection.socket.sendall(bytes(self._unsent))
                self._unsent.clear()
                has_moved = True
            if self.peer.health.failure:
                raise ConnectionError(self.peer.health.failure.cause)
        except (OSError, HetcclError, ValueError, LookupError, TypeError) as error:
            self.close(f"{self.name} was lost: {error}")
            return True
        if has_moved:
            self.used_at = time.monotonic()
        return has_moved

    def close(self, reason: str) -> None:
        if self.error:
            return
        # A shortcut's memory and file descriptor last as long as any reference to the shortcut.
        self.error, self._shortcut = reason, None
        self._abandon(reason)
        if peer := self.peer:
            # The last messages go on the line, which unlike a shortcut always has room.
            with suppress(OSError):
                peer.connection.socket.sendall(bytes(self._unsent))
            peer.connection.close()
            if not self.loop.stopped:
                # Otherwise a thread would redial a vanished host for ever, to say goodbye.
                peer.connection.line.close()
            if not peer.link:
                peer.health.fail(HetcclError, reason)  # This ends a wait for the link.
            self.loop.copier.after(lambda: self._closer.submit(peer.resources.close, _warn_of))

    def _after(self, then: Callable[[], None]) -> None:
        """Calls `then` once the copies so far have completed, unless the session has closed."""
        self.loop.copier.after(lambda: None if self.error else then())

    def _note_news(self) -> None:
        self._has_news = True
        self.loop.wake()

    def _take_messages(self, peer: Peer) -> bool:
        has_ended, arrived = False, b""
        if self._has_news:
            self._has_news, line = False, peer.connection.socket
            has_ended = line.is_exhausted
            arrived = line.take()
        if self._shortcut:
            # A peer uses the line only once it has finished with the shortcut.
            arrived = self._shortcut.take() + arrived
        self._inbox += arrived
        while message := take_message(self._inbox):
            self.heard_at = time.monotonic()
            self._on_message(peer, message)
        if has_ended:
            raise ConnectionError("it has closed or died")
        return bool(arrived)

    @abstractmethod
    def _on_message(self, peer: Peer, message: Message) -> None: ...

    @abstractmethod
    def _move(self, peer: Peer) -> bool:
        """Queues the copies that can be made now, and returns whether there were any."""

    @abstractmethod
    def _abandon(self, reason: str) -> None:
        """Ends all that is under way."""


def _warn_of(error: Exception | None) -> None:
    if error:
        log.warning("hetccl: closing a KV session met an error: %r", error)
