"""Completes a group's futures away from the threads that move data, since callbacks run there."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.futures import Future

_THREAD_NAME = "hetccl-future"


class Completer:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._serving = self._closed = False
        self._lock = threading.Lock()

    def complete(
        self, inner: Future[Any], wait: Callable[[], None], result: list[Tensor], in_turn: bool
    ) -> Future[list[Tensor]]:
        """A future that gets `result` after `wait`. Callbacks `in_turn` run in the calls' order."""

        def finish() -> None:
            try:
                wait()
            except Exception as error:
                inner.set_exception(error)
            else:
                inner.set_result(result)

        # DDP crashes on a future that was given an exception, but not on one whose callback raised.
        outer: Future[list[Tensor]] = inner.then(lambda done: done.wait())
        if not in_turn or self._closed:
            self._start(finish)
        elif threading.current_thread().name == _THREAD_NAME:
            # A callback may wait for this future, and so could never get its turn.
            finish()
        else:
            self._queue.put(finish)
            with self._lock:
                starts, self._serving = not self._serving, True
            if starts:
                self._start(self._serve)
        return outer

    def close(self) -> None:
        """Waits for callbacks: a thread that is inside torch at exit aborts the process."""
        self._closed = True
        self._queue.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name=_THREAD_NAME, daemon=True)
        thread.start()
        with self._lock:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _serve(self) -> None:
        while finish := self._queue.get():
            finish()
            # It holds the call's tensors.
            del finish
