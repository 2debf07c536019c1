"""What a backend implements: one for each vendor, with its device and its library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..planner.topology import Library
from .memory import PAGE, HostMemory, Place
from .native_call import DriverCalls, LibraryCalls, Signals

if TYPE_CHECKING:
    import torch
    from torch.distributed import Store

T = TypeVar("T")

# For a library's own timeout, since hetccl times its calls.
NEVER = timedelta(days=20)


@dataclass(frozen=True)
class Joining:
    """One rank's part in making a communicator of the vendor's library."""

    store: Store
    rank: int
    size: int
    world_ranks: list[int]
    name: str  # the same on every member, and unique in the job
    address: str  # at which the other members reach this host
    options: Any = None  # the group's `pg_options`, if they are of the backend's `options_type`


class Backend(ABC):
    """A vendor's library. A plain Backend computes on the host, in the C core."""

    # With no HETCCL_DEVICE, the available backend with the highest preference is used.
    preference: int
    device_type: str
    library: Library
    device: torch.device
    # Where the device sits, as in 0000:3b:00.0, if that is known.
    pci_address = ""
    # Whether a communicator's `abort()` ends its calls. If not, a failed one is left behind.
    can_abort = True
    # The name of torch's dtype for the FP8 that it computes in.
    fp8 = "float8_e4m3fn"
    # The PCI vendor and classes of its cards, by which the doctor finds those that torch does not.
    pci_ids: tuple[str, tuple[str, ...]] = ("", ())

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
    def join(self, joining: Joining) -> Any:
        """A c10d backend of the library that never times out, nor ends the process, by itself."""

    def devices(self) -> list[tuple[str, int]]:
        """The name and the memory of each device that this process sees."""
        return []

    def options_type(self) -> type | None:
        """The class of the `pg_options` that `join` honours."""
        return None

    def is_opaque(self, tensor: torch.Tensor) -> bool:
        """Whether a device tensor's memory is in a private order, whatever its strides say."""
        return False

    def capturing(self) -> bool:
        """Whether the current stream is recording a graph."""
        return False


class Event(Protocol):
    def query(self) -> bool: ...


class Stream(ABC):
    """An in-order queue on the device."""

    # What foreign calls get for a stream.
    handle: int
    signals: Signals

    @abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """Directs the thread's torch operations to this stream."""

    @abstractmethod
    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        """Between any two places, on the host or the device."""

    @abstractmethod
    def record_event(self) -> Event: ...

    @abstractmethod
    def wait_event(self, event: Event) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...


class DeviceBackend(Backend):
    """A vendor whose tensors live on a device."""

    # Names the physical device, in the same way in every process.
    identity: str
    # Two ranks with the same seat cannot join one communicator of the library. The seat is usually
    # the identity, since NCCL takes only one rank for each device.
    seat: str
    # The driver's functions, if the C core can call them directly.
    driver_calls: DriverCalls | None = None

    @property
    def reaches(self) -> list[str]:
        """The identities of the devices whose memory this rank can map for `ipc`."""
        return []

    def library_calls(self, library: Any) -> LibraryCalls | None:
        """For what `join` returned, once that has made a call."""
        return None

    @abstractmethod
    def enter_thread(self) -> None:
        """Prepares one of hetccl's own threads to use the device."""

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """Lets any thread use streams for a while, and leaves its current device as it was."""

    @abstractmethod
    def stream(self, on_error: Callable[[Exception], None]) -> AbstractContextManager[Stream]:
        """A stream for hetccl's use. It must be idle when it is given back.

        `on_error` hears of work that fails after it was queued, before any later counter is set.
        """

    @abstractmethod
    def copying_stream(self) -> AbstractContextManager[Stream]:
        """A stream for copies, which no collective of any group can hold up."""

    @abstractmethod
    def callers_stream(self) -> Stream | None:
        """The thread's current stream, if calls can run on it; one object for one stream."""

    def is_active(self) -> bool:
        """Whether this thread can make foreign calls without `active`."""
        return False

    @abstractmethod
    def can_wait(self, first: int, last: int) -> bool:
        """Whether a stream can wait for a counter that goes from `first` to `last`.

        Those are not yet reduced to 32 bits. Where it cannot, a thread waits for it.
        """

    @abstractmethod
    def can_fold(self, dtype: torch.dtype) -> bool:
        """Whether torch's kernels for the device are exact in `dtype`. If not, the host folds."""

    @abstractmethod
    def record_event(self) -> Event:
        """An event on the calling thread's current stream."""

    @abstractmethod
    def wait_event(self, event: Event) -> None:
        """Orders the calling thread's current stream after the event."""

    @abstractmethod
    def future_devices(self) -> list[torch.device]:
        """Those on whose streams a future orders its consumers."""

    @abstractmethod
    def host_tensor(self, like: torch.Tensor) -> torch.Tensor:
        """A contiguous CPU tensor that the device can copy without blocking the host."""

    @abstractmethod
    def pinned(self, memory: HostMemory) -> AbstractContextManager[int]:
        """Lets the device reach host memory, and gives its streams' address for it."""


class DirectBackend(DeviceBackend):
    """A backend that can keep a link's slots in device memory, so that no data is staged.

    This class holds what `IpcBackend` and `RdmaBackend`, in hetccl/backend.py, have in common.
    """

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Allocates a block of device memory, and returns its page-aligned address. Public.

        `nbytes` is a whole number of pages. The block must come from the driver: torch's allocator
        packs many tensors into one allocation, and sharing the block would expose them all.
        """

    @abstractmethod
    def free(self, address: int) -> None:
        """Frees a block from `allocate`. It may wait for the device, and must not raise. Public."""

    @abstractmethod
    def as_tensor(self, address: int, nbytes: int) -> torch.Tensor:
        """A flat uint8 tensor that views device memory without owning it. Public."""

    @contextmanager
    def allocated(self, nbytes: int) -> Iterator[torch.Tensor]:
        """Holds a new block of at least `nbytes`, as a tensor."""
        nbytes += -nbytes % PAGE
        with self._held(lambda: self.allocate(nbytes), self.free) as address:
            yield self.as_tensor(address, nbytes)

    @contextmanager
    def _held(self, acquire: Callable[[], T], release: Callable[[T], None]) -> Iterator[T]:
        """Holds a resource of the driver's. The device is current only during the two calls."""
        with self.active():
            resource = acquire()
        try:
            yield resource
        finally:
            with self.active():
                release(resource)
