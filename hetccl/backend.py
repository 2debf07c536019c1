"""The base classes for a vendor's backend. docs/vendors.md says which members are public.

A subclass of `TorchBackend` works at once, but its data is staged through host memory. Subclassing
`IpcBackend`, `RdmaBackend` or both lets data go from device to device instead.
"""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from .bootstrap.address import machine_identity
from .common import torch_internals
from .device.contract import DeviceBackend, DirectBackend, Event, Joining, Stream
from .device.event import PooledEvent
from .device.memory import HostMemory
from .device.stream import TorchStream
from .launch import local_rank
from .planner.topology import Library

__all__ = ["IpcBackend", "Joining", "Library", "RdmaBackend", "TorchBackend"]

_copying_streams: dict[torch.device, Stream] = {}


class TorchBackend(DeviceBackend):
    """A backend that uses its device only through `torch.<device_type>`, as in `torch.xpu`.

    A subclass defines `device_type`, `library` and `join`. torch's streams cannot wait for a
    counter or set one, so hetccl's threads do both, with the help of events.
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

    def _default_index(self, rank: int) -> int:
        """The device that the program has chosen, or else is likely to choose next."""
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
        return [(device.name, device.total_memory) for device in found]

    def enter_thread(self) -> None:
        self._runtime.set_device(self._index)

    def active(self) -> AbstractContextManager[object]:
        guard: AbstractContextManager[object] = self._runtime.device(self._index)
        return guard

    @contextmanager
    def stream(self, on_error: Callable[[Exception], None]) -> Iterator[Stream]:
        own = self._runtime.Stream(self.device)
        stream = TorchStream(self._runtime, own, self.device)
        with stream.setting_counters(self.enter_thread, on_error):
            yield stream

    def copying_stream(self) -> AbstractContextManager[Stream]:
        # torch hands out streams from a fixed pool for each priority. Asking for high priority
        # keeps this stream from also being one that a library runs its collectives on.
        if self.device not in _copying_streams:
            own = self._runtime.Stream(self.device, priority=-1)
            _copying_streams[self.device] = TorchStream(self._runtime, own, self.device)
        return nullcontext(_copying_streams[self.device])

    def callers_stream(self) -> Stream | None:
        return None

    def can_wait(self, first: int, last: int) -> bool:
        return False

    def can_fold(self, dtype: torch.dtype) -> bool:
        # For other dtypes, some devices compute in float32 and give only a warning.
        return dtype in (torch.float32, torch.float16, torch.bfloat16)

    def record_event(self) -> Event:
        return PooledEvent(self._runtime.current_stream(self.device), self.device)

    def wait_event(self, event: Event) -> None:
        assert isinstance(event, PooledEvent)
        self._runtime.current_stream(self.device).wait_event(event.event)

    def capturing(self) -> bool:
        # A device without graphs lacks the function, and `bool()` then answers False.
        return bool(getattr(self._runtime, "is_current_stream_capturing", bool)())

    def future_devices(self) -> list[torch.device]:
        return [self.device]

    def host_tensor(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    def pinned(self, memory: HostMemory) -> AbstractContextManager[int]:
        return nullcontext(memory.address)

    def as_tensor(self, address: int, nbytes: int) -> torch.Tensor:
        # A peer's memory is also labelled as this rank's device, so that kernels on it run here.
        storage = torch_internals.storage_at(address, self.device, nbytes)
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)


class IpcBackend(TorchBackend, DirectBackend):
    """A backend whose ranks on one host can map each other's device memory, for `ipc`.

    A subclass adds `allocate`, `free` and the four abstract methods below.
    """

    @abstractmethod
    def can_access_peer(self, index: int) -> bool:
        """Whether this rank's device can read and write the memory of another device, `index`."""

    @abstractmethod
    def export_ipc(self, address: int) -> bytes:
        """A handle with which another process on this host can map a block from `allocate`."""

    @abstractmethod
    def open_ipc(self, handle: bytes) -> int:
        """Maps another process's block, and returns the block's address in this process."""

    @abstractmethod
    def close_ipc(self, address: int) -> None:
        """Unmaps a block that `open_ipc` mapped. It must not raise."""

    # The rest is private to hetccl.

    @property
    def reaches(self) -> list[str]:
        with self.active():
            return [
                self._identity(other)
                for other in range(self._runtime.device_count())
                if other == self._index or self.can_access_peer(other)
            ]

    def _identity(self, index: int) -> str:
        # The index is left out where possible, since two ranks may number the devices differently.
        uuid = getattr(self._runtime.get_device_properties(index), "uuid", "")
        return str(uuid) or super()._identity(index)

    def handle(self, block: torch.Tensor) -> bytes:
        """The IPC handle of a block from `allocated`."""
        with self.active():
            return self.export_ipc(block.data_ptr())

    @contextmanager
    def opened(self, handle: bytes, nbytes: int) -> Iterator[torch.Tensor]:
        """Keeps another process's block mapped, as a tensor."""
        with self._held(lambda: self.open_ipc(handle), self.close_ipc) as address:
            yield self.as_tensor(address, nbytes)


class RdmaBackend(TorchBackend, DirectBackend):
    """A backend whose device memory a NIC can read and write, for `rdma` without staging.

    A subclass adds `allocate`, `free` and `export_dma_buf`.
    """

    # Whether a kernel can miss data that a NIC has reported as written. If so, the NIC reads a few
    # bytes back from the device before each message is handed over. True is always safe.
    needs_flush = True

    @abstractmethod
    def export_dma_buf(self, address: int, nbytes: int) -> tuple[int, int]:
        """A dma-buf's file descriptor for a block from `allocate`, and the block's offset in it.

        Raises HetcclError if the driver has no dma-buf. hetccl then tries to register the block by
        its address, and failing that stages through the host.
        """

    def close_dma_buf(self, fd: int) -> None:
        """Releases a descriptor from `export_dma_buf`. The block itself stays in use."""
        os.close(fd)

    # The rest is private to hetccl.

    # The advice in the warning for a host whose NICs cannot reach the device.
    direct_cure = "check that the device's driver can share its memory with a NIC"

    def dma_buf(self, block: torch.Tensor) -> AbstractContextManager[tuple[int, int]]:
        """Holds a dma-buf for a block from `allocated`, as a descriptor and an offset."""
        return self._held(
            lambda: self.export_dma_buf(block.data_ptr(), block.nbytes),
            lambda exported: self.close_dma_buf(exported[0]),
        )
