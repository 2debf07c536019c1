"""The process's listening sockets: authenticates callers and hands them to whom they ask for."""

from __future__ import annotations

import errno
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ..card import Contact
from .challenge import Challenge, Dropped, key_of, prove
from .wire import Message, Wire, own

Handler = Callable[[Wire, Message], None]

_CONNECT_SECONDS = _HELLO_SECONDS = 30.0
_DIALS = 4
# A stranger costs a descriptor and no thread. When they fill the room, the oldest must go.
_MOST_UNPROVEN = 128
_CROWDED_SECONDS = 0.1


class Switchboard:
    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.address, self.local_name = address, f"hetccl-{secrets.token_hex(12)}"
        self._listeners = [
            own(socket.create_server(where, family=kind, backlog=socket.SOMAXCONN))
            for kind, where in ((family, (address, 0)), (socket.AF_UNIX, f"\0{self.local_name}"))
        ]
        self.port: int = self._listeners[0].getsockname()[1]
        self._secret = self._key = b""
        # By the "to" of a caller's first message. A handler runs on a thread of its own.
        self.handlers: dict[str, Handler] = {}
        # Hears that a caller cannot be taken, who would otherwise wait for its timeout.
        self.on_error: Callable[[OSError], None] = lambda error: None
        # By descriptor, the oldest first.
        self._unproven: dict[int, Challenge] = {}
        self._closed = False
        self._thread = threading.Thread(target=self._listen, name="hetccl-listen", daemon=True)

    def open(self, secret: bytes) -> None:
        self._secret = secret
        self._key = key_of(secret, self.address, self.port, self.local_name)
        self._thread.start()

    def dial(
        self,
        peer: Contact,
        local: bool,
        timeout: float,
        check: Callable[[], None] = lambda: None,
        **hello: Any,
    ) -> Wire:
        for _ in range(_DIALS - 1):
            with suppress(Dropped):
                return self._dial(peer, local, timeout, check, hello)
        return self._dial(peer, local, timeout, check, hello)

    def close(self) -> None:
        self._closed = True
        for listener in self._listeners:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        if self._thread.is_alive():
            self._thread.join()
        for connection in (*self._listeners, *(each.socket for each in self._unproven.values())):
            connection.close()

    def _dial(
        self, peer: Contact, local: bool, timeout: float, check: Callable[[], None], hello: Message
    ) -> Wire:
        with ExitStack() as on_error:
            if local:
                connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
                connection.connect(f"\0{peer.local_name}")
            else:
                limit = min(timeout, _CONNECT_SECONDS)
                connection = socket.create_connection((peer.address, peer.port), limit)
                on_error.enter_context(connection)
            wire = Wire(connection, timeout)
            wire.check = check
            prove(wire, key_of(self._secret, peer.address, peer.port, peer.local_name))
            wire.send(**hello)
            on_error.pop_all()
        return wire

    def _listen(self) -> None:
        listeners = {listener.fileno(): listener for listener in self._listeners}
        for listener in self._listeners:
            listener.setblocking(False)
        while not self._closed:
            self._drop_the_oldest()
            has_room = len(self._unproven) < _MOST_UNPROVEN
            poller = select.poll()
            for fd in (*self._unproven, *(listeners if has_room else ())):
                poller.register(fd, select.POLLIN)
            for fd, _ in poller.poll(1000 if has_room else 20):
                if fd in listeners:
                    self._accept(listeners[fd])
                elif fd in self._unproven:
                    self._examine(fd)

    def _drop_the_oldest(self) -> None:
        for fd, oldest in list(self._unproven.items()):
            crowded = len(self._unproven) >= _MOST_UNPROVEN
            if time.monotonic() - oldest.start < (_CROWDED_SECONDS if crowded else _HELLO_SECONDS):
                break
            self._unproven.pop(fd).socket.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = own(listener.accept()[0])
        except OSError as error:
            if error.errno == errno.EMFILE and self._unproven:
                self._unproven.pop(next(iter(self._unproven))).socket.close()
            elif error.errno == errno.EMFILE:
                self.on_error(error)
                time.sleep(_CROWDED_SECONDS)
            return
        self._unproven[connection.fileno()] = Challenge(connection, self._key)

    def _examine(self, fd: int) -> None:
        try:
            if self._unproven[fd].is_met():
                wire = Wire(self._unproven[fd].socket, _HELLO_SECONDS)
                del self._unproven[fd]
                threading.Thread(target=self._answer, args=(wire,), daemon=True).start()
        except OSError:
            self._unproven.pop(fd).socket.close()

    def _answer(self, wire: Wire) -> None:
        with wire:
            try:
                hello = wire.receive()
                if handler := self.handlers.get(hello["to"]):
                    handler(wire, hello)
            except OSError as error:
                if error.errno == errno.EMFILE:
                    self.on_error(error)
