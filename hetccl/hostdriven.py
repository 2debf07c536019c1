"""Counts the process's device work that a host thread has yet to issue.

While there is any, in any group, no counter wait may go on a stream: it could stall the hardware
queue that this work needs.
"""

import threading


class HostDriven:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0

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
