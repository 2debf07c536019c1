"""Each end proves the job's secret with a keyed hash of two nonces. The dialer proves it first."""

from __future__ import annotations

import hmac
import secrets
import socket
import time
from contextlib import suppress

from .connection import Connection

_NONCE_BYTES = _PROOF_BYTES = 32


class Dropped(ConnectionError):
    """The listener hung up: on a wrong proof, or because strangers were crowding it."""


def key_of(secret: bytes, address: str, port: int, local_name: str) -> bytes:
    """Each listener has its own, so a proof that is passed on to another is worth nothing."""
    return hmac.digest(secret, f"{address} {port} {local_name}".encode(), "sha256")


def prove(connection: Connection, key: bytes) -> None:
    mine = secrets.token_bytes(_NONCE_BYTES)
    try:
        nonces = mine + connection.read(_NONCE_BYTES)
        connection.socket.sendall(mine + _proof(key, nonces, by_dialer=True), socket.MSG_NOSIGNAL)
        answer = connection.read(_PROOF_BYTES)
    except ConnectionError:
        raise Dropped("it hung up, as it does on a rank that has another secret") from None
    if not hmac.compare_digest(answer, _proof(key, nonces, by_dialer=False)):
        raise ConnectionError("the other end does not know this job's secret")


class Challenge:
    """The listener's side, which never blocks."""

    def __init__(self, sock: socket.socket, key: bytes) -> None:
        self.socket, self.start = sock, time.monotonic()
        self._key, self._nonce, self._reply = key, secrets.token_bytes(_NONCE_BYTES), b""
        sock.setblocking(False)
        # If it has gone already, reading will show that.
        with suppress(OSError):
            sock.send(self._nonce, socket.MSG_NOSIGNAL)

    def is_met(self) -> bool:
        """Reads what has come. Raises OSError if that ends the caller's chance."""
        wanted = _NONCE_BYTES + _PROOF_BYTES
        try:
            more = self.socket.recv(wanted - len(self._reply))
        except BlockingIOError:
            return False
        self._reply += more
        if more and len(self._reply) < wanted:
            return False
        nonces, proof = self._reply[:_NONCE_BYTES] + self._nonce, self._reply[_NONCE_BYTES:]
        if not hmac.compare_digest(proof, _proof(self._key, nonces, by_dialer=True)):
            raise ConnectionError("the caller does not know this job's secret")
        self.socket.send(_proof(self._key, nonces, by_dialer=False), socket.MSG_NOSIGNAL)
        return True


def _proof(key: bytes, nonces: bytes, by_dialer: bool) -> bytes:
    return hmac.digest(key, nonces + bytes([by_dialer]), "sha256")
