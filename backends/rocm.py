"""AMD ranks: HIP for memory and streams, and RCCL inside a domain."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64

import torch

from hetccl.device.contract import Stream
from hetccl.device.memory import HostMemory, Place
from hetccl.device.native_call import COUNTER, VALUE, DriverCalls, Given, Hole, NativeCall, Signals
from hetccl.planner.topology import Library

from . import gpu, hip
from .gpu import GpuBackend, GpuStream

_ALL_BITS = 0xFFFFFFFF


class HipStream(GpuStream):
    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        places = target.address, source.address
        self._driver.call("hipMemcpyAsync", *places, nbytes, hip.COPY_BY_ADDRESS, self.handle)


class HipCalls(DriverCalls):
    def __init__(self, driver: hip.Hip) -> None:
        self._driver, where = driver, (Hole.STREAM, COUNTER, VALUE)
        self.signals = Signals(
            driver.native_call("hipStreamWaitValue32", *where, hip.WAIT_AT_LEAST, _ALL_BITS),
            driver.native_call("hipStreamWriteValue32", *where, 0),
            driver.native_call("hipStreamWriteValue64", *where, 0),
            self.copy(0, 1, 4),
        )

    def copy(self, target: int, source: int, nbytes: int | Given) -> NativeCall:
        arguments = Given(target), Given(source), nbytes, hip.COPY_BY_ADDRESS, Hole.STREAM
        return self._driver.native_call("hipMemcpyAsync", *arguments)._replace(is_copy=True)


class RocmBackend(GpuBackend):
    library = Library("rccl", gpu.NCCL_LACKS)
    pci_ids = "0x1002", ("0x0380", "0x1200")
    needs_flush = True
    direct_cure = (
        "use a kernel with CONFIG_DMABUF_MOVE_NOTIFY and CONFIG_PCI_P2PDMA, or amdgpu's peer "
        "memory with the NIC vendor's driver"
    )

    def __init__(self, index: int | None, rank: int) -> None:
        super().__init__(index, rank)
        self._hip = hip.Hip(str(torch._C.__file__))
        self.driver_calls = HipCalls(self._hip)
        # Later chips than the MI300 have the common kind.
        if torch.cuda.get_device_properties(self._index).gcnArchName.startswith("gfx94"):
            self.fp8 = "float8_e4m3fnuz"
        asked = hip.CAN_USE_STREAM_WAIT_VALUE, self._index
        self._has_waits = bool(self._hip.result("hipDeviceGetAttribute", *asked, kind=c_int))

    @classmethod
    def unavailable(cls) -> str | None:
        if torch.version.hip is None:
            return f"torch {torch.__version__} is not a ROCm build"
        return super().unavailable()

    def can_wait(self, first: int, last: int) -> bool:
        # HIP compares unsigned numbers, so it cannot follow a counter through its wrap.
        return self._has_waits and first >= 0 and last <= _ALL_BITS

    def enter_thread(self) -> None:
        super().enter_thread()
        # Otherwise this thread's calls would spoil a graph that another is capturing.
        self._hip.call("hipThreadExchangeStreamCaptureMode", byref(c_int(hip.CAPTURE_RELAXED)))

    def handle(self, block: torch.Tensor) -> bytes:
        handle = hip.IpcHandle()
        with self.active():
            self._hip.call("hipIpcGetMemHandle", byref(handle), block.data_ptr())
        return bytes(handle)

    @contextmanager
    def dma_buf(self, block: torch.Tensor) -> Iterator[tuple[int, int]]:
        # From HSA, since HIP's own export needs ROCm 7 and does not return the offset.
        fd, offset = c_int(), c_uint64()
        results = byref(fd), byref(offset)
        self._hip.call("hsa_amd_portable_export_dmabuf", block.data_ptr(), block.nbytes, *results)
        try:
            yield fd.value, offset.value
        finally:
            self._hip.release("hsa_amd_portable_close_dmabuf", fd.value)

    def _new_stream(self) -> int:
        return self._hip.result("hipStreamCreateWithPriority", gpu.NON_BLOCKING, gpu.HIGH_PRIORITY)

    def _wrap(self, stream: torch.cuda.Stream) -> Stream:
        return HipStream(self._hip, stream, self)

    def _pin(self, memory: HostMemory) -> int:
        self._hip.call("hipHostRegister", memory.address, memory.nbytes, gpu.PORTABLE_AND_MAPPED)
        return self._hip.result("hipHostGetDevicePointer", memory.address, 0)

    def _unpin(self, memory: HostMemory) -> None:
        self._hip.release("hipHostUnregister", memory.address)

    def _allocate(self, nbytes: int) -> int:
        # A NIC or another GPU writes the slots, behind the back of this GPU's cache.
        return self._hip.result("hipExtMallocWithFlags", nbytes, hip.UNCACHED)

    def _free(self, pointer: int) -> None:
        self._hip.release("hipFree", pointer)

    def _open(self, handle: bytes) -> int:
        theirs = hip.IpcHandle.from_buffer_copy(handle)
        return self._hip.result("hipIpcOpenMemHandle", theirs, gpu.LAZY_PEER_ACCESS)

    def _close(self, pointer: int) -> None:
        self._hip.release("hipIpcCloseMemHandle", pointer)
