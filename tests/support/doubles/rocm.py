"""Doubles of the C libraries of HIP, HIPRTC and HSA.

The argument types of the first two are read from hip-python.
"""

import ctypes
import functools
import os
import re
from ctypes import c_int, c_size_t, c_uint32, c_uint64, c_void_p

from hetccl.backends import rocm

from . import VENDORS, hiprtc, launches, pools, streams
from .library import pose_as_gpu_build
from .memory import BLOCK_OFFSET, Memory
from .native import Handle

_UNCACHED, _BY_ADDRESS, _AT_LEAST, _RELAXED, _BUFFER_ID = 3, 4, 0, 2, 7
_GLOBAL = 0
# Where hipPointerAttribute_t has its allocationFlags.
_FLAGS_OFFSET = 28
_TYPES = {
    **dict.fromkeys(["hipStream_t", "hipModule_t", "hipFunction_t", "hiprtcProgram"], c_void_p),
    "hipIpcMemHandle_st": Handle,
    **dict.fromkeys(
        ["int", "hipDeviceAttribute_t", "hipMemcpyKind", "hipPointer_attribute"], c_int
    ),
    **dict.fromkeys(["unsigned int", "uint32_t"], c_uint32),
    **dict.fromkeys(["unsigned long", "uint64_t", "size_t"], c_uint64),
}
# hip-python has no HSA. These are from hsa_ext_amd.h.
_HSA = {
    "hsa_amd_portable_export_dmabuf": [c_void_p, c_size_t, c_void_p, c_void_p],
    "hsa_amd_portable_close_dmabuf": [c_int],
}


@functools.cache
def _declarations():
    paths = [*VENDORS.glob("rocm/bindings/cyhip*.pxd"), *VENDORS.glob("hip/chip*.pxd")]
    text = "".join(path.read_text() for path in paths)
    return dict(re.findall(r"^cdef (?:hipError_t|hiprtcResult) (\w+)\((.*?)\)", text, re.M))


def prototype(name):
    if name in _HSA:
        return _HSA[name]
    parameters = filter(None, _declarations()[name].split(","))
    return [c_void_p if "*" in each else _TYPES[each.rpartition(" ")[0]] for each in parameters]


def give(out, value, kind=c_void_p):
    kind.from_address(out).value = value


def install():
    memory, flags_of = Memory(BLOCK_OFFSET), {}
    pools.MemPool.malloc = memory.allocate

    def allocate(out, nbytes, flags):
        assert flags == _UNCACHED
        give(out, pointer := memory.allocate(nbytes))
        flags_of[memory.number_of(pointer)] = flags

    def number(out, attribute, address):
        assert attribute == _BUFFER_ID
        give(out, memory.number_of(address), c_uint32)

    def attributes(out, address):
        give(out + _FLAGS_OFFSET, flags_of.get(memory.number_of(address), 0), c_uint32)

    def relax(mode):
        assert c_int.from_address(mode).value in (_GLOBAL, _RELAXED)
        give(mode, _GLOBAL, c_int)

    def copy(target, source, nbytes, kind, stream):
        assert kind == _BY_ADDRESS
        memory.copy(stream, target, source, nbytes)

    def wait(stream, address, value, flags, mask):
        assert flags == _AT_LEAST
        # Unsigned, as in ROCm's streamOpsWait kernel.
        memory.wait(stream, address, lambda counter: counter & mask >= value)

    def export(pointer, nbytes, fd, offset):
        give(fd, memory.export(pointer, nbytes), c_int)
        give(offset, BLOCK_OFFSET, c_uint64)

    def load(out, image):
        streams.check_card()
        give(out, hiprtc.load(image))

    def find(out, module, name):
        give(out, launches.find(hiprtc.modules[module], ctypes.string_at(name).decode()))

    bodies = {
        **hiprtc.BODIES,
        "hipModuleLoadData": load,
        "hipModuleGetFunction": find,
        "hipModuleLaunchKernel": functools.partial(launches.launch, memory),
        "hipDeviceGetAttribute": lambda out, attribute, gpu: give(out, 1, c_int),
        "hipThreadExchangeStreamCaptureMode": relax,
        "hipStreamCreateWithPriority": lambda out, flags, priority: give(out, streams.new_handle()),
        "hipStreamWaitValue32": wait,
        "hipStreamWriteValue32": memory.writer(c_uint32),
        "hipStreamWriteValue64": memory.writer(c_uint64),
        "hipMemcpyAsync": copy,
        "hipHostRegister": lambda address, nbytes, flags: memory.pin(address, nbytes),
        "hipHostGetDevicePointer": lambda out, address, flags: give(out, memory.alias(address)),
        "hipHostUnregister": memory.unpin,
        "hipExtMallocWithFlags": allocate,
        "hipFree": memory.free,
        "hipPointerGetAttribute": number,
        "hipPointerGetAttributes": attributes,
        "hipGetLastError": lambda: None,
        "hipIpcGetMemHandle": lambda out, pointer: ctypes.memmove(out, memory.handle(pointer), 64),
        "hipIpcOpenMemHandle": lambda out, handle, flags: give(out, memory.open(handle.content)),
        "hipIpcCloseMemHandle": memory.free,
        "hsa_amd_portable_export_dmabuf": export,
        "hsa_amd_portable_close_dmabuf": ctypes.CDLL(None).close,
    }
    functions = {name: (prototype(name), body) for name, body in bodies.items()}
    # The verbs double's NICs reach any dma-buf, whatever this machine's kernel was built with.
    rocm.missing_for_peer_to_peer = lambda: os.environ.get("DOUBLES_KERNEL_LACKS", "").split()
    pose_as_gpu_build("amd", {"hip": "7.2"}, functions)
