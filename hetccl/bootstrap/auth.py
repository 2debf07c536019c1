"""Authenticates a new connection: each end proves that it knows the job's secret.

Each end sends a random nonce, and then a keyed hash of both nonces. The dialer gives its proof
first, so a stranger who dials learns nothing.
"""

from __future__ import annotations

import hmac
import secrets
import socket
import time
from contextlib import suppress

from .connection import Connection

_NONCE_BYTES = _PROOF_BYTES = 32


class Dropped(ConnectionError):
    """The listener hung up, because the proof was wrong or too many callers were waiting."""


def key_of(secret: bytes, address: str, port: int, local_name: str) -> bytes:
    """Derives one listener's key from the job's secret.

    Every listener has its own key, so a proof that is relayed to another listener is useless.
    """
    return hmac.digest(secret, f"{address} {port} {local_name}".encode(), "sha256")


def prove(connection: Connection, key: bytes) -> None:
    """The dialer's side of the exchange. Raises ConnectionError unless both proofs are accepted."""
    mine = secrets.token_bytes(_NONCE_BYTES)
    try:
        nonces = mine + connection.read(_NONCE_BYTES)
        proof = _proof(key, nonces, by_dialer=True)
        connection.plain_socket.sendall(mine + proof, socket.MSG_NOSIGNAL)
        answer = connection.read(_PROOF_BYTES)
    except ConnectionError:
        raise Dropped("it hung up, as it does on a rank that has another secret") from None
    if not hmac.compare_digest(answer, _proof(key, nonces, by_dialer=False)):
        raise ConnectionError("the other end does not know this job's secret")


class Challenge:
    """The listener's side of the exchange with one caller. No method blocks."""

    def __init__(self, sock: socket.socket, key: bytes) -> None:
        self.socket, self.start = sock, time.monotonic()
        self._key, self._nonce, self._reply = key, secrets.token_bytes(_NONCE_BYTES), b""
        sock.setblocking(False)
        # If the caller has already gone, the first read will show that.
        with suppress(OSError):
            sock.send(self._nonce, socket.MSG_NOSIGNAL)

    def is_met(self) -> bool:
        """Reads what has arrived, and returns whether the caller has now proved the secret.

        Raises OSError if the proof is wrong or the caller has hung up.
        """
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
