"""A group's futures. They end away from the threads that move data, since callbacks run there.

With NCCL a future is complete at once, so its callback runs as it is attached, and the collectives
that it makes (as PowerSGD's do) come before the caller's next. Here a callback may run later, on
another thread, so that next collective waits for it. All ranks then make theirs in one order.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from torch import Tensor
from torch.futures import Future

from .contracts import Backend, DeviceBackend

_THREAD_NAME = "hetccl-future"
# Blocking waits come back to Python this often, so that Ctrl-C is seen.
SLICE_SECONDS = 0.05


class _Failure:
    """A failed future's value. DDP would crash on an exception, but raises if pickling does."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> NoReturn:
        raise self._error


class _InTurn(Future[list[Tensor]]):
    """Tells the completer when it gets a callback."""

    owner: Completer
    # Set once it has ended and its callbacks have returned.
    settled: threading.Event

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self._expect_callback()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._expect_callback()
        super().add_done_callback(callback)

    def _expect_callback(self) -> None:
        if self.done():
            # It will run here and now, and must follow those that are running.
            _await(self.settled)
        else:
            self.owner.owed.append(self.settled)


class Completer:
    def __init__(self, backend: Backend) -> None:
        self._device = backend if isinstance(backend, DeviceBackend) else None
        # For each callback that the group's next collective must follow.
        self.owed: list[threading.Event] = []
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._serving = self._closed = False
        self._lock = threading.Lock()

    def completed(self, result: list[Tensor]) -> Future[list[Tensor]]:
        """On a device, its consumers follow the current stream."""
        future: Future[list[Tensor]] = self._new(Future)
        future.set_result(result)
        return future

    def complete(
        self, finish: Callable[[], None], result: list[Tensor], in_turn: bool
    ) -> Future[list[Tensor]]:
        """A future that gets `result` after `finish`. Those `in_turn` end in the calls' order."""
        future: Future[Any] = self._new(_InTurn if in_turn else Future)
        settled = threading.Event()
        if isinstance(future, _InTurn):
            future.owner, future.settled = self, settled

        def settle() -> None:
            try:
                finish()
            except Exception as error:
                future._set_unwrap_func(_Failure.__reduce__)
                future.set_result(_Failure(error))
            else:
                future.set_result(result)
            finally:
                settled.set()

        if not in_turn or self._closed:
            self._start(settle)
        elif _in_callback():
            # A callback may wait for this future, and so could never get its turn.
            settle()
        else:
            self._queue.put(settle)
            with self._lock:
                starts, self._serving = not self._serving, True
            if starts:
                self._start(self._serve)
        return future

    def await_callbacks(self) -> None:
        if not _in_callback():
            for settled in self.owed.copy():
                _await(settled)
                with suppress(ValueError):
                    self.owed.remove(settled)

    def close(self) -> None:
        """Waits for callbacks: a thread that is inside torch at exit aborts the process."""
        self._closed = True
        self._queue.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _new(self, kind: Any) -> Any:
        return kind(devices=self._device.future_devices()) if self._device else kind()

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            if self._device:
                self._device.enter_thread()
            work()

        thread = threading.Thread(target=run, name=_THREAD_NAME, daemon=True)
        thread.start()
        with self._lock:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _serve(self) -> None:
        while settle := self._queue.get():
            settle()
            # It holds the call's tensors.
            del settle


def _in_callback() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def _await(settled: threading.Event) -> None:
    while not (_in_callback() or settled.wait(SLICE_SECONDS)):
        pass
