"""The CUDA driver, as cuda-bindings presents it. tests/test_cuda.py runs the real one."""

import ctypes
import sys
from types import SimpleNamespace

from .device import Memory
from .library import pose_as_gpu_build


class Names:
    def __getattr__(self, name):
        return name


class IpcHandle:
    def __init__(self, content=b""):
        self.content = ctypes.create_string_buffer(content, 64)

    def getPtr(self):
        return ctypes.addressof(self.content)


def install():
    memory = Memory(block_offset=0)

    def wait(stream, address, value, flags):
        memory.wait(address, lambda counter: (counter - value) % 2**32 < 2**31)

    def writer(kind):
        return lambda stream, at, value, flags: setattr(memory.word(at, kind), "value", value)

    calls = {
        "cuDeviceGet": lambda index: index,
        "cuDeviceGetAttribute": lambda name, gpu: 9 if "CAPABILITY" in name else 100,
        "cuDevicePrimaryCtxRetain": lambda gpu: gpu,
        "cuCtxSetCurrent": lambda context: None,
        "cuCtxPushCurrent": lambda context: None,
        "cuCtxPopCurrent": lambda: None,
        "cuThreadExchangeStreamCaptureMode": lambda mode: None,
        "cuStreamCreateWithPriority": lambda flags, priority: 1,
        "cuStreamSynchronize": lambda stream: None,
        "cuStreamWaitValue32": wait,
        "cuStreamWriteValue32": writer(ctypes.c_uint32),
        "cuStreamWriteValue64": writer(ctypes.c_uint64),
        "cuMemcpyAsync": lambda target, source, n, stream: ctypes.memmove(target, source, n),
        "cuMemHostRegister": lambda address, nbytes, flags: memory.pin(address, nbytes),
        "cuMemHostGetDevicePointer": lambda address, flags: memory.alias(address),
        "cuMemHostUnregister": memory.unpin,
        "cuMemAlloc": memory.allocate,
        "cuMemFree": memory.free,
        "cuMemGetHandleForAddressRange": lambda at, nbytes, kind, flags: memory.export(at, nbytes),
        "cuIpcGetMemHandle": lambda pointer: IpcHandle(memory.handle(pointer)),
        "cuIpcOpenMemHandle": lambda handle, flags: memory.open(handle.content.raw),
        "cuIpcCloseMemHandle": memory.free,
    }
    sys.modules["cuda.bindings.driver"] = SimpleNamespace(
        **{name: lambda *given, call=call: (0, call(*given)) for name, call in calls.items()},
        CUstream=int,
        CUipcMemHandle=IpcHandle,
        CUdevice_attribute=Names(),
        CUmemRangeHandleType=Names(),
        CUstreamCaptureMode=Names(),
    )
    pose_as_gpu_build("nvidia", {"cuda": "13.0"})
