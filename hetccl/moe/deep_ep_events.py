"""DeepEP's two classes for ordering streams."""

from __future__ import annotations

import torch

from ..device.event import PooledEvent


class EventHandle:
    """The point that the current stream has been given. On a CPU rank it is nothing."""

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
    """As a context, it makes the current stream wait when the block ends."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: object = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        if self.event:
            self.event.current_stream_wait()

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *error: object) -> None:
        self.current_stream_wait()
