"""A double of the CUDA driver, as cuda-bindings presents it.

tests/hardware uses the real driver.
"""

import ctypes
import sys
import threading
from ctypes import c_uint32, c_uint64, c_void_p
from functools import partial
from types import SimpleNamespace

from hetccl.device.native_call import address_of

from . import launches, nvrtc, pools, streams
from .library import pose_as_gpu_build
from .memory import Memory


class Names:
    def __getattr__(self, name):
        return name


class IpcHandle:
    def __init__(self, content=b""):
        self.content = ctypes.create_string_buffer(content, 64)

    def getPtr(self):
        return ctypes.addressof(self.content)


def _bindings(calls, **types):
    """A module of cuda-bindings, whose functions return a status and then their result."""
    return SimpleNamespace(
        **{name: lambda *given, call=call: (0, call(*given)) for name, call in calls.items()},
        **types,
    )


def install():
    memory, contexts = Memory(block_offset=0), threading.local()

    def wait(stream, address, value, flags):
        memory.wait(stream, address, launches.reaches(value))

    def copy(target, source, nbytes, stream):
        memory.copy(stream, target, source, nbytes)

    def push(context):
        vars(contexts).setdefault("below", []).append(streams.thread.card)
        streams.set_context(context)

    def load(image):
        streams.check_card()
        return nvrtc.load(image)

    def malloc(out, nbytes):
        c_void_p.from_address(out).value = memory.allocate(nbytes)

    def address_range(address):
        found = memory.range_of(address)
        return (0, *found) if found else (SimpleNamespace(name="CUDA_ERROR_NOT_FOUND"), None, None)

    pools.MemPool.malloc = memory.allocate
    writer, launch = memory.writer, partial(launches.launch, memory)
    by_address = {
        "cuStreamWaitValue32": ([c_void_p, c_uint64, c_uint32, c_uint32], wait),
        "cuStreamWriteValue32": ([c_void_p, c_uint64, c_uint32, c_uint32], writer(c_uint32)),
        "cuStreamWriteValue64": ([c_void_p, c_uint64, c_uint64, c_uint32], writer(c_uint64)),
        "cuMemcpyAsync": ([c_uint64, c_uint64, c_uint64, c_void_p], copy),
        "cuLaunchKernel": ([c_void_p, *[c_uint32] * 7, *[c_void_p] * 3], launch),
        "cudaMalloc": ([c_void_p, c_uint64], malloc),
        "cudaFree": ([c_void_p], memory.free),
    }
    calls = {
        "cuDeviceGet": lambda index: index,
        "cuDeviceGetAttribute": lambda name, gpu: 9 if "CAPABILITY" in name else 100,
        "cuDevicePrimaryCtxRetain": lambda gpu: gpu,
        "cuCtxSetCurrent": streams.set_context,
        "cuCtxPushCurrent": push,
        "cuCtxPopCurrent": lambda: streams.set_context(contexts.below.pop()),
        "cuThreadExchangeStreamCaptureMode": lambda mode: 0,
        "cuStreamCreateWithPriority": lambda flags, priority: streams.new_handle(),
        "cuGetProcAddress": lambda name, api, flags: address_of(
            ctypes.CDLL("libnvidia.so")[name.decode()]
        ),
        "cuModuleLoadData": load,
        "cuModuleGetFunction": lambda module, name: launches.find(module, name.decode()),
        "cuMemcpyAsync": copy,
        "cuMemHostRegister": lambda address, nbytes, flags: memory.pin(address, nbytes),
        "cuMemHostGetDevicePointer": lambda address, flags: memory.alias(address),
        "cuMemHostUnregister": memory.unpin,
        "cuMemAlloc": memory.allocate,
        "cuMemFree": memory.free,
        "cuMemGetHandleForAddressRange": lambda at, nbytes, kind, flags: memory.export(at, nbytes),
        "cuPointerGetAttribute": lambda attribute, address: memory.number_of(address),
        "cuIpcGetMemHandle": lambda pointer: IpcHandle(memory.handle(pointer)),
        "cuIpcOpenMemHandle": lambda handle, flags: memory.open(handle.content.raw),
        "cuIpcCloseMemHandle": memory.free,
    }
    sys.modules["cuda.bindings.driver"] = _bindings(
        calls,
        cuMemGetAddressRange=address_range,
        CUipcMemHandle=IpcHandle,
        CUdevice_attribute=Names(),
        CUmemRangeHandleType=Names(),
        CUpointer_attribute=Names(),
        CUstreamCaptureMode=int,
    )
    sys.modules["cuda.bindings.nvrtc"] = _bindings(nvrtc.CALLS)
    pose_as_gpu_build("nvidia", {"cuda": "13.0"}, by_address)
