"""The base of a vendor's backend. The names in `__all__` are public; see docs/vendors.md."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from .bootstrap.address import machine_identity
from .device.contract import DeviceBackend, Event, Joining, Stream
from .device.event import PooledEvent
from .device.memory import HostMemory
from .device.stream import TorchStream
from .launch import local_rank
from .planner.topology import Library

__all__ = ["Joining", "Library", "TorchBackend"]

_copying_streams: dict[torch.device, Stream] = {}


class TorchBackend(DeviceBackend):
    """A device that is driven through `torch.<device_type>` alone, and staged through the host.

    A subclass gives `device_type`, `library` and `join`.
    """

    preference = 5

    def __init__(self, index: int | None, rank: int) -> None:
        self._runtime: Any = getattr(torch, self.device_type)
        count = self._runtime.device_count()
        if index is None:
            index = self._default_index(rank) % count
        elif index >= count:
            raise ValueError(
                f"HETCCL_DEVICE={self.device_type}:{index}, but this process sees {count} devices"
            )
        self._index = index
        self.device = torch.device(self.device_type, index)
        self.identity = self.seat = self._identity(index)
        self.reaches = []

    def _default_index(self, rank: int) -> int:
        """The device that the program has chosen, or the one that it is likely to choose next."""
        current = self._runtime.current_device() if self._runtime.is_initialized() else None
        if current:
            return int(current)
        launched = local_rank()
        if launched is not None:
            return launched
        return rank if current is None else int(current)

    def _identity(self, index: int) -> str:
        uuid = getattr(self._runtime.get_device_properties(index), "uuid", "")
        return f"{machine_identity()}/{self.device_type}/{index}/{uuid}"

    @classmethod
    def unavailable(cls) -> str | None:
        if not hasattr(torch, cls.device_type):
            return f"torch has no {cls.device_type} devices; install the vendor's extension"
        if not getattr(torch, cls.device_type).is_available():
            return f"torch finds no {cls.device_type} device"
        return None

    def devices(self) -> list[tuple[str, int]]:
        found = map(self._runtime.get_device_properties, range(self._runtime.device_count()))
        return [(card.name, card.total_memory) for card in found]

    def enter_thread(self) -> None:
        self._runtime.set_device(self._index)

    def active(self) -> AbstractContextManager[object]:
        guard: AbstractContextManager[object] = self._runtime.device(self._index)
        return guard

    @contextmanager
    def stream(self, on_error: Callable[[Exception], None]) -> Iterator[Stream]:
        own = self._runtime.Stream(self.device)
        with TorchStream(self._runtime, own, self.device).followed(
            self.enter_thread, on_error
        ) as stream:
            yield stream

    def copying_stream(self) -> AbstractContextManager[Stream]:
        # torch deals streams from a ring for each priority. This one is never a library's as well.
        if self.device not in _copying_streams:
            own = self._runtime.Stream(self.device, priority=-1)
            _copying_streams[self.device] = TorchStream(self._runtime, own, self.device)
        return nullcontext(_copying_streams[self.device])

    def callers_stream(self) -> Stream | None:
        return None

    def can_wait(self, first: int, last: int) -> bool:
        return False

    def can_fold(self, dtype: torch.dtype) -> bool:
        # Some devices do the other types' arithmetic in float32, with only a warning.
        return dtype in (torch.float32, torch.float16, torch.bfloat16)

    def record_event(self) -> Event:
        return PooledEvent(self._runtime.current_stream(self.device), self.device)

    def wait_event(self, event: Event) -> None:
        assert isinstance(event, PooledEvent)
        self._runtime.current_stream(self.device).wait_event(event.event)

    def capturing(self) -> bool:
        # A device that has no graphs has no such function.
        return bool(getattr(self._runtime, "is_current_stream_capturing", bool)())

    def future_devices(self) -> list[torch.device]:
        return [self.device]

    def host_tensor(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    def pinned(self, memory: HostMemory) -> AbstractContextManager[int]:
        return nullcontext(memory.address)
