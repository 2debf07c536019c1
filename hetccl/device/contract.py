"""The interfaces between hetccl and a vendor's backend, which wraps one device and one library.

`Backend` is enough for CPU ranks. `DeviceBackend` adds streams and events, and `DirectBackend` adds
device memory that can be shared. Outside plug-ins subclass the classes in hetccl/backend.py.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch

from ..errors import HetcclError
from ..planner.topology import Library
from .compiler import Compiler
from .memory import PAGE, HostMemory, Place
from .native_call import DriverCalls, LibraryCalls, Signals

if TYPE_CHECKING:
    from torch.distributed import Store

    from .segments import Segment, Segments

T = TypeVar("T")

# The timeout that a library is given. It never fires, since hetccl times the library's calls.
NEVER = timedelta(days=20)


@dataclass(frozen=True)
class Joining:
    """What one rank needs in order to create the library's communicator with the other members."""

    store: Store
    rank: int
    size: int
    world_ranks: list[int]
    name: str  # the same on every member, and unique in the job
    address: str  # the IP address at which the other members reach this host
    options: Any = None  # the group's `pg_options`, if they are of the backend's `options_type`


class Backend(ABC):
    """A vendor's library. A Backend that is not a DeviceBackend computes on the host, in C."""

    # With no HETCCL_DEVICE, the available backend with the highest preference is used.
    preference: int
    device_type: str
    library: Library
    device: torch.device
    # The device's PCI address, as in 0000:3b:00.0, if known. It is used to find the nearest NIC.
    pci_address = ""
    # Whether `abort()` on the library's communicator ends its calls. If not, hetccl abandons the
    # communicator after a failure.
    can_abort = True
    # Whether the library connects each of its algorithms only at the first call that uses it.
    connects_lazily = False
    # The name of the torch dtype for the kind of FP8 that the device computes in.
    fp8 = "float8_e4m3fn"
    # The PCI vendor ID and class codes of the vendor's cards. `hetccl doctor` uses them to find
    # cards that torch cannot see.
    pci_ids: tuple[str, tuple[str, ...]] = ("", ())

    @abstractmethod
    def __init__(self, index: int | None, rank: int) -> None:
        """Opens device `index`. If that is None, chooses a device for the world rank `rank`."""

    @classmethod
    @abstractmethod
    def unavailable(cls) -> str | None:
        """The reason why this process cannot use the backend, or None if it can."""

    def library_version(self) -> str:
        """The library's version. Ranks can share a domain only if their versions are equal."""
        return ""

    @abstractmethod
    def join(self, joining: Joining) -> Any:
        """Creates the library's communicator, as a c10d backend.

        The c10d backend must never time out or end the process, since hetccl handles failures.
        """

    def devices(self) -> list[tuple[str, int]]:
        """The name and the memory size, in bytes, of each device that this process sees."""
        return []

    def options_type(self) -> type | None:
        """The class of the `pg_options` that `join` honours."""
        return None

    def is_opaque(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is stored in a vendor's own layout, which its strides do not show."""
        return False

    def segments(self) -> Segments | None:
        """A new, empty set of registered memory, or None if peers cannot work on this rank's."""
        return None

    def pool_allocator(self) -> Any:
        """The allocator for a `torch.cuda.MemPool` that is to be registered. None is torch's."""
        return None

    def lasting_memory(self, nbytes: int) -> torch.Tensor:
        """A uint8 tensor on the device, for a buffer that outlives the call that first needs it."""
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def capturing(self) -> bool:
        """Whether the current stream is capturing a graph."""
        return False


class Event(Protocol):
    """A point in a stream, as a CUDA event is."""

    def query(self) -> bool:
        """Whether the stream has passed the point."""


class Stream(ABC):
    """A queue of device work that runs in order, as a CUDA stream does."""

    # The stream as the driver names it. Native calls receive this value.
    handle: int
    # The native calls with which the stream waits for a counter, and sets one.
    signals: Signals

    @abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """Makes this the stream on which the calling thread's torch operations run."""

    @abstractmethod
    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        """Queues a copy. Either place may be in host memory or in device memory."""

    @abstractmethod
    def record_event(self) -> Event: ...

    @abstractmethod
    def wait_event(self, event: Event) -> None: ...

    @abstractmethod
    def wait_stream(self, other: Stream) -> None:
        """Orders later work after all that `other` holds now. One thread may call it at a time."""

    @abstractmethod
    def synchronize(self) -> None: ...


class DeviceBackend(Backend):
    """A backend whose tensors live on a device."""

    # Names the physical device, in the same way in every process.
    identity: str
    # Two ranks with the same seat cannot join one communicator of the library. The seat is usually
    # the identity, since NCCL takes only one rank for each device.
    seat: str
    # The driver's functions, if the C core can call them directly.
    driver_calls: DriverCalls | None = None
    # Whether a stream that waits for a counter usually leaves the other streams running.
    isolates_streams = False
    # How many multiprocessors the device has, if it runs hetccl's kernels.
    multiprocessors = 0

    @property
    def reaches(self) -> list[str]:
        """The identities of the devices whose memory this rank can map for `ipc`."""
        return []

    def compiler(self) -> Compiler | None:
        """The compiler for hetccl's own kernels, or None if the device runs only torch's."""
        return None

    def allocation_of(self, address: int) -> Segment:
        """The allocation that holds a tensor's address, with a handle by which peers can read it.

        Raises HetcclError if they cannot.
        """
        raise HetcclError("its backend shares only memory that hetccl has allocated")

    def sample(self) -> AbstractContextManager[str]:
        """Holds a block that other ranks can try to map, and gives its handle, or "" for none."""
        return nullcontext("")

    def try_sample(self, identity: str, handle: str) -> str:
        """Why the `sample` of a device outside `reaches` cannot be mapped, or "" if it can."""
        return "the backend maps only the devices that it sees"

    def library_calls(self, library: Any) -> LibraryCalls | None:
        """The library's C functions, bound to a communicator from `join`, if available.

        The communicator must already have made one call, since torch creates it lazily.
        """
        return None

    @abstractmethod
    def enter_thread(self) -> None:
        """Prepares one of hetccl's own threads to use the device."""

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """Makes the device current on the calling thread, for the length of the `with` block."""

    @abstractmethod
    def stream(self, on_error: Callable[[Exception], None]) -> AbstractContextManager[Stream]:
        """Lends hetccl a stream, which must be idle when it is given back.

        If queued work fails, `on_error` is called before any later counter is set.
        """

    @abstractmethod
    def copying_stream(self) -> AbstractContextManager[Stream]:
        """Lends a stream for copies. No collective, of any group, can hold that stream up."""

    @abstractmethod
    def callers_stream(self) -> Stream | None:
        """The calling thread's current stream, or None if hetccl cannot run collectives on it.

        The same stream always gives the same object.
        """

    def beside_capture(self) -> AbstractContextManager[object]:
        """Lets a thread that is capturing a graph allocate and pin, for the length of the block."""
        return nullcontext()

    def is_active(self) -> bool:
        """Whether the device is already current, so that native calls do not need `active`."""
        return False

    @abstractmethod
    def can_wait(self, first: int, last: int) -> bool:
        """Whether a stream can wait for a counter that goes from `first` to `last`.

        The two values have not been reduced to the counter's 32 bits, so a backend can tell whether
        the counter wraps between them. If the stream cannot wait, a thread waits instead.
        """

    @abstractmethod
    def can_fold(self, dtype: torch.dtype) -> bool:
        """Whether the device's kernels compute exactly in `dtype`. If not, the host reduces."""

    @abstractmethod
    def record_event(self) -> Event:
        """Records an event on the calling thread's current stream."""

    @abstractmethod
    def wait_event(self, event: Event) -> None:
        """Makes the calling thread's current stream wait for the event."""

    @abstractmethod
    def future_devices(self) -> list[torch.device]:
        """The `devices` argument for a torch Future, which then orders their streams."""

    @abstractmethod
    def host_tensor(self, like: torch.Tensor) -> torch.Tensor:
        """A contiguous CPU tensor shaped like `like`, pinned so that copies do not block."""

    @abstractmethod
    def pinned(self, memory: HostMemory) -> AbstractContextManager[int]:
        """Pins host memory for the device, and gives the address at which streams see it."""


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
