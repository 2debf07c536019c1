"""DeepEP's two event classes, with which callers order one stream after another."""

from __future__ import annotations

import torch

from ..device.event import PooledEvent


class EventHandle:
    """An event recorded on the current stream at construction. Does nothing on a CPU rank."""

    def __init__(self) -> None:
        device = torch.accelerator.current_accelerator()
        self._runtime = device and getattr(torch, device.type)
        self._event = None
        if self._runtime and self._runtime.is_initialized():
            stream = self._runtime.current_stream()
            self._event = PooledEvent(stream, stream.device)

    def current_stream_wait(self) -> None:
        if self._event and self._runtime:
            self._runtime.current_stream().wait_event(self._event.event)


class EventOverlap:
    """Wraps an optional event. In a `with` block, the current stream waits for it at the end."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: object = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        if self.event:
            self.event.current_stream_wait()

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *error: object) -> None:
        self.current_stream_wait()
