"""The imaginary vendor of examples/vendor_plugin/hetccl_acme.py: its torch device and its driver.

Its streams cannot wait for a counter. Devices 0 to 3 can map each other's memory, as can 4 to 7.
ACME_SITE is the folder in which the plug-in is installed.
"""

import ctypes
import os
import sys
from ctypes import c_int, c_uint64, c_void_p

import torch
import torch.distributed as dist

from . import allocator, device, streams
from .library import ProcessGroupNCCL
from .memory import BLOCK_OFFSET, Memory
from .native import load_library
from .rocm import give

# The addresses of the blocks that are allocated or mapped at the moment.
held = set()


def install():
    memory = Memory(BLOCK_OFFSET)

    def hold(out, address):
        held.add(address)
        give(out, address)

    def release(address):
        held.remove(address)
        memory.free(address)

    def can_access_peer(out, index):
        streams.check_card()
        give(out, index // 4 == streams.own_card() // 4, c_int)

    def export_dma_buf(fd, offset, address, nbytes):
        streams.check_card()
        give(fd, memory.export(address, nbytes), c_int)
        give(offset, BLOCK_OFFSET, c_uint64)

    functions = {
        "acmeMalloc": ([c_void_p, c_uint64], lambda out, size: hold(out, memory.allocate(size))),
        "acmeFree": ([c_uint64], release),
        "acmeCanAccessPeer": ([c_void_p, c_int], can_access_peer),
        "acmeIpcExport": (
            [c_void_p, c_uint64],
            lambda out, address: ctypes.memmove(out, memory.handle(address), 64),
        ),
        "acmeIpcOpen": (
            [c_void_p, c_void_p],
            lambda out, handle: hold(out, memory.open(ctypes.string_at(handle, 64))),
        ),
        "acmeIpcClose": ([c_uint64], release),
        "acmeDmaBufExport": ([c_void_p, c_void_p, c_uint64, c_uint64], export_dma_buf),
    }
    load_library("libacme.so", functions)
    native = device.Overlay(torch._C, _construct_storage_from_data_pointer=allocator.adopt)
    device.replace_torch(["hetccl.common.torch_internals"], acme=device.runtime("acme"), _C=native)
    os.environ[ProcessGroupNCCL.watchdog_setting] = "0"
    dist.ProcessGroupACCL = ProcessGroupNCCL
    sys.path.append(os.environ["ACME_SITE"])
