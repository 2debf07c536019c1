"""A link's lifeline: a stream of frames between two proxies, over TCP, that outlasts its sockets.

The rank owns the connection and mends it; see ../carrier.py. This end keeps what it has sent until
the peer confirms it, so that the stream can go on from any byte on a new socket.
"""

from __future__ import annotations

import json
import os
import socket
import struct
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from .events import Events
from .messages import Message, VerbsError

# How many bytes of the stream the frame's sender has received, and the lengths of the frame's JSON
# object and of its payload.
_HEADER = struct.Struct("!QII")
_MOST_JSON_BYTES = 1 << 16


class Lifeline:
    """One end of the stream. No method blocks."""

    def __init__(
        self,
        events: Events,
        most_payload: int,
        on_frame: Callable[[Message, memoryview], None],
        guarded: Callable[[Callable[[], None]], None],
    ) -> None:
        """`guarded` runs a function, and fails the link if that raises."""
        self._events, self._most_payload, self._on_frame = events, most_payload, on_frame
        self._on_ready = lambda: guarded(self.move)
        self._socket: socket.socket | None = None
        # False while there is no socket, or it is suspended.
        self.is_connected = False
        self._wants_room = False
        # The bytes that the peer has not confirmed, the first one's position in the stream, and
        # those of them that the present socket has yet to take.
        self._kept: deque[bytes] = deque()
        self._kept_from = 0
        self._unsent: deque[memoryview] = deque()
        self._received = 0
        self._parser = self._parse()
        self._room = next(self._parser)

    def send(self, kind: str, payload: bytes = b"", **fields: Any) -> None:
        body = json.dumps({"kind": kind, **fields}).encode()
        head = _HEADER.pack(self._received, len(body), len(payload)) + body
        for piece in filter(None, (head, payload)):
            self._kept.append(piece)
            self._unsent.append(memoryview(piece))
        self._write()

    def move(self) -> None:
        """Sends what the socket takes, and handles the frames that have come."""
        self._write()
        if self.is_connected:
            self.read()

    def read(self) -> None:
        """Handles the frames in the socket. Once that is suspended, the stream must be over."""
        while self._socket:
            try:
                count = self._socket.recv_into(self._room)
            except BlockingIOError:
                return
            except OSError:
                count = 0
            if not count:
                self.suspend()
                return
            self._received += count
            # A frame's handler can raise, after which the parser is finished.
            self._room = self._room[count:] or next(self._parser, self._room[:0])

    def suspend(self) -> int:
        """Stops using the socket, and returns how many bytes of the stream have been received.

        An error on the socket does the same. Only the rank can tell a reset from the peer's death.
        """
        if self._socket:
            self._events.unwatch(self._socket.fileno())
        self.is_connected = False
        return self._received

    def close(self) -> None:
        self.suspend()
        if self._socket:
            self._socket.close()
        self._socket = None

    def resume(self, fd: int, peer_received: int) -> None:
        """Goes on with a copy of the socket `fd`, from the first byte that the peer lacks."""
        self.close()
        if not 0 <= peer_received - self._kept_from <= sum(map(len, self._kept)):
            raise VerbsError(f"its lifeline cannot go on from byte {peer_received}")
        self._forget(peer_received)
        self._unsent = deque(memoryview(piece) for piece in self._kept)
        if self._unsent:
            self._unsent[0] = self._unsent[0][peer_received - self._kept_from :]
        self._socket = socket.socket(fileno=os.dup(fd))
        self._socket.setblocking(False)
        self.is_connected, self._wants_room = True, False
        self._events.watch(self._socket.fileno(), self._on_ready)
        self._write()

    def _write(self) -> None:
        if not (self._socket and self.is_connected):
            return
        try:
            while self._unsent:
                count = self._socket.send(self._unsent[0], socket.MSG_NOSIGNAL)
                if rest := self._unsent.popleft()[count:]:
                    self._unsent.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError:
            self.suspend()
            return
        if self._wants_room != bool(self._unsent):
            self._wants_room = bool(self._unsent)
            self._events.watch(self._socket.fileno(), self._on_ready, self._wants_room)

    def _forget(self, confirmed: int) -> None:
        while self._kept and self._kept_from + len(self._kept[0]) <= confirmed:
            self._kept_from += len(self._kept.popleft())

    def _parse(self) -> Generator[memoryview, None, None]:
        """Yields each buffer that the stream must fill next."""
        header = memoryview(bytearray(_HEADER.size))
        while True:
            yield header
            confirmed, json_bytes, payload_bytes = _HEADER.unpack(header)
            if not 0 < json_bytes <= _MOST_JSON_BYTES or payload_bytes > self._most_payload:
                raise VerbsError(f"its lifeline has a frame of {json_bytes + payload_bytes} bytes")
            self._forget(confirmed)
            yield (body := memoryview(bytearray(json_bytes + payload_bytes)))
            try:
                message = json.loads(bytes(body[:json_bytes]))
            except ValueError as error:
                raise VerbsError(f"its lifeline has a malformed frame: {error}") from None
            self._on_frame(message, body[json_bytes:])
