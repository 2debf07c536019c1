"""Connections between ranks: sockets that carry JSON messages, each prefixed by its length."""

from __future__ import annotations

import errno
import json
import os
import socket
import struct
import sys
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

Message = dict[str, Any]
PlainSocket = socket.socket

MAX_MESSAGE_BYTES = 1 << 20
_LENGTH = struct.Struct("!I")
RECV_SECONDS = 0.1

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def own(sock: socket.socket) -> socket.socket:
    """Registers a socket to be closed in forked children, and returns it.

    A child that kept the socket open would hide this process's death from the peer.
    """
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
    """Removes and returns the first message in `buffer`, or returns None if it is incomplete."""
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
        message = _decoder.decode(body.decode())
    except (ValueError, RecursionError) as error:
        raise ConnectionError(f"a control message is malformed: {error}") from None
    if not isinstance(message, dict):
        raise ConnectionError("a control message is not a JSON object")
    return message


def _checked_integer(digits: str) -> int:
    # Parsing an integer takes quadratic time. Python's own limit on the digits is missing from
    # older releases, and a program can turn it off.
    if len(digits) > 100:
        raise ValueError(f"an integer has {len(digits)} digits")
    return int(digits)


_decoder = json.JSONDecoder(parse_int=_checked_integer)


def _checked_length(header: bytes | bytearray) -> int:
    length: int = _LENGTH.unpack_from(header)[0]
    if length > MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a control message claims {length} bytes")
    return length


class Carrier(Protocol):
    """What moves the bytes of a connection that heals, on whichever socket that has.

    A carrier never closes the socket. It takes an error there only as a reason to wait for one of
    these calls. The first two may raise ConnectionError, which ends the connection.
    """

    def suspend(self) -> int:
        """Stops using the socket, and returns how many bytes this end has received in all."""

    def resume(self, sock: socket.socket, peer_received: int) -> None:
        """Goes on with a non-blocking socket, and sends from byte `peer_received` on.

        The first call gives the first socket.
        """

    def end(self) -> None:
        """The peer has closed the connection, or gone. The last socket can still be read."""


class Bytes(Protocol):
    """The methods of a socket that a connection needs. `recv` times out after RECV_SECONDS."""

    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, count: int, /) -> bytes: ...

    def close(self) -> None: ...


class Connection:
    """A socket that carries JSON messages and, if it is a Unix socket, file descriptors.

    Over TCP, ranks get a `HealingConnection` instead of a plain socket.

    A read gives up after `timeout` seconds. While it waits it keeps calling `check`, which the
    owner can set to a function that raises when the group has failed.
    """

    def __init__(self, sock: Bytes, timeout: float) -> None:
        self.socket, self.timeout = sock, timeout
        self.check: Callable[[], None] = lambda: None
        # Set by a listener's handler that goes on using the connection after it has returned.
        self.is_kept = False
        if isinstance(sock, socket.socket):
            _prepare(own(sock))

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    @property
    def plain_socket(self) -> PlainSocket:
        assert isinstance(self.socket, socket.socket)
        return self.socket

    def peer_pid(self) -> int:
        """The ID of the process at a Unix socket's other end, or 0 if this one cannot see it."""
        credentials = self.plain_socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4)
        return int.from_bytes(credentials, sys.byteorder)

    def twin(self) -> PlainSocket:
        """A duplicate of a Unix socket, which stays open after this object has been closed."""
        return own(self.plain_socket.dup())

    def send(self, **message: Any) -> None:
        self.socket.sendall(encode(message))

    def write(self, data: bytes, gives_up: Callable[[], object]) -> None:
        """Writes raw bytes, for as long as that takes or until `gives_up()`."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.plain_socket.send(rest) :]
            except TimeoutError:
                if gives_up():
                    return

    def receive(self) -> Message:
        return _parse(self.read(_checked_length(self.read(_LENGTH.size))))

    def send_descriptor(self, fd: int) -> None:
        socket.send_fds(self.plain_socket, [b"\0"], [fd])

    def receive_descriptor(self) -> int:
        data, fds, _, _ = self._patiently(lambda: socket.recv_fds(self.plain_socket, 1, 1))
        if not fds:
            # The kernel drops a descriptor if the process has too many open files.
            if data:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            raise ConnectionError("the connection was closed")
        os.set_inheritable(fds[0], False)
        return int(fds[0])

    def read(self, count: int) -> bytes:
        """Reads exactly `count` raw bytes."""
        data = bytearray()
        while len(data) < count:
            more = self._patiently(partial(self.socket.recv, count - len(data)))
            if not more:
                raise ConnectionError("the connection was closed")
            data += more
        return bytes(data)

    def _patiently(self, read: Callable[[], Any]) -> Any:
        """Retries `read` until the timeout, and calls `check` between the tries."""
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return read()
            except TimeoutError:
                self.check()
                if time.monotonic() > deadline:
                    raise


def _prepare(sock: socket.socket) -> None:
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Keep-alives stop a firewall from forgetting an idle connection.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
            sock.setsockopt(socket.IPPROTO_TCP, option, 120)
    sock.settimeout(RECV_SECONDS)
