"""The AMD backend. It uses HIP for memory and streams, and RCCL inside a domain."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref, c_int, c_uint64
from functools import partial
from typing import Any

import torch

from hetccl.bootstrap.address import boot_identity
from hetccl.common import torch_internals
from hetccl.device.contract import Stream
from hetccl.device.memory import HostMemory, Place
from hetccl.device.native_call import COUNTER, VALUE, DriverCalls, Given, Hole, NativeCall, Signals
from hetccl.device.segments import Segments
from hetccl.errors import HetcclError
from hetccl.planner.topology import Library

from . import gpu, hip, hiprtc
from .gpu import GpuBackend, GpuStream
from .hip_compiler import HipCompiler
from .kernel_config import missing_for_peer_to_peer
from .rocm_segments import RocmSegments, uncached_allocator
from .stage_kernels import stage_kernels

_ALL_BITS = 0xFFFFFFFF
_calls: dict[int, HipCalls] = {}


class HipStream(GpuStream):
    """A HIP stream that copies through the driver."""

    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        places = target.address, source.address
        self._driver.call("hipMemcpyAsync", *places, nbytes, hip.COPY_BY_ADDRESS, self.handle)


class HipCalls(DriverCalls):
    """The native calls for one AMD GPU: counter waits and writes, copies, and kernels."""

    def __init__(self, driver: hip.Hip, architecture: str) -> None:
        """The device must be current, and no stream may be waiting on a counter."""
        self._driver, where = driver, (Hole.STREAM, COUNTER, VALUE)
        self.signals = Signals(
            driver.native_call("hipStreamWaitValue32", *where, hip.WAIT_AT_LEAST, _ALL_BITS),
            driver.native_call("hipStreamWriteValue32", *where, 0),
            driver.native_call("hipStreamWriteValue64", *where, 0),
            self.copy(0, 1, 4),
        )
        launch = driver.native_call("hipModuleLaunchKernel")
        self.kernels = stage_kernels(partial(self._load, architecture), launch)

    def copy(self, target: int, source: int, nbytes: int | Given) -> NativeCall:
        arguments = Given(target), Given(source), nbytes, hip.COPY_BY_ADDRESS, Hole.STREAM
        return self._driver.native_call("hipMemcpyAsync", *arguments)._replace(is_copy=True)

    def _load(
        self, architecture: str, source: bytes, options: Sequence[str], names: Sequence[str]
    ) -> dict[str, int]:
        driver = self._driver
        module = driver.result("hipModuleLoadData", hiprtc.compiled(source, options, architecture))
        return {n: driver.result("hipModuleGetFunction", module, n.encode()) for n in names}


class RocmBackend(GpuBackend):
    """An AMD GPU, reached through the HIP library that torch has loaded."""

    library = Library("rccl", gpu.NCCL_LACKS)
    pci_ids = "0x1002", ("0x0380", "0x1200")
    direct_cure = (
        "use a kernel with CONFIG_DMABUF_MOVE_NOTIFY and CONFIG_PCI_P2PDMA, or amdgpu's peer "
        "memory with the NIC vendor's driver"
    )

    def __init__(self, index: int | None, rank: int) -> None:
        super().__init__(index, rank)
        self._hip = hip.Hip(torch_internals.loaded_library_path())
        architecture = torch.cuda.get_device_properties(self._index).gcnArchName
        # The kernels are loaded once for each process. Loading them again for a later job could
        # block behind the streams of an earlier job.
        if self._index not in _calls:
            with self.active():
                _calls[self._index] = HipCalls(self._hip, architecture)
        self.driver_calls = _calls[self._index]
        # The MI300 has its own kind of FP8. Later chips have the standard kind.
        if architecture.startswith("gfx94"):
            self.fp8 = "float8_e4m3fnuz"
        asked = hip.CAN_USE_STREAM_WAIT_VALUE, self._index
        self._has_waits = bool(self._hip.result("hipDeviceGetAttribute", *asked, kind=c_int))

    @classmethod
    def unavailable(cls) -> str | None:
        if torch.version.hip is None:
            return f"torch {torch.__version__} is not a ROCm build"
        return super().unavailable()

    def _identity(self, index: int) -> str:
        # ROCm gives the same UUID to every card that has none of its own.
        return f"{super()._identity(index)}/{boot_identity()}/{self._pci_address_of(index)}"

    def compiler(self) -> HipCompiler:
        properties = torch.cuda.get_device_properties(self._index)
        return HipCompiler(self._hip, self._index, properties, self.active)

    def can_wait(self, first: int, last: int) -> bool:
        # HIP compares counters as unsigned numbers, so its wait is wrong across a wrap-around.
        return self._has_waits and first >= 0 and last <= _ALL_BITS

    def enter_thread(self) -> None:
        super().enter_thread()
        # In the default mode, this thread's calls would invalidate another thread's graph capture.
        self._exchange_capture_mode(gpu.CAPTURE_RELAXED)

    def _exchange_capture_mode(self, mode: int) -> int:
        self._hip.call("hipThreadExchangeStreamCaptureMode", byref(exchanged := c_int(mode)))
        return exchanged.value

    def segments(self) -> Segments | None:
        # Only the kernels can work on a peer's memory, for which torch has no tensor.
        return RocmSegments(self, self._hip) if self.driver_calls.kernels else None

    def pool_allocator(self) -> Any:
        return uncached_allocator()

    def export_ipc(self, address: int) -> bytes:
        handle = hip.IpcHandle()
        self._hip.call("hipIpcGetMemHandle", byref(handle), address)
        return bytes(handle)

    def export_dma_buf(self, address: int, nbytes: int) -> tuple[int, int]:
        # Without these, amdgpu silently moves the buffer to host memory when a NIC attaches.
        if lacking := missing_for_peer_to_peer():
            raise HetcclError(f"the kernel was built without {' and '.join(lacking)}")
        # HSA makes the export, since HIP's own needs ROCm 7 and does not return the offset.
        fd, offset = c_int(), c_uint64()
        self._hip.call("hsa_amd_portable_export_dmabuf", address, nbytes, byref(fd), byref(offset))
        return fd.value, offset.value

    def close_dma_buf(self, fd: int) -> None:
        self._hip.release("hsa_amd_portable_close_dmabuf", fd)

    def _new_stream(self) -> int:
        return self._hip.result("hipStreamCreateWithPriority", gpu.NON_BLOCKING, gpu.HIGH_PRIORITY)

    def _wrap(self, stream: torch.cuda.Stream) -> Stream:
        return HipStream(self._hip, stream, self)

    def _pin(self, memory: HostMemory) -> int:
        self._hip.call("hipHostRegister", memory.address, memory.nbytes, gpu.PORTABLE_AND_MAPPED)
        return self._hip.result("hipHostGetDevicePointer", memory.address, 0)

    def _unpin(self, memory: HostMemory) -> None:
        self._hip.release("hipHostUnregister", memory.address)

    def allocate(self, nbytes: int) -> int:
        # The memory is uncached, since this GPU's cache does not see writes by a NIC or a peer GPU.
        return self._hip.result("hipExtMallocWithFlags", nbytes, hip.UNCACHED)

    def free(self, address: int) -> None:
        self._hip.release("hipFree", address)

    def open_ipc(self, handle: bytes) -> int:
        theirs = hip.IpcHandle.from_buffer_copy(handle)
        return self._hip.result("hipIpcOpenMemHandle", theirs, gpu.LAZY_PEER_ACCESS)

    def close_ipc(self, address: int) -> None:
        self._hip.release("hipIpcCloseMemHandle", address)
