"""What plug-ins implement: a backend for each vendor, and a transport for each kind of link.

They are found through the entry-point groups `hetccl.backends` and `hetccl.transports`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from .card import Card
from .memory import HostMemory
from .topology import Library

if TYPE_CHECKING:
    import torch
    from torch.distributed import Store

    from .link import Link, Meeting


class Backend(ABC):
    """A vendor's library. A plain Backend computes on the host, in the C core."""

    # With no HETCCL_DEVICE, the available backend with the highest preference is used.
    preference: int
    device_type: str
    library: Library
    device: torch.device

    @abstractmethod
    def __init__(self, index: int | None, rank: int) -> None:
        """Takes device `index`, or else the one that suits world rank `rank`."""

    @classmethod
    @abstractmethod
    def unavailable(cls) -> str | None:
        """Why this process cannot use the backend, if it cannot."""

    def library_version(self) -> str:
        """Ranks join one domain only if this is the same."""
        return ""

    @abstractmethod
    def join(self, store: Store, rank: int, size: int, address: str) -> Any:
        """A c10d backend of the library that never times out, nor ends the process, by itself."""


class Event(Protocol):
    def query(self) -> bool: ...


class Stream(ABC):
    """An in-order queue on the device. Counters are words in pinned host memory."""

    @abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """Directs the thread's torch operations to this stream."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Between any two addresses, on the host or the device."""

    @abstractmethod
    def wait_counter(self, address: int, value: int) -> None:
        """Until the counter is at least `value`, in wrapping 32-bit arithmetic."""

    @abstractmethod
    def set_counter(self, address: int, value: int) -> None:
        """Once all earlier writes are visible."""

    @abstractmethod
    def write_64(self, address: int, value: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...


class DeviceBackend(Backend):
    """A vendor whose tensors live on a device. Its blocks of memory are uint8 tensors."""

    identity: str
    reaches: list[str]
    seat: str

    @abstractmethod
    def enter_thread(self) -> None:
        """Prepares one of hetccl's own threads to use the device."""

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """Lets any thread use streams for a while, and leaves its current device as it was."""

    @abstractmethod
    def stream(self) -> AbstractContextManager[Stream]:
        """A stream that nothing else uses. It must be idle when it is given back."""

    @abstractmethod
    def callers_stream(self) -> Stream:
        """The calling thread's current stream; the same object each time for the same stream."""

    @abstractmethod
    def mark(self) -> Event:
        """An event on the calling thread's current stream."""

    @abstractmethod
    def follow(self, event: Event) -> None:
        """Orders the calling thread's current stream after the event."""

    @abstractmethod
    def capturing(self) -> bool:
        """Whether the current stream is recording a graph."""

    @abstractmethod
    def future(self) -> torch.futures.Future[Any]:
        """A future that orders its consumers after the stream on which it is completed."""

    @abstractmethod
    def host_tensor(self, like: torch.Tensor) -> torch.Tensor:
        """A contiguous CPU tensor that the device can copy without blocking the host."""

    @abstractmethod
    def pinned(self, memory: HostMemory) -> AbstractContextManager[int]:
        """Lets the device reach host memory, and gives the device's address for it."""

    @abstractmethod
    def allocated(self, nbytes: int) -> AbstractContextManager[tuple[torch.Tensor, bytes]]:
        """A block from the driver, never from torch's allocator, and a handle to it."""

    @abstractmethod
    def opened(self, handle: bytes, nbytes: int) -> AbstractContextManager[torch.Tensor]:
        """Maps another process's block."""


class Transport(ABC):
    name: str
    # With HETCCL_TRANSPORT=auto, a pair of ranks takes the highest that can join them.
    preference: int
    # Whether its ends meet over a Unix socket, which can carry descriptors.
    local: bool
    # Whether its slots are device memory, and how many rings of them each end pays for.
    direct: bool
    rings: int

    @abstractmethod
    def refusal(self, one: Card, other: Card) -> str | None:
        """Why it cannot join two ranks, if it cannot. The same for either order."""

    @abstractmethod
    def best_slot_bytes(self, one: Card, other: Card) -> int:
        """The slot beyond which it gets no faster."""

    @abstractmethod
    def connect(self, meeting: Meeting) -> Link:
        """Called at both ends at once."""
