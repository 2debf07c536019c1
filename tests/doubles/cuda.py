"""The CUDA driver, as cuda-bindings presents it. tests/test_cuda.py runs the real one."""

import ctypes
import struct
import sys
from ctypes import c_uint32, c_uint64, c_void_p
from importlib import import_module
from types import SimpleNamespace

import torch

from hetccl.foreign import address_of

from .device import Memory
from .library import pose_as_gpu_build
from .nccl import tensor_at


class Names:
    def __getattr__(self, name):
        return name


class IpcHandle:
    def __init__(self, content=b""):
        self.content = ctypes.create_string_buffer(content, 64)

    def getPtr(self):
        return ctypes.addressof(self.content)


def _sum(memory, places, recipe):
    """What backends/sum.cu does with its parameters."""
    fields = struct.unpack("QIIIIfI", ctypes.string_at(recipe, 32))
    count, sources, operands, scaled, halved, scale, kind = fields
    dtype, tensors = [torch.float32, torch.bfloat16, torch.float16][kind], []
    for index, address in enumerate((c_uint64 * operands).from_address(places)):
        own = torch.bfloat16 if halved >> index & 1 else dtype
        tensors.append(tensor_at(memory.seen_by_a_kernel(address), count, own))
    terms = [t.float() * (scale if scaled >> i & 1 else 1) for i, t in enumerate(tensors[:sources])]
    total = sum(terms[1:], terms[0]).to(torch.bfloat16 if halved >> sources else dtype)
    for target in tensors[sources:]:
        target.copy_(total)


def install():
    memory = Memory(block_offset=0)

    def wait(stream, address, value, flags):
        memory.wait(address, lambda counter: (counter - value) % 2**32 < 2**31)

    def writer(kind):
        return lambda stream, at, value, flags: setattr(memory.word(at, kind), "value", value)

    def copy(target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)

    def launch(kernel, *arguments):
        _sum(memory, *(c_void_p * 2).from_address(arguments[-2]))

    by_address = {
        "cuStreamWaitValue32": ([c_void_p, c_uint64, c_uint32, c_uint32], wait),
        "cuStreamWriteValue32": ([c_void_p, c_uint64, c_uint32, c_uint32], writer(c_uint32)),
        "cuStreamWriteValue64": ([c_void_p, c_uint64, c_uint64, c_uint32], writer(c_uint64)),
        "cuMemcpyAsync": ([c_uint64, c_uint64, c_uint64, c_void_p], copy),
        "cuLaunchKernel": ([c_void_p, *[c_uint32] * 7, *[c_void_p] * 3], launch),
    }
    calls = {
        "cuDeviceGet": lambda index: index,
        "cuDeviceGetAttribute": lambda name, gpu: 9 if "CAPABILITY" in name else 100,
        "cuDevicePrimaryCtxRetain": lambda gpu: gpu,
        "cuCtxSetCurrent": lambda context: None,
        "cuCtxPushCurrent": lambda context: None,
        "cuCtxPopCurrent": lambda: None,
        "cuThreadExchangeStreamCaptureMode": lambda mode: None,
        "cuStreamCreateWithPriority": lambda flags, priority: 1,
        "cuGetProcAddress": lambda name, api, flags: address_of(
            ctypes.CDLL("libnvidia.so")[name.decode()]
        ),
        "cuModuleLoadData": lambda image: 1,
        "cuModuleGetFunction": lambda module, name: 2,
        "cuMemcpyAsync": copy,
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
        CUipcMemHandle=IpcHandle,
        CUdevice_attribute=Names(),
        CUmemRangeHandleType=Names(),
        CUstreamCaptureMode=Names(),
    )
    import_module("hetccl.backends.cuda_calls").compiled_sum = lambda capability: b""
    pose_as_gpu_build("nvidia", {"cuda": "13.0"}, by_address)
