"""Copies between a connector's memory and the caller's tensors, beside the caller's compute."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from ..common.worker import Then, Worker
from ..device.contract import Backend, DeviceBackend, Event
from ..device.memory import HostMemory


class Copier:
    def __init__(
        self, backend: Backend, memory: HostMemory, timeout: float, cleanup: ExitStack
    ) -> None:
        self.device = backend.device
        self._backend = backend if isinstance(backend, DeviceBackend) else None
        if self._backend:
            self._stream = cleanup.enter_context(self._backend.copying_stream())
            cleanup.enter_context(self._backend.pinned(memory))
        self._worker = Worker("copy", self.enter_thread)
        cleanup.callback(self._worker.close, timeout)

    def enter_thread(self) -> None:
        if self._backend:
            self._backend.enter_thread()

    def record_event(self) -> Event | None:
        """The point in the caller's stream from which its tensors may be used."""
        return self._backend.record_event() if self._backend else None

    @contextmanager
    def after(self, event: Event | None) -> Iterator[None]:
        if event is None:
            yield
        else:
            self._stream.wait_event(event)
            with self._stream.current():
                yield

    def copy(self, target: Tensor, source: Tensor, event: Event | None, then: Then) -> None:
        self._worker.submit(partial(self._copy, target, source, event), then)

    def _copy(self, target: Tensor, source: Tensor, event: Event | None) -> None:
        with self.after(event), torch.inference_mode():
            target.copy_(source, non_blocking=True)
        if self._backend:
            self._stream.synchronize()
