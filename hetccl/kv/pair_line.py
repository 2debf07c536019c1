"""The line on which a prefill rank and a decode rank send each other messages."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ..bootstrap.connection import Message, encode, take_message
from ..bootstrap.line_socket import LineSocket


class PairLine:
    """Carries JSON messages, each of which may have raw bytes attached. No method waits."""

    def __init__(self, sock: LineSocket) -> None:
        self._socket, self._inbox = sock, bytearray()
        # A message whose attached bytes are still arriving.
        self._heading: Message | None = None

    def listen(self, on_news: Callable[[], None]) -> None:
        """Has `on_news` called now, and whenever `take` may have something new."""
        self._socket.listen(on_news)
        on_news()

    def send(self, kind: str, attached: bytes = b"", **fields: Any) -> None:
        """Any thread may send. A line that has ended drops the message, and `take` says so."""
        with suppress(ConnectionError):
            heading = encode({"type": kind, "attached": len(attached), **fields})
            self._socket.sendall(heading + attached)

    def take(self) -> Iterator[Message]:
        """The messages that have arrived. Raises ConnectionError after the line's last."""
        has_ended, inbox = self._socket.is_exhausted, self._inbox
        inbox += self._socket.take()
        while message := self._heading or take_message(inbox):
            if len(inbox) < (nbytes := message["attached"]):
                self._heading = message
                break
            self._heading, attached = None, bytes(inbox[:nbytes])
            del inbox[:nbytes]
            yield {**message, "attached": attached}
        if has_ended:
            raise ConnectionError("the connection was closed")

    def close(self) -> None:
        self._socket.close()
