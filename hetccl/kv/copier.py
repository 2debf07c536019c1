"""Copies between a connector's host memory and the caller's tensors."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from torch import Tensor

from ..common.worker import Then, Worker
from ..device.contract import Backend, DeviceBackend, Event
from ..device.memory import HostMemory


class Copier:
    """A thread and a side stream for copies, so that they overlap the caller's compute.

    A CPU rank has only the thread, and its events are None.
    """

    def __init__(
        self, backend: Backend, memory: HostMemory, timeout: float, cleanup: ExitStack
    ) -> None:
        self.device = backend.device
        self._backend = backend if isinstance(backend, DeviceBackend) else None
        if self._backend:
            self._stream = cleanup.enter_context(self._backend.copying_stream())
            cleanup.enter_context(self._backend.pinned(memory))
        self._worker = Worker("copy", self._enter_thread)
        cleanup.callback(self._worker.close, timeout)

    def record_event(self) -> Event | None:
        """Records an event on the caller's stream, after which a copy may touch its tensors."""
        return self._backend.record_event() if self._backend else None

    def copy(self, target: Tensor, source: Tensor, event: Event | None, then: Then) -> None:
        """Queues a copy that starts after `event`. Calls `then` once the copy has completed."""
        self._worker.submit(partial(self._copy, target, source, event), then)

    def _enter_thread(self) -> None:
        if self._backend:
            self._backend.enter_thread()

    def _copy(self, target: Tensor, source: Tensor, event: Event | None) -> None:
        if event is not None:
            self._stream.wait_event(event)
        with self._stream.current() if self._backend else nullcontext(), torch.inference_mode():
            target.copy_(source, non_blocking=True)
        if self._backend:
            self._stream.synchronize()
