"""Launches a kernel that g++ has compiled, as cuLaunchKernel and hipModuleLaunchKernel do.

The kernel may have any parameters, and a grid of one or two dimensions.
"""

import ctypes
import re
from collections import Counter
from ctypes import c_uint32, c_uint64, c_void_p
from functools import partial
from pathlib import Path

from . import streams

_KERNEL = re.compile(r"(?:\nKERNEL|__global__ void __launch_bounds__\([\w, ]+\))\s+(\w+)\(")
_MOST_THREADS, _MOST_ROWS, _MOST_PARAMETER_BYTES = 1024, 65535, 4096
_names = {}
# How often each kernel has been launched, by its name.
counts = Counter()


class _Launchable(ctypes.Structure):
    _fields_ = [
        ("run", ctypes.CFUNCTYPE(None, *[c_uint32] * 5, c_void_p)),
        ("count", c_uint32),
        ("sizes", c_uint32 * 32),
    ]


def launchable(source):
    """Returns the source, followed by what `find` needs for each of its kernels."""
    entries = [f"LAUNCHABLE({name})" for name in _KERNEL.findall(source)]
    return "\n".join([source, Path(__file__).with_suffix(".h").read_text(), *entries])


def find(module, name):
    """The handle of a kernel in a loaded image."""
    handle = ctypes.addressof(_Launchable.in_dll(module, f"launchable_{name}"))
    _names[handle] = name
    return handle


def launch(memory, handle, columns, rows, layers, threads, y, z, shared, stream, parameters, extra):
    assert (layers, y, z, shared, extra) == (1, 1, 1, 0, None)
    assert columns > 0 and 0 < rows <= _MOST_ROWS and 0 < threads <= _MOST_THREADS
    kernel = _Launchable.from_address(handle)
    assert sum(kernel.sizes) <= _MOST_PARAMETER_BYTES
    # The parameters are copied now, since the caller may reuse its own at once.
    given = (c_void_p * kernel.count).from_address(parameters)
    copies = [_copied(memory, at, size) for at, size in zip(given, kernel.sizes, strict=False)]

    pointers = (c_void_p * len(copies))(*map(ctypes.addressof, copies))

    def run(threads=threads, blocks=(0, columns * rows), kept=copies):
        kernel.run(columns, rows, threads, *blocks, pointers)

    name, stream = _names[handle], streams.by_handle(stream)
    counts[name] += 1
    if name == "hetccl_transfers" or (name, columns, rows) == ("hetccl_steps", 1, 1):
        # These blocks have barriers, and may wait. Each runs with one thread, on a core.
        streams.launch_spinning(
            stream, [partial(run, 1, (k, k + 1)) for k in range(columns * rows)]
        )
    elif name.startswith(("send_", "receive_")):
        # MoE's blocks wait only for the host and for the first block, so they can take turns.
        streams.launch_spinning(stream, [run])
    else:
        streams.launch(stream, run)


def reaches(target):
    """CUDA's test of a counter, which allows for wrapping."""
    return lambda counter: (counter - target) % 2**32 < 2**31


def _copied(memory, address, size):
    """Copies a parameter. A word of it that points into pinned memory gets the host's address."""
    words = (c_uint64 * -(-size // 8))()
    ctypes.memmove(words, address, size)
    for index, word in enumerate(words):
        if word >> 32 & 0xFFFF and memory.is_pinned(word):
            words[index] = memory.seen_by_a_kernel(word)
    return words
