"""HIP's and HSA's C libraries. The real hip-python runs on top, and so checks every call."""

import ctypes
import sys
from ctypes import POINTER, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from . import VENDORS
from .device import BLOCK_OFFSET, Memory
from .library import pose_as_gpu_build
from .native import Handle, load_library

_UNCACHED, _BY_ADDRESS, _AT_LEAST, _RELAXED = 3, 4, 0, 2


def require(condition):
    assert condition


def install():
    memory, pointer_out = Memory(BLOCK_OFFSET), POINTER(c_void_p)

    def give(out, value):
        out[0] = value

    def allocate(out, nbytes, flags):
        assert flags == _UNCACHED
        out[0] = memory.allocate(nbytes)

    def copy(target, source, nbytes, kind, stream):
        assert kind == _BY_ADDRESS
        ctypes.memmove(target, source, nbytes)

    def wait(stream, address, value, flags, mask):
        assert flags == _AT_LEAST
        # Unsigned, as in ROCm's streamOpsWait kernel.
        memory.wait(address, lambda counter: counter & mask >= value)

    def writer(kind):
        def write(stream, address, value, flags):
            memory.word(address, kind).value = value

        return [c_void_p, c_void_p, kind, c_uint32], write

    def export(pointer, nbytes, fd, offset):
        fd[0], offset[0] = memory.export(pointer, nbytes), BLOCK_OFFSET

    functions = {
        "hipDeviceGetAttribute": ([POINTER(c_int), c_int, c_int], lambda out, *_: give(out, 1)),
        "hipThreadExchangeStreamCaptureMode": (
            [POINTER(c_int)], lambda mode: require(mode[0] == _RELAXED)
        ),
        "hipStreamCreateWithPriority": ([pointer_out, c_int, c_int], lambda out, *_: give(out, 8)),
        "hipStreamSynchronize": ([c_void_p], lambda stream: None),
        "hipStreamWaitValue32": ([c_void_p, c_void_p, c_uint32, c_uint32, c_uint32], wait),
        "hipStreamWriteValue32": writer(c_uint32),
        "hipStreamWriteValue64": writer(c_uint64),
        "hipMemcpyAsync": ([c_void_p, c_void_p, c_size_t, c_int, c_void_p], copy),
        "hipHostRegister": ([c_void_p, c_size_t, c_uint32], lambda at, n, _: memory.pin(at, n)),
        "hipHostGetDevicePointer": (
            [pointer_out, c_void_p, c_uint32], lambda out, at, _: give(out, memory.alias(at))
        ),
        "hipHostUnregister": ([c_void_p], memory.unpin),
        "hipExtMallocWithFlags": ([pointer_out, c_size_t, c_uint32], allocate),
        "hipFree": ([c_void_p], memory.free),
        "hipIpcGetMemHandle": (
            [c_void_p, c_void_p], lambda out, at: ctypes.memmove(out, memory.handle(at), 64)
        ),
        "hipIpcOpenMemHandle": (
            [pointer_out, Handle, c_uint32], lambda out, h, _: give(out, memory.open(h.content))
        ),
        "hipIpcCloseMemHandle": ([c_void_p], memory.free),
        "hsa_amd_portable_export_dmabuf": (
            [c_void_p, c_size_t, POINTER(c_int), POINTER(c_uint64)], export
        ),
        "hsa_amd_portable_close_dmabuf": ([c_int], ctypes.CDLL(None).close),
    }  # fmt: skip
    load_library("libamdhip64.so", functions)
    sys.path.insert(0, str(VENDORS))
    pose_as_gpu_build("amd", hip="7.2")
