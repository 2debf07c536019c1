"""The NVIDIA backend. It uses the CUDA driver for memory and streams, and NCCL inside a domain."""

from __future__ import annotations

import ctypes
import os
import platform
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from hetccl.bootstrap.address import boot_identity
from hetccl.device.contract import Stream
from hetccl.device.memory import PAGE, HostMemory, Place
from hetccl.device.segments import Segment, Segments
from hetccl.errors import HetcclError
from hetccl.planner.topology import Library

from . import gpu
from .cuda_calls import CudaCalls, checked
from .cuda_compiler import CudaCompiler
from .cuda_segments import CudaSegments, plain_allocator
from .gpu import GpuBackend, GpuStream

# CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER: this GPU's kernels see a NIC's writes in order.
_ORDERED_FOR_THE_OWNER = 100
_calls: dict[int, CudaCalls] = {}


def _is_mig(index: int) -> bool:
    return " MIG " in torch.cuda.get_device_properties(index).name


class CudaStream(GpuStream):
    """A CUDA stream that copies through the driver."""

    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        checked(self._driver.cuMemcpyAsync(target.address, source.address, nbytes, self.handle))


class CudaBackend(GpuBackend):
    """An NVIDIA GPU, reached through the `cuda-bindings` package."""

    library = Library("nccl", gpu.NCCL_LACKS)
    pci_ids = "0x10de", ("0x0300", "0x0302")
    direct_cure = "use NVIDIA's open kernel modules on Linux 5.12 or later, or load nvidia-peermem"

    def __init__(self, index: int | None, rank: int) -> None:
        try:
            self._driver: Any = import_module("cuda.bindings.driver")
        except ImportError as error:
            raise ValueError(
                "hetccl drives the GPU through cuda-bindings; install the release that matches "
                f"CUDA {torch.version.cuda}, or set HETCCL_DEVICE=cpu"
            ) from error
        self._token = secrets.token_hex(8)
        # The driver gives a stream a hardware queue that is not waiting, as long as it has one.
        queues = (os.environ.get(f"CUDA_DEVICE_MAX_{kind}CONNECTIONS") for kind in ("", "COPY_"))
        self.isolates_streams = {"1", "2", "3"}.isdisjoint(queues)
        super().__init__(index, rank)
        self._gpu = checked(self._driver.cuDeviceGet(self._index))
        self._context = checked(self._driver.cuDevicePrimaryCtxRetain(self._gpu))
        # Misaligned blocks that `allocate` set aside, by the address of the block that replaced
        # each.
        self._packed: dict[int, int] = {}
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        # The kernels are loaded once for each process. Loading them again for a later job could
        # block behind the streams of an earlier job.
        if self._index not in _calls:
            with self.active():
                _calls[self._index] = CudaCalls(self._driver, 10 * major + minor)
        self.driver_calls = _calls[self._index]
        # This is NCCL's rule. On Arm, a NIC's data and its completion can take different paths.
        self.needs_flush = not (
            major >= 9
            and self._attribute("GPU_DIRECT_RDMA_WRITES_ORDERING") >= _ORDERED_FOR_THE_OWNER
            and platform.machine() == "x86_64"
        )

    @classmethod
    def unavailable(cls) -> str | None:
        if torch.version.cuda is None:
            return f"torch {torch.__version__} is not a CUDA build"
        return super().unavailable()

    def compiler(self) -> CudaCompiler:
        properties = torch.cuda.get_device_properties(self._index)
        return CudaCompiler(self._driver, self._index, properties, self.active)

    def _identity(self, index: int) -> str:
        # The MIG instances of a card may report one UUID, though they cannot share memory. So each
        # rank's instance counts as a device of its own, and a trial shows which can be mapped.
        identity = super()._identity(index)
        return f"{identity}/{index}/{self._token}" if _is_mig(index) else identity

    def _card(self) -> str:
        return f"{boot_identity()}/{self.pci_address}" if _is_mig(self._index) else self.identity

    def can_wait(self, first: int, last: int) -> bool:
        return True

    def enter_thread(self) -> None:
        checked(self._driver.cuCtxSetCurrent(self._context))
        # In the default mode, this thread's calls would invalidate another thread's graph capture.
        self._exchange_capture_mode(gpu.CAPTURE_RELAXED)

    def _exchange_capture_mode(self, mode: int) -> int:
        given = self._driver.CUstreamCaptureMode(mode)
        return int(checked(self._driver.cuThreadExchangeStreamCaptureMode(given)))

    @contextmanager
    def active(self) -> Iterator[None]:
        # torch can report a cached index that differs from the driver's context, and it binds no
        # context if its index already matches. So both are set.
        with super().active():
            checked(self._driver.cuCtxPushCurrent(self._context))
            try:
                yield
            finally:
                self._driver.cuCtxPopCurrent()

    def segments(self) -> Segments | None:
        # Only the kernels can work on a peer's memory, for which torch has no tensor.
        return CudaSegments(self, self._driver) if self.driver_calls.kernels else None

    def allocation_of(self, address: int) -> Segment:
        with self.active():
            start = int(checked(found := self._driver.cuMemGetAddressRange(address)))
            return Segment(start, int(found[2]), self.export_ipc(start))

    def pool_allocator(self) -> Any:
        return plain_allocator()

    def export_ipc(self, address: int) -> bytes:
        handle = checked(self._driver.cuIpcGetMemHandle(address))
        return ctypes.string_at(handle.getPtr(), gpu.IPC_HANDLE_BYTES)

    def export_dma_buf(self, address: int, nbytes: int) -> tuple[int, int]:
        if not self._attribute("DMA_BUF_SUPPORTED"):
            raise HetcclError("the GPU's driver has no dma-buf")
        kind = self._driver.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        return int(checked(self._driver.cuMemGetHandleForAddressRange(address, nbytes, kind, 0))), 0

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(self._driver.cuDeviceGetAttribute(attribute, self._gpu)))

    def _new_stream(self) -> int:
        create = self._driver.cuStreamCreateWithPriority
        return int(checked(create(gpu.NON_BLOCKING, gpu.HIGH_PRIORITY)))

    def _wrap(self, stream: torch.cuda.Stream) -> Stream:
        return CudaStream(self._driver, stream, self)

    def _pin(self, memory: HostMemory) -> int:
        driver = self._driver
        checked(driver.cuMemHostRegister(memory.address, memory.nbytes, gpu.PORTABLE_AND_MAPPED))
        return int(checked(driver.cuMemHostGetDevicePointer(memory.address, 0)))

    def _unpin(self, memory: HostMemory) -> None:
        self._driver.cuMemHostUnregister(memory.address)

    def allocate(self, nbytes: int) -> int:
        address = int(checked(self._driver.cuMemAlloc(nbytes)))
        if address % PAGE:
            # A dma-buf must begin at a page, but the driver packs small blocks together. A block of
            # 2 MiB is never packed. The first block is freed later, since freeing waits for all of
            # the device's streams.
            packed, address = address, int(checked(self._driver.cuMemAlloc(max(nbytes, 2 << 20))))
            self._packed[address] = packed
        return address

    def free(self, address: int) -> None:
        self._driver.cuMemFree(address)
        if address in self._packed:
            self._driver.cuMemFree(self._packed.pop(address))

    def open_ipc(self, handle: bytes) -> int:
        theirs = self._driver.CUipcMemHandle()
        (ctypes.c_char * gpu.IPC_HANDLE_BYTES).from_address(theirs.getPtr()).raw = handle
        return int(checked(self._driver.cuIpcOpenMemHandle(theirs, gpu.LAZY_PEER_ACCESS)))

    def close_ipc(self, address: int) -> None:
        self._driver.cuIpcCloseMemHandle(address)
