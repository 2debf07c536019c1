"""ctypes bindings for the few HIP and HSA functions that hetccl calls.

They use the libraries that torch has already loaded. The hip-python package is avoided, since it
may load a second copy of the runtime, and before version 10 it holds the GIL while HIP blocks.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from hetccl.device.native_call import Given, NativeCall, address_of
from hetccl.errors import HetcclError

from .gpu import IPC_HANDLE_BYTES

CAN_USE_STREAM_WAIT_VALUE = 10013
COPY_BY_ADDRESS = 4
WAIT_AT_LEAST = 0
UNCACHED = 3
BUFFER_ID = 7


class IpcHandle(ctypes.Structure):
    """A `hipIpcMemHandle_t`."""

    _fields_ = (("content", ctypes.c_ubyte * IPC_HANDLE_BYTES),)


class PointerAttributes(ctypes.Structure):
    """A `hipPointerAttribute_t`."""

    _fields_ = (
        ("type", c_int),
        ("device", c_int),
        ("devicePointer", c_void_p),
        ("hostPointer", c_void_p),
        ("isManaged", c_int),
        ("allocationFlags", c_uint32),
    )


PROTOTYPES: dict[str, list[Any]] = {
    "hipDeviceGetAttribute": [c_void_p, c_int, c_int],
    "hipThreadExchangeStreamCaptureMode": [c_void_p],
    "hipStreamCreateWithPriority": [c_void_p, c_uint32, c_int],
    "hipStreamWaitValue32": [c_void_p, c_void_p, c_uint32, c_uint32, c_uint32],
    "hipStreamWriteValue32": [c_void_p, c_void_p, c_uint32, c_uint32],
    "hipStreamWriteValue64": [c_void_p, c_void_p, c_uint64, c_uint32],
    "hipMemcpyAsync": [c_void_p, c_void_p, c_size_t, c_int, c_void_p],
    "hipHostRegister": [c_void_p, c_size_t, c_uint32],
    "hipHostGetDevicePointer": [c_void_p, c_void_p, c_uint32],
    "hipHostUnregister": [c_void_p],
    "hipExtMallocWithFlags": [c_void_p, c_size_t, c_uint32],
    "hipFree": [c_void_p],
    "hipPointerGetAttribute": [c_void_p, c_int, c_void_p],
    "hipPointerGetAttributes": [c_void_p, c_void_p],
    "hipGetLastError": [],
    "hipIpcGetMemHandle": [c_void_p, c_void_p],
    "hipIpcOpenMemHandle": [c_void_p, IpcHandle, c_uint32],
    "hipIpcCloseMemHandle": [c_void_p],
    "hipModuleLoadData": [c_void_p, c_void_p],
    "hipModuleGetFunction": [c_void_p, c_void_p, c_void_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint32] * 7, c_void_p, c_void_p, c_void_p],
    "hsa_amd_portable_export_dmabuf": [c_void_p, c_size_t, c_void_p, c_void_p],
    "hsa_amd_portable_close_dmabuf": [c_int],
}


class Hip:
    """The loaded HIP and HSA libraries. A function that fails raises HetcclError."""

    def __init__(self, dependent: str) -> None:
        """`dependent` is the path of a loaded library that links to HIP, directly or not."""
        self._library = ctypes.CDLL(dependent)
        for name, types in PROTOTYPES.items():
            if hasattr(self._library, name):
                getattr(self._library, name).argtypes = types

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            # HIP keeps the error for the thread, and torch would report it as its next launch's.
            self._library.hipGetLastError()
            raise HetcclError(f"ROCm's {name} returned error {status}")

    def native_call(self, name: str, *arguments: int | Given) -> NativeCall:
        """Describes a call for the C core to make later."""
        return NativeCall(name, address_of(self._function(name)), arguments)

    def result(self, name: str, *arguments: Any, kind: Any = c_void_p) -> int:
        """Calls a function that writes its result through its first argument, and returns that."""
        result = kind()
        self.call(name, ctypes.byref(result), *arguments)
        return int(result.value)

    def release(self, name: str, what: int) -> None:
        """Calls a function that frees something, and ignores its errors."""
        getattr(self._library, name)(what)

    def _function(self, name: str) -> Any:
        try:
            return getattr(self._library, name)
        except AttributeError:
            raise HetcclError(f"this ROCm has no {name}") from None
