"""Device work that a host thread issues, because a stream must not or cannot wait for it."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable

from ..common.latch import Latch

# The sends, receives and collectives that a host thread has yet to issue, in all of the process's
# groups. While there are any, no counter wait may go on a stream: it could stall the hardware queue
# that they need.
unissued: set[object] = set()
# For each driver that is running, a latch that is set once it has issued all that it was given.
_last_calls: dict[SubmitThread, Latch] = {}

os.register_at_fork(after_in_child=unissued.clear)
os.register_at_fork(after_in_child=_last_calls.clear)


def calls_ahead() -> list[Latch]:
    """What a call must wait for before it enters a vendor's library, to keep the caller's order.

    NCCL deadlocks if ranks enter two communicators in different orders. Its kernels also stall a
    hardware queue, so they must not overtake the steps of a group that has no library either.
    """
    return [issued for issued in list(_last_calls.values()) if not issued.is_set]


class SubmitThread:
    """A group's thread for issuing collectives, in the order given. It starts with the first."""

    def __init__(self, enter_thread: Callable[[], None]) -> None:
        self._enter_thread = enter_thread
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Latch] | None]
        self._calls = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def defer(self, issue: Callable[[], None], issued: Latch) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="hetccl-submit", daemon=True)
            thread.start()
            self._thread = thread
        unissued.add(issued)
        _last_calls[self] = issued
        self._calls.put((issue, issued))

    def close(self) -> None:
        """Waits until all calls have been issued."""
        if self._thread:
            self._calls.put(None)
            self._thread.join()
        _last_calls.pop(self, None)

    def _run(self) -> None:
        self._enter_thread()
        while call := self._calls.get():
            issue, issued = call
            try:
                issue()
            finally:
                # They hold the call's tensors.
                del call, issue
                unissued.discard(issued)
                issued.set()
