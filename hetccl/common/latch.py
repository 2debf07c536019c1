"""A flag that is set once, and that a signal handler can safely wait for."""

from __future__ import annotations

import threading


class Latch:
    """Like `threading.Event`, which would deadlock a handler that interrupts a wait for it."""

    def __init__(self, is_set: bool = False) -> None:
        self.is_set = is_set
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        """Only one thread may call this."""
        if not self.is_set:
            self.is_set = True
            self._gate.release()

    def wait(self, seconds: float) -> bool:
        if not self.is_set and self._gate.acquire(timeout=seconds):
            self._gate.release()
        return self.is_set
