"""Tripwires: lines that carry no messages, and so show when a process on another host has ended.

When a process ends, its kernel closes each of its sockets, but resets those that have unread bytes.
A network fault also resets, so a reset proves little, and nothing at all if the host accepts no
connections. A tripwire has no unread bytes, so the kernel closes it.
"""

from __future__ import annotations

import math
import threading
from functools import partial

from ..bootstrap.connection import Connection, Message
from ..bootstrap.line import Line
from ..bootstrap.line_socket import HealingConnection
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import Contact
from ..bootstrap.redial_threads import on_new_thread
from ..common.log import log


class Tripwires:
    """A rank's tripwires: one to each of its neighbours in the control tree on another host."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._lock = listener, threading.Lock()
        self._connections: list[HealingConnection] = []
        self._is_closed = False
        listener.handlers["tripwire"] = self._adopt

    def lay_beside(self, line: Line) -> None:
        """Gives a neighbour's line a tripwire. Of its two ends, the one that dialed does so."""
        if line.has_dialed and line.peer.network != self._listener.contact.network:
            on_new_thread("hetccl-tripwire", partial(self._dial, line.peer))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        while self._connections:
            self._connections.pop().close()

    def _dial(self, peer: Contact) -> None:
        try:
            self._keep(self._listener.dial_tcp(peer, None, math.inf, self._check, to="tripwire"))
        except OSError as error:
            # Usually one of the two ranks has left already.
            log.info("hetccl: %s has no tripwire to %s: %s", self._listener.contact, peer, error)

    def _check(self) -> None:
        if self._is_closed:
            raise ConnectionAbortedError("this rank is leaving")

    def _adopt(self, connection: Connection, hello: Message) -> None:
        assert isinstance(connection, HealingConnection)
        connection.is_kept = True
        self._keep(connection)

    def _keep(self, connection: HealingConnection) -> None:
        connection.line.is_tripwire = True
        # Only a line that is read answers the peer's goodbye.
        connection.socket.listen(lambda: None)
        with self._lock:
            if not self._is_closed:
                return self._connections.append(connection)
        connection.close()
