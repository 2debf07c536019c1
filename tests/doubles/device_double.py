"""A stand-in device, so that the stream executor and `ipc` also run where there is no GPU.

Its memory is the host's and its streams run each operation at once, like one hardware queue. It
shows nothing about stream ordering; tests/test_cuda.py does that.
"""

import ctypes
import mmap
import os
from contextlib import contextmanager, nullcontext

import torch
from hetccl.backends.host import HostBackend

from hetccl import _core
from hetccl.contracts import DeviceBackend, Stream


class Immediate(Stream):
    def current(self):
        return nullcontext()

    def copy(self, target, source, nbytes):
        ctypes.memmove(target, source, nbytes)

    def wait_counter(self, address, value):
        while not _core.counter_wait(address, value, 1.0):
            pass

    def set_counter(self, address, value):
        ctypes.c_uint32.from_address(address).value = value

    def write_64(self, address, value):
        ctypes.c_uint64.from_address(address).value = value

    def synchronize(self):
        pass

    def query(self):
        return True


class DoubleBackend(DeviceBackend):
    preference = -1
    device_type = "double"
    library = HostBackend.library
    identity = seat = "the one double"
    reaches = (identity,)
    join = HostBackend.join

    def __init__(self, index, rank):
        self.device = torch.device("cpu")

    @classmethod
    def unavailable(cls):
        return None

    def enter_thread(self):
        pass

    def active(self):
        return nullcontext()

    def stream(self):
        return nullcontext(Immediate())

    def callers_stream(self):
        return Immediate()

    def mark(self):
        return Immediate()

    def follow(self, event):
        pass

    def capturing(self):
        return False

    def future(self):
        return torch.futures.Future()

    def host_tensor(self, like):
        return torch.empty_like(like)

    def pinned(self, memory):
        return nullcontext(memory.address)

    @contextmanager
    def allocated(self, nbytes):
        with open(os.memfd_create("double"), "r+b") as file:
            file.truncate(nbytes)
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}".encode()
            with self.opened(path, nbytes) as block:
                yield block, path

    @contextmanager
    def opened(self, handle, nbytes):
        with open(handle, "r+b") as file:
            yield torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=torch.uint8)
