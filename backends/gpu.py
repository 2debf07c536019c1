"""What the NVIDIA and AMD backends share: `torch.cuda` and `ProcessGroupNCCL`.

They share device memory through the same public contract as an outside plug-in. What they add is
private: streams that wait for counters and set them, and native calls to the driver and library.
"""

from __future__ import annotations

import copy
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist

from hetccl.backend import IpcBackend, RdmaBackend
from hetccl.common import torch_internals
from hetccl.device.contract import NEVER, Event, Joining, Stream
from hetccl.device.graph import follow_graphs
from hetccl.device.memory import PAGE, HostMemory
from hetccl.device.native_call import DriverCalls, LibraryCalls
from hetccl.device.stream import WrappedStream
from hetccl.errors import HetcclError

from . import nccl
from .environment import overridden

NCCL_LACKS = frozenset({"int16", "band", "bor", "bxor"})
# CUDA and HIP give these constants the same values.
PORTABLE_AND_MAPPED = 3
LAZY_PEER_ACCESS = 1
NON_BLOCKING = 1
HIGH_PRIORITY = -1
CAPTURE_RELAXED = 2
IPC_HANDLE_BYTES = 64

# torch reads these variables when it creates a ProcessGroupNCCL. Left on, they would end the
# process on any failure, where hetccl raises an error.
_WITHOUT_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
}

# Streams are reused and never destroyed, since torch's allocator may still record events on them.
_spare_streams: dict[torch.device, list[Stream]] = {}


class GpuStream(WrappedStream):
    """A stream that waits for counters and sets them through the driver, with no helper thread."""

    def __init__(self, driver: Any, stream: torch.cuda.Stream, backend: GpuBackend) -> None:
        super().__init__(torch.cuda, stream, backend.device)
        self._driver, self.handle = driver, stream.cuda_stream
        self.signals = backend.driver_calls.signals


class GpuBackend(IpcBackend, RdmaBackend):
    """A GPU that torch calls `cuda`. A subclass supplies the calls to its vendor's driver."""

    preference = 10
    device_type = "cuda"
    connects_lazily = True
    driver_calls: DriverCalls

    def __init__(self, index: int | None, rank: int) -> None:
        super().__init__(index, rank)
        self._queries = torch_internals.GpuQueries()
        follow_graphs(torch.cuda.CUDAGraph)
        self.multiprocessors = torch.cuda.get_device_properties(self._index).multi_processor_count
        self._callers_streams: dict[int, Stream] = {}
        # NCCL accepts several ranks on one GPU if it is told to, or takes them for different hosts.
        shares = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        self.pci_address = self._pci_address_of(self._index)
        self.seat = f"{self._card()}/{os.environ.get('NCCL_HOSTID', '')}/{rank if shares else ''}"

    def _card(self) -> str:
        """Names the GPU as the library does, when it refuses two ranks on one."""
        return self.identity

    def _pci_address_of(self, index: int) -> str:
        gpu: Any = torch.cuda.get_device_properties(index)
        return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"

    def can_access_peer(self, index: int) -> bool:
        return torch.cuda.can_device_access_peer(self._index, index)

    @contextmanager
    def sample(self) -> Iterator[str]:
        with self.allocated(PAGE) as block:
            handle = ""
            # A driver without IPC must not stop a job that needs none.
            with suppress(HetcclError):
                handle = self.handle(block).hex()
            yield handle

    def try_sample(self, identity: str, handle: str) -> str:
        if identity in map(self._identity, range(torch.cuda.device_count())):
            return "the driver says that the two are not peers"
        try:
            with self._held(lambda: self.open_ipc(bytes.fromhex(handle)), self.close_ipc):
                return ""
        except HetcclError as error:
            return str(error)

    def library_version(self) -> str:
        return ".".join(map(str, torch.cuda.nccl.version()))

    def options_type(self) -> type:
        return dist.ProcessGroupNCCL.Options

    def join(self, joining: Joining) -> Any:
        kind: Any = dist.ProcessGroupNCCL
        options = copy.copy(joining.options) or kind.Options()
        options._timeout = NEVER
        with overridden(_WITHOUT_WATCHDOG):
            return kind(joining.store, joining.rank, joining.size, options)

    def library_calls(self, library: Any) -> LibraryCalls | None:
        return nccl.calls_on(library, torch_internals.loaded_library_path())

    def can_fold(self, dtype: torch.dtype) -> bool:
        return True

    @contextmanager
    def stream(self, on_error: Callable[[Exception], None]) -> Iterator[Stream]:
        spare = _spare_streams.setdefault(self.device, [])
        if spare:
            stream = spare.pop()
        else:
            # A stream from torch's pool could also be handed to the user, whose work would then be
            # stuck behind a wait for a counter.
            with self.active():
                stream = self._wrap(torch.cuda.ExternalStream(self._new_stream(), self.device))
        yield stream
        spare.append(stream)

    def copying_stream(self) -> AbstractContextManager[Stream]:
        return self.stream(lambda error: None)

    # The next five methods run in every collective. They avoid the public functions of torch.cuda,
    # which take microseconds.

    def callers_stream(self) -> Stream:
        handle = self._queries.current_stream_handle(self._index)
        if handle not in self._callers_streams:
            self._callers_streams[handle] = self._wrap(torch.cuda.current_stream(self.device))
        return self._callers_streams[handle]

    def is_active(self) -> bool:
        return self._queries.current_device() == self._index

    def capturing(self) -> bool:
        return self._queries.is_capturing()

    def record_event(self) -> Event:
        return self.callers_stream().record_event()

    def wait_event(self, event: Event) -> None:
        self.callers_stream().wait_event(event)

    def lasting_memory(self, nbytes: int) -> torch.Tensor:
        # The caller's thread may be allocating from a pool in which hetccl must keep no memory,
        # as torch.compile's is while it warms a graph up.
        stream, allocate = self.callers_stream(), super().lasting_memory
        # What is allocated on a stream that is capturing belongs to the graph.
        on_stream = nullcontext if self.capturing() else stream.current
        made: Future[torch.Tensor] = Future()

        def on_another_thread() -> None:
            try:
                self.enter_thread()
                with self.active(), on_stream():
                    made.set_result(allocate(nbytes))
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=on_another_thread, daemon=True).start()
        return made.result()

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        before = self._exchange_capture_mode(CAPTURE_RELAXED)
        try:
            yield
        finally:
            self._exchange_capture_mode(before)

    def pinned(self, memory: HostMemory) -> AbstractContextManager[int]:
        return self._held(lambda: self._pin(memory), lambda _: self._unpin(memory))

    # Calls to the driver. As with `free` and `close_ipc`, `_unpin` ignores errors.

    @abstractmethod
    def _new_stream(self) -> int:
        """Creates a non-blocking stream of high priority, and returns its handle."""

    @abstractmethod
    def _exchange_capture_mode(self, mode: int) -> int:
        """Sets which calls this thread may make during a capture, and returns the old mode."""

    @abstractmethod
    def _wrap(self, stream: torch.cuda.Stream) -> Stream: ...

    @abstractmethod
    def _pin(self, memory: HostMemory) -> int:
        """Pins host memory, and returns the address at which the device sees it."""

    @abstractmethod
    def _unpin(self, memory: HostMemory) -> None: ...
