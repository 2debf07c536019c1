"""Dials a peer until a line has a socket, and decides from the failures whether the peer has gone.

A process that has gone leaves closed sockets, and a port that refuses. But a reset also breaks a
socket, and a firewall also refuses, so neither proves anything at once. A host that has refused
while its ranks were alive proves nothing by refusing. Silence alone proves nothing at all: only the
group's timeout ends that.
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
from .paths import Path, abort, connect, is_stalled, listens_locally
from .peer_info import Contact
from .reach import Reach

# A peer that refuses for this long has gone. If it closed its socket, a shorter time is enough.
REFUSAL_SECONDS, _BRIEF_REFUSAL_SECONDS = 1.2, 0.1
# So has one that closed its socket, if two silent attempts are this far apart.
_SILENCE_SECONDS = 0.6
# A new connection is begun this often, so that TCP's own growing pauses delay no recovery.
_FIRST_CONNECT_SECONDS, _CONNECT_SECONDS = 0.3, 1.1
# An answer needs the peer's GIL, so the time allowed for one doubles from the first to the last.
_FIRST_ANSWER_SECONDS, _LAST_ANSWER_SECONDS = 1.0, 16.0
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.01, 0.2
_MOST_ASKED_ABOUT = 1000


class Dialer(Protocol):
    """What a redial needs from the mender."""

    me: Contact
    reach: Reach
    authenticate: Callable[[Connection, Contact, Path], None]


class _Streak:
    """Consecutive attempts that have failed in one way."""

    def __init__(self) -> None:
        self._first_end, self._last_start = math.inf, -math.inf

    def note(self, goes_on: bool, start: float) -> None:
        self._first_end = min(self._first_end, time.monotonic()) if goes_on else math.inf
        self._last_start = start

    def seconds_after(self, moment: float) -> float:
        """How long the streak has surely lasted. One slow attempt on a busy host proves nothing."""
        return self._last_start - max(self._first_end, moment)


class Redial:
    """One run of attempts to reach a peer, for one or several lines."""

    def __init__(self, dialer: Dialer, peer: Contact) -> None:
        self._dialer, self._reach, self._peer = dialer, dialer.reach, peer
        self._forget_failures()

    def _forget_failures(self) -> None:
        self.error: OSError = TimeoutError("timed out")
        self._failures, self._answer_seconds = 0, _FIRST_ANSWER_SECONDS
        # The port refused; it refused, or its listener hung up; nothing took the connection.
        self._refused, self._rejected, self._unheard = _Streak(), _Streak(), _Streak()

    @property
    def pause(self) -> float:
        """How long to wait before the next attempt."""
        return min(_LEAST_PAUSE_SECONDS * (1 + self._failures // 4), _MOST_PAUSE_SECONDS)

    def attempt(self, line: Line, check: Callable[[], None], others: Sequence[Line] = ()) -> bool:
        """Dials once for `line`, and returns whether the peer answered.

        It also ends those of `others` that the peer has closed. `check` is called during waits.
        """
        start, paths, is_heard = time.monotonic(), self._in_order(line), False
        seconds = _CONNECT_SECONDS if self._failures > 3 else _FIRST_CONNECT_SECONDS
        try:
            sock, path = connect(paths, seconds, check, self._reach.worked)
            is_heard = True
            with ExitStack() as on_error:
                on_error.callback(abort, sock)
                connection = Connection(sock, self._answer_seconds)
                connection.check = check
                self._dialer.authenticate(connection, self._peer, path)
                self._reach.doubted.update(each.rail for each in paths[: paths.index(path)])
                self._reach.doubted.discard(path.rail)
                proposal, reply = _propose(line, connection, path, others)
                with line.lock:
                    if "received" in reply and line.proposal == proposal and not line.has_ended:
                        on_error.pop_all()
                        self._reach.worked.add(path.rail)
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
        peer = self._peer
        since = max(line.broken_at or -math.inf, self._reach.mended_at.get(peer.local_name, 0))
        if self._failures and peer.rank in self._reach.gone:
            return True
        # Before a line has opened, a live peer's rejections can also mean that the secrets differ.
        is_stranger = not line.path and isinstance(self.error, Dropped)
        if peer.network == self._dialer.me.network and not is_stranger:
            return self.error.errno != errno.EMFILE and not listens_locally(peer)
        if line.peer_hung_up and self._unheard.seconds_after(since) > _SILENCE_SECONDS:
            return True
        if peer.network in self._reach.refusing:
            return False
        return self._rejected.seconds_after(since) > REFUSAL_SECONDS or (
            line.peer_hung_up and self._refused.seconds_after(since) > _BRIEF_REFUSAL_SECONDS
        )

    def _in_order(self, line: Line) -> list[Path]:
        best = line.path if line.home is None else line.paths[line.home]
        if best and line.wants_home and line.broken_at is None:
            return [best]
        return sorted(line.paths, key=lambda p: (p.rail in self._reach.doubted, p != best))

    def _note(self, error: OSError, start: float, is_heard: bool) -> None:
        self.error, self._failures = error, self._failures + 1
        self._refused.note(isinstance(error, ConnectionRefusedError), start)
        self._rejected.note(isinstance(error, ConnectionRefusedError | Dropped), start)
        self._unheard.note(not is_heard, start)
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
    # A peer that is only slow would accept the proposal after this end had given its socket up.
    check, connection.timeout = connection.check, _LAST_ANSWER_SECONDS

    def check_path_too() -> None:
        check()
        if len(line.paths) > 1 and is_stalled(connection.plain_socket):
            raise TimeoutError("timed out")

    connection.check = check_path_too
    connection.send(
        to="line", token=line.token, proposal=proposal, received=received, opening=line.opening,
        path=line.paths.index(path), others=[each.token for each in others[:_MOST_ASKED_ABOUT]],
    )  # fmt: skip
    return proposal, connection.receive()
