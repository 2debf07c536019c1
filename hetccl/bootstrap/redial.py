"""Dials a peer until a line has a socket, and decides from the failures whether the peer has gone.

A process that has gone leaves closed sockets, and a port that refuses. But a reset also breaks a
socket, and a firewall also refuses, so neither proves anything at once. Meanwhile a live peer would
have dialed this rank. Silence alone proves nothing at all: only the group's timeout ends that.
"""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Protocol

from .auth import Dropped
from .connection import Connection, Message
from .line import Line
from .paths import Path, connect, listens_locally
from .peer_info import Contact

# A peer that refuses for this long has gone. If it closed its socket, a shorter time is enough.
REFUSAL_SECONDS, _REFUSAL_AFTER_HANG_UP_SECONDS = 1.2, 0.1
# A new connection is begun this often, so that TCP's own growing pauses delay no recovery.
_FIRST_CONNECT_SECONDS, _CONNECT_SECONDS = 0.3, 1.1
# An answer needs the peer's GIL, so the time allowed for one doubles from the first to the last.
_FIRST_ANSWER_SECONDS, _LAST_ANSWER_SECONDS = 1.0, 16.0
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.01, 0.2
_MOST_ASKED_ABOUT = 1000


class Dialer(Protocol):
    """What a redial needs from the mender."""

    me: Contact
    # The world ranks that the control tree has reported as dead or exited.
    gone: set[int]
    # The rails that failed while another to the same host worked. They are tried last.
    doubted: set[tuple[str, str]]

    def authenticate(self, connection: Connection, peer: Contact, path: Path) -> None: ...


class Redial:
    """One run of attempts to reach a peer, for one or several lines."""

    def __init__(self, dialer: Dialer, peer: Contact) -> None:
        self._dialer, self._peer = dialer, peer
        self._forget_failures()

    def _forget_failures(self) -> None:
        self.error: OSError = TimeoutError("timed out")
        self._failures, self._answer_seconds = 0, _FIRST_ANSWER_SECONDS
        # Since when every attempt has been refused, and since when none has found a listener.
        self._refused_since = self._unheard_since = math.inf

    @property
    def pause(self) -> float:
        """How long to wait before the next attempt."""
        return min(_LEAST_PAUSE_SECONDS * (1 + self._failures // 4), _MOST_PAUSE_SECONDS)

    def attempt(self, line: Line, check: Callable[[], None], others: Sequence[Line] = ()) -> bool:
        """Dials once for `line`, and returns whether the peer answered.

        It also ends those of `others` that the peer has closed. `check` is called during waits.
        """
        start, paths, is_heard = time.monotonic(), self._in_order(line), False
        seconds = _CONNECT_SECONDS if self._failures > 2 else _FIRST_CONNECT_SECONDS
        try:
            sock, path = connect(paths, seconds, check)
            is_heard = True
            with ExitStack() as on_error:
                on_error.enter_context(sock)
                connection = Connection(sock, self._answer_seconds)
                connection.check = check
                self._dialer.authenticate(connection, self._peer, path)
                self._dialer.doubted.update(each.rail for each in paths[: paths.index(path)])
                self._dialer.doubted.discard(path.rail)
                proposal, reply = _propose(line, connection, path, others)
                with line.lock:
                    if "received" in reply and line.proposal == proposal and not line.has_ended:
                        on_error.pop_all()
                        line.resume(sock, path, reply["received"], has_dialed=True)
                    line.proposal = max(line.proposal, reply.get("proposal", 0))
        except OSError as error:
            self._note(error, start, is_heard)
            return False
        for each in (line, *others):
            if each.token in reply["unknown"]:
                each.end()
        self._forget_failures()
        return True

    def has_gone(self, line: Line) -> bool:
        """Whether the failures since the line broke show that the peer has gone."""
        now, broken_at = time.monotonic(), line.broken_at or -math.inf
        refused_for = now - max(self._refused_since, broken_at)
        if self._failures and self._peer.rank in self._dialer.gone:
            return True
        if self._peer.network == self._dialer.me.network and not isinstance(self.error, Dropped):
            return self.error.errno != errno.EMFILE and not listens_locally(self._peer)
        if not line.peer_hung_up:
            return refused_for > REFUSAL_SECONDS
        unheard_for = now - max(self._unheard_since, broken_at)
        return refused_for > _REFUSAL_AFTER_HANG_UP_SECONDS or unheard_for > REFUSAL_SECONDS

    def _in_order(self, line: Line) -> list[Path]:
        best = line.path if line.home is None else line.paths[line.home]
        if best and line.wants_home and line.broken_at is None:
            return [best]
        return sorted(line.paths, key=lambda p: (p.rail in self._dialer.doubted, p != best))

    def _note(self, error: OSError, start: float, is_heard: bool) -> None:
        self.error, self._failures = error, self._failures + 1
        is_refusal = isinstance(error, ConnectionRefusedError | Dropped)
        self._refused_since = min(self._refused_since, start) if is_refusal else math.inf
        self._unheard_since = math.inf if is_heard else min(self._unheard_since, start)
        if is_heard and isinstance(error, TimeoutError):
            self._answer_seconds = min(2 * self._answer_seconds, _LAST_ANSWER_SECONDS)


def _propose(
    line: Line, connection: Connection, path: Path, others: Sequence[Line]
) -> tuple[int, Message]:
    """Offers the peer a new socket for a line. Returns the proposal's number, and the reply."""
    with line.lock:
        if line.path and not line.wants_dial:
            raise ConnectionAbortedError("the peer's own dial came first")
        # If the exchange fails, the line has no socket that both ends still use.
        proposal, received = line.propose()
        if line.path and line.broken_at is None:
            line.broken_at = time.monotonic()
    connection.send(
        to="line", token=line.token, proposal=proposal, received=received, opening=line.opening,
        path=line.paths.index(path), others=[each.token for each in others[:_MOST_ASKED_ABOUT]],
    )  # fmt: skip
    return proposal, connection.receive()
