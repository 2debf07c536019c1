"""A flag that is set once, and that a signal handler can safely wait for."""

from __future__ import annotations

import threading


class Latch:
    """A replacement for `threading.Event` that can be set only once.

    An Event holds a lock during part of `wait`. A signal handler that interrupted there, and then
    waited for the same Event, would deadlock.
    """

    def __init__(self, is_set: bool = False) -> None:
        self.is_set = is_set
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        """Sets the flag, and wakes all waiters. Only one thread may call this."""
        if not self.is_set:
            self.is_set = True
            self._gate.release()

    def wait(self, seconds: float) -> bool:
        """Waits for at most `seconds`, and returns whether the flag is set."""
        if not self.is_set and self._gate.acquire(timeout=seconds):
            self._gate.release()
        return self.is_set
