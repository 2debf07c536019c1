"""Accepts connections from other ranks, authenticates them, and passes each to its handler."""

from __future__ import annotations

import errno
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from ..common.constants import VERSION
from . import address as addresses
from .auth import Challenge, Dropped, key_of, prove
from .connection import Connection, Message, own
from .line_socket import HealingConnection, LineSocket
from .mender import Mender
from .paths import Path, connect
from .peer_info import Contact, Interface
from .redial_threads import on_new_thread

Handler = Callable[[Connection, Message], None]

_HELLO_SECONDS = 30.0
_DIALS = 4
# A caller that has not yet proved the secret costs a file descriptor but no thread. When this many
# are waiting, the oldest is dropped once it has had _CROWDED_SECONDS.
_MOST_UNPROVEN = 128
_CROWDED_SECONDS = 0.1


def _server(where: Any, family: socket.AddressFamily) -> socket.socket:
    return own(socket.create_server(where, family=family, backlog=socket.SOMAXCONN))


class Listener:
    """A rank's listening sockets, TCP and Unix. It also dials other ranks' listeners.

    A caller's first message, the "hello", names the handler that it wants in its "to" field.
    """

    def __init__(
        self,
        address: str,
        second_address: str = "",
        rank: int = -1,
        chosen: Sequence[tuple[str, int]] = (),
    ) -> None:
        """With a `second_address`, it also listens there, on `second_port`.

        `chosen` has the addresses and prefix lengths of the interfaces that the user chose, if any.
        """
        self.address, self.local_name = address, f"hetccl-{secrets.token_hex(12)}"
        # The listening sockets, each with its address and port. The Unix socket has neither.
        self._servers = {_server(f"\0{self.local_name}", socket.AF_UNIX): ("", 0)}
        self.port = self._listen_on(address)
        self.second_address = second_address
        self.second_port = self._listen_on(second_address) if second_address else 0
        interfaces = tuple(
            Interface(each, self.port if each == address else self._listen_on(each), prefix)
            for each, prefix in chosen
        )
        self.contact = Contact(
            rank, VERSION, socket.gethostname(), addresses.network_identity(), address, self.port,
            self.local_name, interfaces=interfaces,
        )  # fmt: skip
        self._secret = b""
        self.mender = Mender(self.contact, self._authenticate, self._answer_line)
        # The repairs of the job's connections that belong to no link.
        self.repairs = self.mender.repairs
        # The handlers, by the name that a hello gives. Each call of a handler gets its own thread.
        self.handlers: dict[str, Handler] = {}
        # Called when the process has no file descriptor left for a caller, so that the job can fail
        # at once and not at the caller's timeout.
        self.on_error: Callable[[OSError], None] = lambda error: None
        # The callers that have yet to prove the secret, by file descriptor, the oldest first.
        self._unproven: dict[int, Challenge] = {}
        self._closed = False
        self._thread = threading.Thread(target=self._listen, name="hetccl-listen", daemon=True)

    def open(self, secret: bytes) -> None:
        """Starts accepting callers that know `secret`."""
        self._secret = secret
        self.mender.start()
        self._thread.start()

    def dial(
        self,
        peer: Contact,
        local: bool,
        timeout: float,
        check: Callable[[], None] = lambda: None,
        **hello: Any,
    ) -> Connection:
        """Opens an authenticated connection to `peer`, and sends `hello`.

        `local` chooses the peer's Unix socket over TCP. That dial is tried several times, since a
        crowded listener may drop a genuine caller.
        """
        if not local and peer.local_name != self.local_name:
            return self.dial_tcp(peer, None, timeout, check, **hello)
        for _ in range(_DIALS - 1):
            with suppress(Dropped):
                return self._dial_locally(peer, timeout, check, hello)
        return self._dial_locally(peer, timeout, check, hello)

    def dial_tcp(
        self,
        peer: Contact,
        rail: int | None,
        timeout: float,
        check: Callable[[], None] = lambda: None,
        **hello: Any,
    ) -> HealingConnection:
        """Like `dial`. It tries until the timeout, and asks the peer to dial if it cannot.

        With a `rail`, the connection uses that one of the ranks' rails whenever it works.
        """
        connection = HealingConnection(self.mender.open(peer, rail, timeout, check, hello), timeout)
        connection.check = check
        return connection

    def try_address(self, peer: Contact, seconds: float) -> None:
        """Raises OSError unless one dial reaches `peer` at its `address`."""
        sock, path = connect([Path("", peer.address, peer.port)], seconds, lambda: None)
        with Connection(sock, seconds) as connection:
            self._authenticate(connection, peer, path)

    def close(self) -> None:
        self.mender.say_goodbye()
        self._closed = True
        for server in self._servers:
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
        if self._thread.is_alive():
            self._thread.join()
        for sock in (*self._servers, *(each.socket for each in self._unproven.values())):
            sock.close()
        self.mender.close()

    def _listen_on(self, address: str) -> int:
        server = _server((address, 0), socket.AF_INET6 if ":" in address else socket.AF_INET)
        port: int = server.getsockname()[1]
        self._servers[server] = address, port
        return port

    def _authenticate(self, connection: Connection, peer: Contact, path: Path) -> None:
        prove(connection, key_of(self._secret, path.address, path.port, peer.local_name))

    def _dial_locally(
        self, peer: Contact, timeout: float, check: Callable[[], None], hello: Message
    ) -> Connection:
        with ExitStack() as on_error:
            sock = on_error.enter_context(socket.socket(socket.AF_UNIX))
            sock.connect(f"\0{peer.local_name}")
            connection = Connection(sock, timeout)
            connection.check = check
            self._authenticate(connection, peer, Path("", "", 0))
            connection.send(**hello)
            on_error.pop_all()
        return connection

    def _listen(self) -> None:
        servers = {server.fileno(): server for server in self._servers}
        for server in self._servers:
            server.setblocking(False)
        while not self._closed:
            self._drop_the_oldest()
            has_room = len(self._unproven) < _MOST_UNPROVEN
            poller = select.poll()
            for fd in (*self._unproven, *(servers if has_room else ())):
                poller.register(fd, select.POLLIN)
            for fd, _ in poller.poll(1000 if has_room else 20):
                if fd in servers:
                    self._accept(servers[fd])
                elif fd in self._unproven:
                    self._check_proof(fd)

    def _drop_the_oldest(self) -> None:
        for fd, oldest in list(self._unproven.items()):
            crowded = len(self._unproven) >= _MOST_UNPROVEN
            if time.monotonic() - oldest.start < (_CROWDED_SECONDS if crowded else _HELLO_SECONDS):
                break
            self._unproven.pop(fd).socket.close()

    def _accept(self, server: socket.socket) -> None:
        try:
            sock = own(server.accept()[0])
        except OSError as error:
            if error.errno == errno.EMFILE and self._unproven:
                self._unproven.pop(next(iter(self._unproven))).socket.close()
            elif error.errno == errno.EMFILE:
                self.on_error(error)
                time.sleep(_CROWDED_SECONDS)
            return
        key = key_of(self._secret, *self._servers[server], self.local_name)
        self._unproven[sock.fileno()] = Challenge(sock, key)

    def _check_proof(self, fd: int) -> None:
        """Reads from an unproven caller. Once it has proved the secret, starts its thread."""
        try:
            if self._unproven[fd].is_met():
                connection = Connection(self._unproven[fd].socket, _HELLO_SECONDS)
                del self._unproven[fd]
                on_new_thread("hetccl-answer", partial(self._answer, connection))
        except OSError:
            self._unproven.pop(fd).socket.close()

    def _answer_line(self, sock: LineSocket, hello: Message) -> None:
        connection = HealingConnection(sock, _HELLO_SECONDS)
        on_new_thread("hetccl-answer", partial(self._answer, connection, hello))

    def _answer(self, connection: Connection, hello: Message | None = None) -> None:
        try:
            hello = hello or connection.receive()
            if hello["to"] == "line":
                self.mender.answer(connection, hello)
            elif handler := self.handlers.get(hello["to"]):
                handler(connection, hello)
        except OSError as error:
            if error.errno == errno.EMFILE:
                self.on_error(error)
        finally:
            if not connection.is_kept:
                connection.close()
