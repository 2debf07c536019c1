"""Length-prefixed JSON over a socket."""

from __future__ import annotations

import errno
import json
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

Message = dict[str, Any]

MAX_MESSAGE_BYTES = 1 << 20
_LENGTH = struct.Struct("!I")
_SLICE_SECONDS = 0.1

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def own(sock: socket.socket) -> socket.socket:
    """Closes the socket in forked children, which would otherwise hide this process's death."""
    _open_sockets.add(sock)
    return sock


def _close_inherited() -> None:
    for sock in list(_open_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


def encode(message: Message) -> bytes:
    body = json.dumps(message).encode()
    return _LENGTH.pack(len(body)) + body


def take_message(buffer: bytearray) -> Message | None:
    """Removes the first message from `buffer`, if all of it is there."""
    if len(buffer) < _LENGTH.size:
        return None
    end = _LENGTH.size + _checked_length(buffer)
    if len(buffer) < end:
        return None
    message = _parse(buffer[_LENGTH.size : end])
    del buffer[:end]
    return message


def _parse(body: bytes | bytearray) -> Message:
    try:
        message = json.loads(body.decode(), parse_int=_checked_integer)
    except (ValueError, RecursionError) as error:
        raise ConnectionError(f"a control message is malformed: {error}") from None
    if not isinstance(message, dict):
        raise ConnectionError("a control message is not a JSON object")
    return message


def _checked_integer(digits: str) -> int:
    # Conversion takes quadratic time, and Python's own limit is recent and can be lifted.
    if len(digits) > 100:
        raise ValueError(f"an integer has {len(digits)} digits")
    return int(digits)


def _checked_length(header: bytes | bytearray) -> int:
    length: int = _LENGTH.unpack_from(header)[0]
    if length > MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a control message claims {length} bytes")
    return length


class Connection:
    """A connection whose reads give up after `timeout`, or as soon as `check` raises."""

    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self.socket = own(sock)
        self.timeout = timeout
        self.check: Callable[[], None] = lambda: None
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # So that a firewall remembers an idle link. Only the timeout is to give up on one.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
                sock.setsockopt(socket.IPPROTO_TCP, option, 120)
        sock.settimeout(_SLICE_SECONDS)

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def twin(self) -> socket.socket:
        """A second handle, which keeps the connection open after this wire is closed."""
        return own(self.socket.dup())

    def send(self, **message: Any) -> None:
        self.socket.sendall(encode(message))

    def receive(self) -> Message:
        return _parse(self.read(_checked_length(self.read(_LENGTH.size))))

    def send_descriptor(self, fd: int) -> None:
        socket.send_fds(self.socket, [b"\0"], [fd])

    def receive_descriptor(self) -> int:
        data, fds, _, _ = self._patiently(lambda: socket.recv_fds(self.socket, 1, 1))
        if not fds:
            # The kernel drops one for which there is no room.
            if data:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            raise ConnectionError("the connection was closed")
        os.set_inheritable(fds[0], False)
        return int(fds[0])

    def read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            more = self._patiently(partial(self.socket.recv, count - len(data)))
            if not more:
                raise ConnectionError("the connection was closed")
            data += more
        return bytes(data)

    def _patiently(self, read: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return read()
            except TimeoutError:
                self.check()
                if time.monotonic() > deadline:
                    raise
