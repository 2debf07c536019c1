"""A group's futures. They end away from the threads that move data, since callbacks run there.

With NCCL a future is complete at once, so its callback runs as it is attached, and the collectives
that it makes (as PowerSGD's do) come before the thread's next. Here a callback may run later, on
another thread, so that next collective waits for it. All ranks then make theirs in one order.
"""

from __future__ import annotations

import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.futures import Future

from ..common.constants import SLICE_SECONDS
from ..common.latch import Latch
from ..common.torch_internals import never_traced
from ..device.contract import Backend, DeviceBackend
from ..errors import HetcclError
from ..fault.health import Deadline, Health


class _Failure:
    """A failed future's value. DDP would crash on an exception, but raises if pickling does."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> NoReturn:
        raise self._error


class _Turn(NamedTuple):
    owner: Completer
    number: int
    # Set once the future has ended and its callbacks have returned.
    settled: Latch

    def wait(self) -> None:
        health = self.owner.health
        deadline = Deadline(health)
        while not self.settled.wait(SLICE_SECONDS):
            if deadline.has_passed():
                health.time_out("a future and its callback, which may need a lock held here")
            health.check()


class _Debts(threading.local):
    def __init__(self) -> None:
        # The futures to which this thread has attached callbacks that may be yet to run.
        self.turns: deque[_Turn] = deque()
        self.runs_callbacks = False


debts = _Debts()
os.register_at_fork(after_in_child=lambda: debts.turns.clear())


def await_callbacks() -> None:
    while debts.turns:
        debts.turns.popleft().wait()


@never_traced
class _InTurn(Future[list[Tensor]]):
    """Keeps a thread's callbacks in the order in which it attaches them."""

    turn: _Turn

    def then(self, callback: Callable[[Any], Any]) -> Any:
        return super().then(self._in_order(callback))

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        super().add_done_callback(self._in_order(callback))

    def _in_order(self, callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
        turn, with_grad = self.turn, torch.is_grad_enabled()
        if not debts.runs_callbacks:
            # A failure reaches the callback through the future.
            with suppress(HetcclError):
                last = debts.turns[-1] if debts.turns else turn
                if last.owner is not turn.owner or last.number > turn.number:
                    await_callbacks()
                debts.turns.append(turn)
                if self.done():
                    await_callbacks()

        def run(future: Any) -> Any:
            # Left so, for the callbacks that are chained to this one.
            torch.set_grad_enabled(with_grad)
            return callback(future)

        return run


class Completer:
    def __init__(self, backend: Backend, health: Health) -> None:
        self._device = backend if isinstance(backend, DeviceBackend) else None
        self.health, self._numbers = health, itertools.count()
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._serving = self._closed = False
        self._lock = threading.RLock()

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
        settled = Latch()
        if isinstance(future, _InTurn):
            future.turn = _Turn(self, next(self._numbers), settled)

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

        if in_turn and debts.runs_callbacks:
            # A callback may wait for this future, and so could never get its turn.
            settle()
        elif in_turn:
            self.soon(settle)
        else:
            with self._lock:
                self._start(settle)
        return future

    def soon(self, work: Callable[[], None]) -> None:
        """Calls `work` on the group's thread for futures, after those that are already due."""
        with self._lock:
            if self._closed:
                return self._start(work)
            self._queue.put(work)
            starts, self._serving = not self._serving, True
            if starts:
                self._start(self._serve)

    def close(self) -> None:
        """Waits for callbacks: a thread that is inside torch at exit aborts the process."""
        with self._lock:
            self._closed = True
            self._queue.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _new(self, kind: Any) -> Any:
        return kind(devices=self._device.future_devices()) if self._device else kind()

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            debts.runs_callbacks = True
            if self._device:
                self._device.enter_thread()
            work()

        thread = threading.Thread(target=run, name="hetccl-future", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _serve(self) -> None:
        while settle := self._queue.get():
            settle()
            # It holds the call's tensors.
            del settle
