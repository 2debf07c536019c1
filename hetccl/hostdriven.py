"""Device work that a host thread issues, because a stream must not or cannot wait for it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable


class HostDriven:
    """Counts the process's work that a host thread has yet to issue.

    While there is any, in any group, no counter wait may go on a stream: it could stall the
    hardware queue that this work needs.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0

    @property
    def is_busy(self) -> bool:
        return self._count > 0

    def join(self) -> None:
        with self._lock:
            self._count += 1

    def join_if_any(self) -> bool:
        with self._lock:
            self._count += bool(self._count)
            return bool(self._count)

    def leave(self) -> None:
        with self._lock:
            self._count -= 1


host_driven = HostDriven()


class Driver:
    """A thread that issues calls in the order given. It runs while it has users."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def defer(
        self, user: object, enter_thread: Callable[[], None], call: Callable[[], None]
    ) -> None:
        """The caller has joined `host_driven` for it."""
        with self._lock:
            self._users.add(user)
            self._calls.put(call)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, args=(enter_thread,), name="hetccl-driver", daemon=True
                )
                self._thread.start()

    def release(self, user: object) -> None:
        """Its calls must all have been issued."""
        with self._lock:
            self._users.discard(user)
            if self._thread and not self._users:
                self._calls.put(None)
                self._thread.join()
                self._thread = None

    def _run(self, enter_thread: Callable[[], None]) -> None:
        enter_thread()
        while call := self._calls.get():
            try:
                call()
            finally:
                del call
                host_driven.leave()
