"""The process's listening sockets: authenticates callers and hands them to whom they ask for."""

from __future__ import annotations

import secrets
import select
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ..card import Card
from .wire import Message, Wire, own

Handler = Callable[[Wire, Message], None]

_STRANGER_SECONDS = 30.0
_CONNECT_SECONDS = 30.0


class Switchboard:
    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.local_name = f"hetccl-{secrets.token_hex(12)}"
        self._listeners = [
            own(socket.create_server(where, family=kind, backlog=socket.SOMAXCONN))
            for kind, where in ((family, (address, 0)), (socket.AF_UNIX, f"\0{self.local_name}"))
        ]
        self.port: int = self._listeners[0].getsockname()[1]
        self._secret = b""
        # By the "to" of a caller's first message. A handler runs on a thread of its own.
        self.handlers: dict[str, Handler] = {}
        self._closed = False
        self._thread = threading.Thread(target=self._accept, name="hetccl-listen", daemon=True)

    def open(self, secret: bytes) -> None:
        """Callers have queued until now."""
        self._secret = secret
        self._thread.start()

    def dial(
        self, peer: Card, local: bool, timeout: float, check: Callable[[], None], **hello: Any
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
            wire.authenticate(self._secret, dialed=True)
            wire.send(**hello)
            on_error.pop_all()
        return wire

    def close(self) -> None:
        self._closed = True
        for listener in self._listeners:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        if self._thread.is_alive():
            self._thread.join()
        for listener in self._listeners:
            listener.close()

    def _accept(self) -> None:
        listeners = {listener.fileno(): listener for listener in self._listeners}
        poller = select.poll()
        for fd, listener in listeners.items():
            listener.setblocking(False)
            poller.register(fd, select.POLLIN)
        while not self._closed:
            for fd, _ in poller.poll(1000):
                with suppress(OSError):
                    wire = Wire(listeners[fd].accept()[0], _STRANGER_SECONDS)
                    threading.Thread(target=self._answer, args=(wire,), daemon=True).start()

    def _answer(self, wire: Wire) -> None:
        # A caller that goes away or fails the challenge is simply dropped.
        with wire, suppress(OSError):
            wire.authenticate(self._secret, dialed=False)
            hello = wire.receive()
            if handler := self.handlers.get(hello["to"]):
                handler(wire, hello)
