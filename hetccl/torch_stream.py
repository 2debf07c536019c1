"""A stream made of what torch has for every device: copies, events, and a thread that follows."""

from __future__ import annotations

import ctypes
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from . import _core
from .contracts import Stream
from .marks import Mark
from .memory import Place
from .views import tensor_at


class TorchStream(Stream):
    """It cannot wait for a counter, so whoever queues work has already waited on the host."""

    def __init__(self, runtime: Any, stream: Any, device: torch.device) -> None:
        self._runtime, self._stream, self._device = runtime, stream, device
        self._signals: queue.SimpleQueue[tuple[Mark | None, int, int] | None] = queue.SimpleQueue()

    @contextmanager
    def followed(
        self, enter_thread: Callable[[], None], on_error: Callable[[Exception], None]
    ) -> Iterator[Stream]:
        """Runs the thread that sets counters."""
        self._enter_thread, self._on_error = enter_thread, on_error
        follower = threading.Thread(target=self._follow, name="hetccl-event", daemon=True)
        follower.start()
        try:
            yield self
        finally:
            self._signals.put(None)
            follower.join()

    def current(self) -> AbstractContextManager[object]:
        directed: AbstractContextManager[object] = self._runtime.stream(self._stream)
        return directed

    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        with self.current(), torch.inference_mode():
            data = tensor_at(source, nbytes, torch.uint8)
            tensor_at(target, nbytes, torch.uint8).copy_(data, non_blocking=True)

    def set_counter(self, address: int, value: int) -> None:
        try:
            mark = Mark(self._stream, self._device)
        except Exception as error:
            self._on_error(error)
            mark = None
        self._signals.put((mark, address, value))

    def write_64(self, address: int, value: int) -> None:
        ctypes.c_uint64.from_address(address).value = value

    def synchronize(self) -> None:
        self._stream.synchronize()

    def _follow(self) -> None:
        self._enter_thread()
        while signal := self._signals.get():
            mark, address, value = signal
            try:
                if mark:
                    mark.event.synchronize()
            except Exception as error:
                self._on_error(error)
            _core.counter_set(address, value)
