"""A worker: a thread that runs jobs in the order in which they are submitted."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

# Called when a job has ended, with the exception that the job raised or None.
Then = Callable[[Exception | None], None]


class Worker:
    """The thread starts with the first job. It is a daemon, so it does not hold up the exit."""

    def __init__(self, name: str, enter_thread: Callable[[], None] = lambda: None) -> None:
        self._jobs = queue.SimpleQueue[tuple[Callable[[], object], Then | None] | None]()
        self._thread = threading.Thread(
            target=self._run, args=(enter_thread,), name=f"hetccl-{name}", daemon=True
        )
        # Taken by whoever starts the thread, and never given back.
        self._started = threading.Lock()

    def submit(self, job: Callable[[], object], then: Then | None = None) -> None:
        """A job with no `then` must not raise."""
        self._jobs.put((job, then))
        if self._started.acquire(blocking=False):
            self._thread.start()

    def close(self, timeout: float | None = None) -> None:
        """Waits for the jobs that were submitted. After `timeout`, the thread is left behind."""
        self._jobs.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _run(self, enter_thread: Callable[[], None]) -> None:
        enter_thread()
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        # A function of its own, so that an idle thread keeps no job's tensors alive.
        if (entry := self._jobs.get()) is None:
            return False
        job, then = entry
        try:
            job()
        except Exception as error:
            if not then:
                raise
            then(error)
        else:
            if then:
                then(None)
        return True
