"""A thread that does its jobs in order. Unlike an executor's, it does not hold up the exit."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

# Hears that a job has ended, and of its error if it had one.
Then = Callable[[Exception | None], None]


class Worker:
    def __init__(self, name: str, enter_thread: Callable[[], None] = lambda: None) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Then] | None] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(
            target=self._run, args=(enter_thread,), name=f"hetccl-kv-{name}", daemon=True
        )
        self._thread.start()

    def submit(self, job: Callable[[], object], then: Then) -> None:
        self._jobs.put((job, then))

    def close(self, timeout: float) -> None:
        """After the jobs that it has. One that is stuck in a file system is left behind."""
        self._jobs.put(None)
        self._thread.join(timeout)

    def _run(self, enter_thread: Callable[[], None]) -> None:
        enter_thread()
        while self._do_one():
            pass

    def _do_one(self) -> bool:
        # A function of its own, so that an idle thread keeps no tensor alive.
        if (entry := self._jobs.get()) is None:
            return False
        job, then = entry
        try:
            job()
        except Exception as error:
            then(error)
        else:
            then(None)
        return True
