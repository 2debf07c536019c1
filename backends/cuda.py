"""NVIDIA ranks: the CUDA driver for memory and streams, and NCCL inside a domain."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from hetccl.contracts import DeviceBackend, Event, Stream
from hetccl.errors import HetcclError
from hetccl.launch import local_rank
from hetccl.memory import HostMemory
from hetccl.topology import Library

_PORTABLE_AND_MAPPED = 3
_LAZY_PEER_ACCESS = 1
_IPC_HANDLE_BYTES = 64
_HIGH_PRIORITY = -1

# torch reads these when it makes a communicator. Left on, they end the process on any failure.
_NCCL_WITHOUT_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
}


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise HetcclError(f"the CUDA driver returned {result[0].name}")
    return result[-1]


class CudaStream(Stream):
    def __init__(self, driver: Any, stream: torch.cuda.Stream) -> None:
        self._driver, self._torch = driver, stream
        self._handle = driver.CUstream(stream.cuda_stream)

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._torch)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        _checked(self._driver.cuMemcpyAsync(target, source, nbytes, self._handle))

    def wait_counter(self, address: int, value: int) -> None:
        _checked(self._driver.cuStreamWaitValue32(self._handle, address, value, 0))

    def set_counter(self, address: int, value: int) -> None:
        _checked(self._driver.cuStreamWriteValue32(self._handle, address, value, 0))

    def write_64(self, address: int, value: int) -> None:
        _checked(self._driver.cuStreamWriteValue64(self._handle, address, value, 0))

    def synchronize(self) -> None:
        _checked(self._driver.cuStreamSynchronize(self._handle))


# Streams are reused and never destroyed, since torch's allocator may still record events on them.
_spare_streams: dict[torch.device, list[CudaStream]] = {}


class CudaBackend(DeviceBackend):
    preference = 10
    device_type = "cuda"
    library = Library("nccl", frozenset({"int16", "band", "bor", "bxor"}))

    def __init__(self, index: int | None, rank: int) -> None:
        count = torch.cuda.device_count()
        if index is None:
            index = self._default_index(rank) % count
        elif index >= count:
            raise ValueError(f"HETCCL_DEVICE=cuda:{index}, but this process sees {count} GPUs")
        try:
            self._driver: Any = import_module("cuda.bindings.driver")
        except ImportError as error:
            raise ValueError(
                "hetccl drives the GPU through cuda-bindings; install the release that matches "
                f"CUDA {torch.version.cuda}, or set HETCCL_DEVICE=cpu"
            ) from error
        self.device = torch.device("cuda", index)
        self._callers_streams: dict[int, CudaStream] = {}
        torch.cuda.init()
        handle = _checked(self._driver.cuDeviceGet(index))
        self._context = _checked(self._driver.cuDevicePrimaryCtxRetain(handle))
        names = [str(torch.cuda.get_device_properties(i).uuid) for i in range(count)]
        self.identity = names[index]
        self.reaches = [
            name
            for other, name in enumerate(names)
            if other == index or torch.cuda.can_device_access_peer(index, other)
        ]
        shares = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        self.seat = f"{self.identity}/{os.environ.get('NCCL_HOSTID', '')}/{rank if shares else ''}"

    @staticmethod
    def _default_index(rank: int) -> int:
        """The device that the program has chosen, or the one that it is likely to choose next."""
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        if current:
            return int(current)
        launched = local_rank()
        if launched is not None:
            return launched
        return rank if current is None else int(current)

    @classmethod
    def unavailable(cls) -> str | None:
        if torch.version.cuda is None:
            return f"torch {torch.__version__} is not a CUDA build"
        return None if torch.cuda.is_available() else "torch finds no GPU"

    def library_version(self) -> str:
        return ".".join(map(str, torch.cuda.nccl.version()))

    def join(self, store: dist.Store, rank: int, size: int, address: str) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timedelta(days=20)
        before = {name: os.environ.get(name) for name in _NCCL_WITHOUT_WATCHDOG}
        os.environ.update(_NCCL_WITHOUT_WATCHDOG)
        try:
            return nccl(store, rank, size, options)
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    def enter_thread(self) -> None:
        _checked(self._driver.cuCtxSetCurrent(self._context))
        # Otherwise this thread's calls would spoil a graph that another is capturing.
        relaxed = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(self._driver.cuThreadExchangeStreamCaptureMode(relaxed))

    @contextmanager
    def stream(self) -> Iterator[Stream]:
        spare = _spare_streams.setdefault(self.device, [])
        stream = spare.pop() if spare else self._new_stream()
        yield stream
        spare.append(stream)

    def _new_stream(self) -> CudaStream:
        # Not one of torch's pool, where a user's work could land behind a counter wait.
        non_blocking = self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        with self.active():
            handle = _checked(self._driver.cuStreamCreateWithPriority(non_blocking, _HIGH_PRIORITY))
        return CudaStream(self._driver, torch.cuda.ExternalStream(int(handle), self.device))

    def callers_stream(self) -> Stream:
        current = torch.cuda.current_stream(self.device)
        if current.cuda_stream not in self._callers_streams:
            self._callers_streams[current.cuda_stream] = CudaStream(self._driver, current)
        return self._callers_streams[current.cuda_stream]

    def mark(self) -> Event:
        event: Event = torch.cuda.current_stream(self.device).record_event()
        return event

    def follow(self, event: Event) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)  # type: ignore[arg-type]

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def future(self) -> torch.futures.Future[Any]:
        return torch.futures.Future(devices=[self.device])

    def host_tensor(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    @contextmanager
    def active(self) -> Iterator[None]:
        _checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    @contextmanager
    def pinned(self, memory: HostMemory) -> Iterator[int]:
        driver = self._driver
        with self.active():
            _checked(driver.cuMemHostRegister(memory.address, memory.nbytes, _PORTABLE_AND_MAPPED))
            address = int(_checked(driver.cuMemHostGetDevicePointer(memory.address, 0)))
        try:
            yield address
        finally:
            with self.active():
                driver.cuMemHostUnregister(memory.address)

    @contextmanager
    def allocated(self, nbytes: int) -> Iterator[tuple[torch.Tensor, bytes]]:
        with self.active():
            pointer = _checked(self._driver.cuMemAlloc(nbytes))
            handle = _checked(self._driver.cuIpcGetMemHandle(pointer))
        try:
            yield (
                self._tensor(pointer, nbytes),
                ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES),
            )
        finally:
            with self.active():
                self._driver.cuMemFree(pointer)

    @contextmanager
    def opened(self, handle: bytes, nbytes: int) -> Iterator[torch.Tensor]:
        theirs = self._driver.CUipcMemHandle()
        (ctypes.c_char * _IPC_HANDLE_BYTES).from_address(theirs.getPtr()).raw = handle
        with self.active():
            pointer = _checked(self._driver.cuIpcOpenMemHandle(theirs, _LAZY_PEER_ACCESS))
        try:
            yield self._tensor(pointer, nbytes)
        finally:
            with self.active():
                self._driver.cuIpcCloseMemHandle(pointer)

    def _tensor(self, pointer: Any, nbytes: int) -> torch.Tensor:
        # Labelled as this rank's device even when a peer's holds it, so that kernels run here.
        storage = torch._C._construct_storage_from_data_pointer(int(pointer), self.device, nbytes)
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
