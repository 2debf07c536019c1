"""The mender opens a rank's lines, watches their sockets, and replaces those that break."""

from __future__ import annotations

import errno
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .. import _core
from ..common.log import log
from ..common.repairs import Repairs
from .connection import Connection, Message, own
from .line import Line
from .line_socket import LineSocket
from .paths import Path, connect, paths_between
from .peer_info import Contact
from .rail_watch import WATCH_SECONDS, RailWatch
from .reach import Reach
from .redial import Redial
from .redial_threads import CALL_BACK_SECONDS, RedialThreads

_TEST_SECONDS = 0.3
# How long closing waits for the peers to hear the last goodbyes, and for their hosts to get them.
_GOODBYE_SECONDS, _DELIVERY_SECONDS = 1.0, 5.0


class Mender:
    """A rank's lines, and the thread that watches them all."""

    def __init__(
        self,
        me: Contact,
        authenticate: Callable[[Connection, Contact, Path], None],
        on_open: Callable[[LineSocket, Message], None],
    ) -> None:
        """`on_open` gets each line that a peer opens, with its hello. It must not block."""
        self.me, self.authenticate, self._on_open = me, authenticate, on_open
        self.repairs, self.reach = Repairs(), Reach()
        # Passes a request to a peer's `call_back`, by some other way than a dial.
        self.ask_to_call_back: Callable[[Contact, Message], None] = lambda peer, request: None
        # The networks whose last line had to be dialed from there.
        self._calling_back: set[str] = set()
        # The networks of which this rank has found out whether they refuse it.
        self._tested = {me.network}
        self._lock = threading.RLock()
        self._lines: dict[str, Line] = {}
        self._by_fd: dict[int, Line] = {}
        self._redials = RedialThreads(self, self._request_call)
        self._is_closed = False
        self._epoll = select.epoll()
        self._wake_reader, self._wake_writer = map(own, socket.socketpair())
        self._epoll.register(self._wake_reader, select.POLLIN)
        self._thread = threading.Thread(target=self._run, name="hetccl-mend", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def open(
        self, peer: Contact, rail: int | None, timeout: float, check: Callable[[], None],
        hello: Message,
    ) -> LineSocket:  # fmt: skip
        """Opens a line. Raises TimeoutError, or ConnectionError if the peer has gone."""
        line = self._add(secrets.token_hex(12), peer, rail, is_opener=True)
        line.opening = {"from": self.me.as_json(), "rail": rail, "hello": hello}
        redial, start, opened = Redial(self, peer), time.monotonic(), threading.Event()
        line.on_open = opened.set
        next_request = start + CALL_BACK_SECONDS * (peer.network not in self._calling_back)

        def while_waiting() -> None:
            nonlocal next_request
            check()
            if opened.is_set() or self._is_closed or time.monotonic() > start + timeout:
                raise redial.error
            if time.monotonic() >= next_request:
                next_request = time.monotonic() + CALL_BACK_SECONDS
                self._request_call(line)

        try:
            while not (redial.attempt(line, while_waiting) and opened.is_set()):
                with suppress(OSError):
                    while_waiting()
                if opened.wait(redial.pause):
                    break
                check()
                if redial.error.errno == errno.EMFILE or redial.has_gone(line):
                    raise redial.error
                if self._is_closed or time.monotonic() > start + timeout:
                    words = f"no connection in {time.monotonic() - start:.1f} s: {redial.error}"
                    raise TimeoutError(words) from redial.error
        except BaseException:
            line.close()
            raise
        (self._calling_back.discard if line.has_dialed else self._calling_back.add)(peer.network)
        if not line.has_dialed and isinstance(redial.error, ConnectionRefusedError):
            self.reach.note_refusing(peer.network)
        return LineSocket(line)

    def answer(self, connection: Connection, offer: Message) -> None:
        """Takes a peer's proposal of a socket for a line, which is new if the offer opens it."""
        line = self._find(offer)
        unknown = [token for token in offer["others"] if token not in self._lines]
        if not line:
            return connection.send(unknown=[offer["token"], *unknown])
        with line.lock:
            if offer["proposal"] <= line.proposal:
                return connection.send(proposal=line.proposal, unknown=unknown)
            try:
                received = line.suspend(offer["proposal"])
            except ConnectionError:
                return connection.send(unknown=[offer["token"], *unknown])
            if line.broken_at is not None:
                self.reach.mended_at[line.peer.local_name] = time.monotonic()
            # If the reply is lost, the new socket is broken too, and is replaced in its turn.
            with suppress(OSError):
                connection.send(received=received, unknown=unknown)
            sock, connection.is_kept = connection.plain_socket, True
            path = line.paths[offer["path"]]
            self.reach.worked.add(path.rail)
            line.resume(sock, path, offer["received"], has_dialed=False)
        self._test_way_back(line, path)

    def call_back(self, request: Message) -> None:
        """Dials for a line whose other end cannot, unless the line has had a socket since."""
        if line := self._find(request):
            line.on_request(request["proposal"], is_for_opening=bool(request["opening"]))

    def watch(self, line: Line, sock: socket.socket, events: int) -> None:
        with self._lock:
            if self._epoll.closed:
                return
            fd = sock.fileno()
            if not events:
                del self._by_fd[fd]
                return self._epoll.unregister(fd)
            (self._epoll.modify if fd in self._by_fd else self._epoll.register)(fd, events)
            self._by_fd[fd] = line

    def mend(self, line: Line) -> None:
        self._redials.mend(line)

    def forget(self, line: Line) -> None:
        self._lines.pop(line.token, None)

    def say_goodbye(self) -> None:
        """Waits a moment for closed lines to end. The rank must still be listening."""
        start = time.monotonic()
        while lingering := [line for line in list(self._lines.values()) if line.lingers]:
            is_delivered = all(not each.wants_dial and each.has_delivered() for each in lingering)
            if time.monotonic() - start > (_GOODBYE_SECONDS if is_delivered else _DELIVERY_SECONDS):
                return
            time.sleep(0.001)

    def close(self) -> None:
        self._is_closed = True
        self._redials.close()
        self._wake_writer.send(b"\0")
        if self._thread.is_alive():
            self._thread.join()
        for line in list(self._lines.values()):
            line.end()
        with self._lock:
            for each in (self._epoll, self._wake_reader, self._wake_writer):
                each.close()

    def _add(self, token: str, peer: Contact, rail: int | None, is_opener: bool) -> Line:
        line = Line(self, token, peer, paths_between(self.me, peer), is_opener)
        line.home = None if rail is None else rail % len(line.paths)
        self._lines[token] = line
        return line

    def _find(self, message: Message) -> Line | None:
        """The line that a peer's message names. It is made if the peer is opening it."""
        token, opening = message["token"], message["opening"]
        with self._lock:
            if token in self._lines or not opening or self._is_closed:
                return self._lines.get(token)
            line = self._add(token, Contact.read(opening["from"]), opening["rail"], False)
            line.on_open = lambda: self._on_open(LineSocket(line), opening["hello"])
            return line

    def _test_way_back(self, line: Line, path: Path) -> None:
        """Finds out, once for each host and while its rank is alive, whether that refuses dials."""
        if line.peer.network in self._tested:
            return
        self._tested.add(line.peer.network)
        try:
            connect([path], _TEST_SECONDS, lambda: None)[0].close()
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                self.reach.note_refusing(line.peer.network)

    def _request_call(self, line: Line) -> None:
        request = {"token": line.token, "proposal": line.proposal, "opening": line.opening}
        self.ask_to_call_back(line.peer, request)

    def _run(self) -> None:
        rails, next_watch = RailWatch(self.reach.doubted), 0.0
        while not self._is_closed:
            try:
                for fd, _ in self._epoll.poll(max(0.0, next_watch - time.monotonic())):
                    if line := self._by_fd.get(fd):
                        line.on_ready()
                if time.monotonic() >= next_watch:
                    next_watch = time.monotonic() + WATCH_SECONDS
                    _core.pump_note_mender()
                    lines = [line for line in list(self._lines.values()) if len(line.paths) > 1]
                    for line in rails.inspect(lines):
                        self.mend(line)
            except Exception:
                log.exception("hetccl: the thread that mends connections met an error, and goes on")
        rails.close()
