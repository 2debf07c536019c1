"""Lets the proxy use a link's lifeline, while the rank mends that connection when it breaks."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .client import Proxy
from .proxy.messages import VerbsError


class ProxyCarrier:
    """Passes each of the mender's calls on to the proxy; see proxy/lifeline.py."""

    def __init__(self, proxy: Proxy, link: int) -> None:
        self._proxy, self._link = proxy, link

    def suspend(self) -> int:
        return int(self._ask("suspend"))

    def resume(self, sock: socket.socket, peer_received: int) -> None:
        self._ask("resume", [sock.fileno()], peer_received=peer_received)

    def end(self) -> None:
        with suppress(ConnectionError):
            self._ask("hang_up")

    def _ask(self, verb: str, fds: Sequence[int] = (), **order: Any) -> Any:
        try:
            return self._proxy.request(verb, fds, link=self._link, **order)
        except VerbsError as error:
            raise ConnectionError(str(error)) from None
