"""AMD ranks: HIP for memory and streams, and RCCL inside a domain."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from hetccl.contracts import Stream
from hetccl.errors import HetcclError
from hetccl.memory import HostMemory, Place
from hetccl.topology import Library

from . import gpu
from .gpu import GpuBackend, GpuStream, checked

_AT_LEAST = 0
_ALL_BITS = 0xFFFFFFFF
# A NIC or another GPU writes the slots, behind the back of this GPU's cache.
_UNCACHED = 3


class HipStream(GpuStream):
    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        hip, by_address = self._driver, self._driver.hipMemcpyKind.hipMemcpyDefault
        checked(
            hip.hipMemcpyAsync(target.address, source.address, nbytes, by_address, self._handle)
        )

    def wait_counter(self, address: int, value: int) -> None:
        wait = self._driver.hipStreamWaitValue32
        checked(wait(self._handle, address, value, _AT_LEAST, _ALL_BITS))

    def set_counter(self, address: int, value: int) -> None:
        checked(self._driver.hipStreamWriteValue32(self._handle, address, value, 0))

    def write_64(self, address: int, value: int) -> None:
        checked(self._driver.hipStreamWriteValue64(self._handle, address, value, 0))

    def synchronize(self) -> None:
        checked(self._driver.hipStreamSynchronize(self._handle))


class RocmBackend(GpuBackend):
    library = Library("rccl", gpu.NCCL_LACKS)
    needs_flush = True
    direct_cure = (
        "use a kernel with CONFIG_DMABUF_MOVE_NOTIFY and CONFIG_PCI_P2PDMA, or amdgpu's peer "
        "memory with the NIC vendor's driver"
    )

    def __init__(self, index: int | None, rank: int) -> None:
        try:
            self._hip: Any = import_module("hip").hip
        except (ImportError, AttributeError) as error:
            raise ValueError(
                "hetccl drives the GPU through hip-python; install the release that matches "
                f"ROCm {torch.version.hip}, or set HETCCL_DEVICE=cpu"
            ) from error
        super().__init__(index, rank)
        # The copy that torch has loaded. HSA's functions are found through it.
        self._library = ctypes.CDLL("libamdhip64.so")
        attribute = self._hip.hipDeviceAttribute_t.hipDeviceAttributeCanUseStreamWaitValue
        self._has_waits = bool(checked(self._hip.hipDeviceGetAttribute(attribute, self._index)))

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
        # hip-python takes the mode for a result, and so cannot pass one in.
        relaxed = ctypes.c_int(self._hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
        self._library.hipThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))

    def handle(self, block: torch.Tensor) -> bytes:
        with self.active():
            handle = checked(self._hip.hipIpcGetMemHandle(block.data_ptr()))
        return ctypes.string_at(int(handle), gpu.IPC_HANDLE_BYTES)

    @contextmanager
    def dma_buf(self, block: torch.Tensor) -> Iterator[tuple[int, int]]:
        # From HSA, since HIP's own export needs ROCm 7 and does not return the offset.
        if not hasattr(self._library, "hsa_amd_portable_export_dmabuf"):
            raise HetcclError(f"ROCm {torch.version.hip} has no dma-buf")
        fd, offset = ctypes.c_int(), ctypes.c_uint64()
        status = self._library.hsa_amd_portable_export_dmabuf(
            ctypes.c_void_p(block.data_ptr()),
            ctypes.c_size_t(block.nbytes),
            ctypes.byref(fd),
            ctypes.byref(offset),
        )
        if status:
            raise HetcclError(f"HSA's dma-buf export returned {status:#x}")
        try:
            yield fd.value, offset.value
        finally:
            self._library.hsa_amd_portable_close_dmabuf(fd)

    def _new_stream(self) -> int:
        create = self._hip.hipStreamCreateWithPriority
        return int(checked(create(gpu.NON_BLOCKING, gpu.HIGH_PRIORITY)))

    def _wrap(self, stream: torch.cuda.Stream) -> Stream:
        return HipStream(self._hip, stream, stream.cuda_stream)

    def _pin(self, memory: HostMemory) -> int:
        checked(self._hip.hipHostRegister(memory.address, memory.nbytes, gpu.PORTABLE_AND_MAPPED))
        return int(checked(self._hip.hipHostGetDevicePointer(memory.address, 0)))

    def _unpin(self, memory: HostMemory) -> None:
        self._hip.hipHostUnregister(memory.address)

    def _allocate(self, nbytes: int) -> int:
        return int(checked(self._hip.hipExtMallocWithFlags(nbytes, _UNCACHED)))

    def _free(self, pointer: int) -> None:
        self._hip.hipFree(pointer)

    def _open(self, handle: bytes) -> int:
        theirs = self._hip.hipIpcMemHandle_t()
        (ctypes.c_char * gpu.IPC_HANDLE_BYTES).from_address(int(theirs)).raw = handle
        return int(checked(self._hip.hipIpcOpenMemHandle(theirs, gpu.LAZY_PEER_ACCESS)))

    def _close(self, pointer: int) -> None:
        self._hip.hipIpcCloseMemHandle(pointer)
