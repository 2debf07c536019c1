"""A line: a TCP connection between two ranks that outlives its sockets.

When a line's socket breaks, either end dials a new one. The two ends then tell each other how many
bytes they have received, and each sends the rest again.

Both ends may dial at once, and a dial may arrive late. So each dial makes a *proposal* with a
number, and an end accepts only a number that is higher than any that it has seen or proposed.
"""

from __future__ import annotations

import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from ..common.repairs import Repairs
from .connection import Carrier, Message
from .paths import Path, abort, has_delivered, is_stalled
from .peer_info import Contact

_BROKEN = select.POLLHUP | select.POLLERR


class Keeper(Protocol):
    """What a line needs from the mender, which watches every line's socket."""

    me: Contact
    repairs: Repairs

    def watch(self, line: Line, sock: socket.socket, events: int) -> None:
        """Calls `line.on_ready` when the socket has one of poll's `events`, or never if 0."""

    def mend(self, line: Line) -> None:
        """Dials, on another thread, for as long as the line wants that."""

    def forget(self, line: Line) -> None: ...


class Line:
    """One end of a line. It owns the socket, and lends it to a carrier, which moves the bytes."""

    def __init__(
        self, keeper: Keeper, token: str, peer: Contact, paths: Sequence[Path], is_opener: bool
    ) -> None:
        """`token` is the line's name at both ends. The opener is the end that asked for it."""
        self._keeper, self.token, self.peer, self.paths = keeper, token, peer, paths
        self.is_opener, self.repairs = is_opener, keeper.repairs
        # Held for every change of the line, and while a carrier's methods are called.
        self.lock = threading.RLock()
        self._socket: socket.socket | None = None
        self.path: Path | None = None
        # The index of the path that the line returns to when it can, or None if any will do.
        self.home: int | None = None
        # What the other end needs in order to open the line. It is dropped once that has happened.
        self.opening: Message | None = None
        self.on_open: Callable[[], None] = lambda: None
        self.proposal = 0
        # When the socket broke, and whether that was because the peer had closed it.
        self.broken_at: float | None = None
        self.peer_hung_up = False
        # Whether this end dialed the socket, and whether it should now dial the home path.
        self.has_dialed = self.wants_home = False
        # Whether the line will get no more sockets.
        self.has_ended = False
        # Whether this end has said goodbye, and stays only until the peer has heard it.
        self.lingers = False
        # Whether the line is there only to show the peer's death; see fault/tripwires.py.
        self.is_tripwire = False
        self._carrier: Carrier | None = None
        self._is_suspended, self._carrier_has_socket = True, False
        # A carrier without threads of its own sets this, to be called when the socket is ready.
        self.serve: Callable[[], None] | None = None
        self._events = 0

    @property
    def wants_dial(self) -> bool:
        return not self.has_ended and (self.broken_at is not None or self.wants_home)

    @property
    def missed_home(self) -> Path | None:
        """The home path, if the line is working on another and it is for this end to go back."""
        if self.home is None or not self.has_dialed or self.wants_dial or self.has_ended:
            return None
        return None if self.path == self.paths[self.home] else self.paths[self.home]

    def is_stalled(self) -> bool:
        with self.lock:
            return bool(self._socket and self._events and is_stalled(self._socket))

    def has_delivered(self) -> bool:
        """Whether the peer's host has all that the carrier wrote, or the peer has gone."""
        with self.lock:
            if self.has_ended or not self._socket:
                return True
            return not self._is_suspended and has_delivered(self._socket)

    def hand_over(self, carrier: Carrier) -> None:
        """Gives the line the carrier that it has from now on. Nothing is read before that."""
        with self.lock:
            self._carrier = carrier
            if self.has_ended:
                self._end_carrier()
            elif self._socket and not self._is_suspended:
                self._resume_carrier(self._socket, 0)

    def wait_for(self, events: int) -> None:
        """Sets the events for which `serve` is called. A break is always watched for."""
        if self._socket and self._events and self._events != events | select.POLLRDHUP:
            self._watch(events | select.POLLRDHUP)

    def on_ready(self) -> None:
        with self.lock:
            if not (self._socket and self._events):
                return
            # Poll again, since the event may have been for a socket that has since been replaced.
            poller = select.poll()
            poller.register(self._socket, select.POLLRDHUP)
            events = sum(events for _, events in poller.poll(0))
            if self.serve:
                self.serve()
            if not (events and self._mark_as_broken(peer_hung_up=not events & _BROKEN)):
                return
        self._keeper.mend(self)

    def on_break(self) -> None:
        """Asks for a new socket. The carrier may read what the old one holds until that comes."""
        if self._mark_as_broken(peer_hung_up=False):
            self._keeper.mend(self)

    def on_request(self, proposal: int, is_for_opening: bool) -> None:
        """Dials at the peer's request, unless the line has had a socket since that was sent."""
        with self.lock:
            # An opener also asks while its own dial is merely slow, and that may have got through.
            is_stale = proposal < self.proposal or (is_for_opening and self.path)
            if is_stale or not self._mark_as_broken(peer_hung_up=False):
                return
        self._keeper.mend(self)

    def propose(self) -> tuple[int, int]:
        """Suspends the line for a dial. Returns the proposal's number, and the bytes received."""
        with self.lock:
            # The two ends' numbers differ in their last bit.
            number = (self.proposal | 1) + 1 + self.is_opener
            return number, self.suspend(number)

    def suspend(self, proposal: int) -> int:
        """Gives up the socket for that of a proposal, and returns the number of bytes received.

        Raises ConnectionError if the line has ended.
        """
        with self.lock:
            if self.has_ended:
                raise ConnectionError("the connection was closed")
            self.proposal, self._is_suspended = proposal, True
            self._watch(0)
            try:
                return self._carrier.suspend() if self._carrier and self._carrier_has_socket else 0
            except ConnectionError:
                self.end()
                raise

    def resume(self, sock: socket.socket, path: Path, peer_received: int, has_dialed: bool) -> None:
        """Goes on with the socket of the proposal for which the line is suspended."""
        with self.lock:
            old, old_path = self._socket, self.path
            sock.setblocking(False)
            self._socket, self.path, self.has_dialed = sock, path, has_dialed
            self.broken_at, self.opening = None, None
            self.peer_hung_up = self.wants_home = self._is_suspended = False
            self._watch(select.POLLRDHUP)
            self._record(old_path, path)
            if self._carrier:
                self._resume_carrier(sock, peer_received)
        if not old:
            return self.on_open()
        abort(old)

    def end(self) -> None:
        """Ends the line because the peer has closed it or gone. The socket can still be read."""
        with self.lock:
            if not self.has_ended:
                self._leave_keeper()
                self._end_carrier()

    def close(self) -> None:
        """Closes the socket. The carrier must have stopped using it, and is called no more."""
        with self.lock:
            self._leave_keeper()
            sock, self._socket, self._carrier, self.serve = self._socket, None, None, None
        if sock:
            sock.close()

    def _mark_as_broken(self, peer_hung_up: bool) -> bool:
        with self.lock:
            if self.has_ended or self.broken_at is not None:
                return False
            self.broken_at, self.peer_hung_up = time.monotonic(), peer_hung_up
            self._watch(0)
            return True

    def _leave_keeper(self) -> None:
        self._watch(0)
        self.has_ended, self.on_open = True, lambda: None
        self._keeper.forget(self)

    def _watch(self, events: int) -> None:
        if self._socket and events != self._events:
            self._keeper.watch(self, self._socket, events)
            self._events = events

    def _resume_carrier(self, sock: socket.socket, peer_received: int) -> None:
        assert self._carrier
        self._carrier_has_socket = True
        try:
            self._carrier.resume(sock, peer_received)
        except ConnectionError:
            self.end()

    def _end_carrier(self) -> None:
        if self._carrier and self._socket and not self._carrier_has_socket:
            self._resume_carrier(self._socket, 0)
        if self._carrier:
            self._carrier.end()

    def _record(self, old: Path | None, new: Path) -> None:
        home = None if self.home is None else self.paths[self.home]
        connection = f"a connection of {self._keeper.me} to {self.peer}"
        if old == new:
            self.repairs.record("reconnects", f"{connection} broke, and was made again ({new})")
        elif old and new == home:
            self.repairs.record("failbacks", f"{connection} is back on its own rail ({new})")
        elif (lost := old or home) and lost != new:
            self.repairs.record("failovers", f"{connection} lost the rail {lost}, and uses {new}")
