"""A child process that does what the proxy itself cannot, and that runs only while it is needed."""

from __future__ import annotations

import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from . import messages
from .events import Clock, Events
from .messages import Message


class Helper(ABC):
    """The proxy's handle on a child process."""

    def __init__(self, events: Events, clock: Clock, idle_ticks: int) -> None:
        """The process is ended `idle_ticks` after `_used_at`."""
        self._events, self._clock, self._idle_ticks = events, clock, idle_ticks
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._used_at = 0

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def on_tick(self) -> None:
        if self._clock.ticks > self._used_at + self._idle_ticks:
            self.close()

    def close(self) -> None:
        if self._child:
            (process, control), self._child = self._child, None
            self._events.unwatch(control.fileno())
            control.close()
            process.kill()
            process.wait()

    @abstractmethod
    def _on_reply(self, reply: Message | None) -> None:
        """Handles a message from the process, or None once that has ended."""

    def _spawn(self, command: Sequence[str]) -> None:
        """Starts the process, or raises OSError."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        theirs.settimeout(None)
        with ExitStack() as on_error:
            on_error.enter_context(ours)
            self._child = messages.spawn(command, theirs), ours
            on_error.pop_all()
        self._events.watch(ours.fileno(), self._hear)

    def _send(self, message: Message, fds: Sequence[int] = ()) -> None:
        assert self._child
        # If the process has died, the next `_receive` finds that out.
        with suppress(ConnectionError):
            messages.send(self._child[1], message, fds)

    def _receive(self, seconds: float) -> Message | None:
        """Raises TimeoutError if nothing comes in time, or BlockingIOError if `seconds` is 0."""
        assert self._child
        self._child[1].settimeout(seconds)
        return messages.receive(self._child[1])[0]

    def _hear(self) -> None:
        # The event may have been for a closed descriptor that had the same number.
        try:
            reply = self._receive(0)
        except BlockingIOError:
            return
        if reply is None:
            self.close()
        self._on_reply(reply)
