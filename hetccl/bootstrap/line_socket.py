"""Connections that heal: a line is given the methods of a socket, and carries the messages."""

from __future__ import annotations

import select
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

from .connection import RECV_SECONDS, Carrier, Connection
from .line import Line

# The bytes travel in records. A record's header has its length, and the number of bytes that its
# sender has received, which the other end then need not keep.
_HEADER = struct.Struct("!IQ")
_GOODBYE = 0xFFFFFFFF
_RECORD_BYTES = _REPORT_BYTES = 1 << 16


class LineSocket:
    """Buffers a line's bytes in both directions. The mender's thread does the reading.

    Sending never blocks. A closed line lingers until the peer has heard the goodbye.
    """

    def __init__(self, line: Line) -> None:
        self.line = line
        self._changed = threading.Condition(line.lock)
        self._socket: socket.socket | None = None
        self._is_usable = self._has_carrier = self._is_handed_over = False
        # What the peer may still need, from byte `_kept_from` of the line. The bytes before
        # `_written` have been written to the socket.
        self._kept, self._kept_from, self._written = bytearray(), 0, 0
        self._received = self._reported = 0
        # The start of a record that is still arriving, and the contents of whole ones.
        self._partial, self._inbox = bytearray(), bytearray()
        self._has_said_goodbye = self.is_exhausted = False
        # Called on the mender's thread, when bytes have come or no more will.
        self._on_news: Callable[[], None] = lambda: None

    @property
    def backlog(self) -> int:
        """How many bytes wait to be written, because the peer is not reading."""
        return self._kept_from + len(self._kept) - self._written

    def hand_over(self, carrier: Carrier) -> None:
        assert not self._has_carrier
        self._has_carrier = self._is_handed_over = True
        self.line.hand_over(carrier)

    def listen(self, on_news: Callable[[], None]) -> None:
        """Has `on_news`, which must not block, called whenever `take` may have something new."""
        self._on_news = on_news
        self._carry()

    def sendall(self, data: bytes) -> None:
        with self._changed:
            self._carry()
            if self._has_said_goodbye or self.is_exhausted:
                raise ConnectionError("the connection was closed")
            for start in range(0, len(data), _RECORD_BYTES):
                part = data[start : start + _RECORD_BYTES]
                self._append(len(part), part)
            self._write()

    def recv(self, count: int) -> bytes:
        with self._changed:
            self._carry()
            if not self._changed.wait_for(lambda: self._inbox or self.is_exhausted, RECV_SECONDS):
                raise TimeoutError("timed out")
            return self.take(count)

    def take(self, count: int | None = None) -> bytes:
        """Removes what has arrived, up to `count` bytes. It never waits."""
        with self._changed:
            data = bytes(self._inbox[:count])
            del self._inbox[:count]
            return data

    def close(self) -> None:
        with self._changed:
            if self._is_handed_over:
                return self.line.close()
            self._carry()
            self._say_goodbye()
            self.line.lingers = True
            self._exhaust()

    def suspend(self) -> int:
        self._is_usable = False
        return self._received

    def resume(self, sock: socket.socket, peer_received: int) -> None:
        self._socket = sock
        self._drop_before(peer_received)
        self._written, self._is_usable = peer_received, True
        self._write()

    def end(self) -> None:
        self._read()
        self._finish()

    def _carry(self) -> None:
        with self._changed:
            if not self._has_carrier:
                self._has_carrier, self.line.serve = True, self._serve
                self.line.hand_over(self)

    def _serve(self) -> None:
        if self._is_usable:
            self._read()
            self._write()

    def _append(self, length: int, part: bytes = b"") -> None:
        self._kept += _HEADER.pack(length, self._received) + part
        self._reported = self._received

    def _drop_before(self, position: int) -> None:
        if not self._kept_from <= position <= self._written:
            raise ConnectionError(f"the peer cannot have received {position} bytes")
        del self._kept[: position - self._kept_from]
        self._kept_from = position

    def _write(self) -> None:
        # The mender sees an error for itself, and replaces the socket.
        with suppress(OSError):
            while self._socket and self._is_usable and self.backlog:
                start = self._written - self._kept_from
                some = self._kept[start : start + _RECORD_BYTES]
                self._written += self._socket.send(some, socket.MSG_NOSIGNAL)
        self.line.wait_for(select.POLLIN | select.POLLOUT * bool(self.backlog))

    def _read(self) -> None:
        with suppress(OSError):
            while self._socket and (more := self._socket.recv(4 * _RECORD_BYTES)):
                self._partial += more
                self._received += len(more)
        try:
            while self._take_record():
                pass
        except ConnectionError:
            return self._finish()
        if self._received - self._reported > _REPORT_BYTES and not self._has_said_goodbye:
            self._append(0)
        if self._inbox:
            self._changed.notify_all()
            self._on_news()

    def _take_record(self) -> bool:
        """Takes in a record if one is whole. Raises ConnectionError if the line must close."""
        if len(self._partial) < _HEADER.size:
            return False
        length, peer_received = _HEADER.unpack_from(self._partial)
        if length == _GOODBYE:
            self._say_goodbye()
        if length > _RECORD_BYTES:
            raise ConnectionError("the connection was closed")
        if len(self._partial) < (end := _HEADER.size + length):
            return False
        # A record that was sent again can have an older count than the new socket began with.
        self._drop_before(max(peer_received, self._kept_from))
        if not self.is_exhausted:
            self._inbox += self._partial[_HEADER.size : end]
        del self._partial[:end]
        return True

    def _say_goodbye(self) -> None:
        if not self._has_said_goodbye:
            self._has_said_goodbye = True
            self._append(_GOODBYE)
            self._write()

    def _finish(self) -> None:
        self._socket = None
        self.line.close()
        self._exhaust()

    def _exhaust(self) -> None:
        self.is_exhausted = True
        self._changed.notify_all()
        on_news, self._on_news = self._on_news, lambda: None
        on_news()


class HealingConnection(Connection):
    """A connection over a line. It fails only once the peer has closed it, or has gone."""

    socket: LineSocket

    def __init__(self, sock: LineSocket, timeout: float) -> None:
        super().__init__(sock, timeout)
        self.line = sock.line

    def __enter__(self) -> HealingConnection:
        return self

    def hand_over(self, carrier: Carrier) -> None:
        """Lets `carrier` use the sockets itself. The connection must have carried no message."""
        self.socket.hand_over(carrier)

    def write(self, data: bytes, gives_up: Callable[[], object]) -> None:
        self.socket.sendall(data)
