"""The memory of device tensors, with the hazards of torch's caching allocator.

torch hands a freed block to its next owner on the same stream at once, while the last owner's
kernels may still be queued. To imitate those other owners, each block here is overwritten on its
stream when it is allocated and again when it is freed. So another stream that uses the block gets
wrong data, unless its work is ordered between the two writes.
"""

import ctypes
import mmap
import weakref
from collections import defaultdict

import torch

from . import streams

# As a float of any width this is a NaN.
_GARBAGE = 0xFF
# By address, every block of device memory, as a storage that does not own it.
_blocks = {}
# By graph, stream and size. They stay mapped, so that a late use reads garbage and does not crash.
_free = defaultdict(list)


def is_on_device(tensor):
    return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in _blocks


def adopt(address, device, nbytes):
    """Notes that the memory at `address` is device memory, and returns a storage over it."""
    _blocks[address] = torch._C._construct_storage_from_data_pointer(
        address, torch.device("cpu"), nbytes
    )
    return _blocks[address]


def disown(address):
    _blocks.pop(address, None)


def allocate(like):
    """A device tensor with the dtype, shape and strides of `like`, on the current stream."""
    stream = streams.thread.stream
    capture = stream.capture
    size = max(mmap.PAGESIZE, 1 << (like.untyped_storage().nbytes() - 1).bit_length())
    pool = _free[capture or stream, stream, size]
    try:
        mapping = pool.pop()
    except IndexError:
        mapping = mmap.mmap(-1, size)
    owner = (ctypes.c_char * size).from_buffer(mapping)
    address, used = ctypes.addressof(owner), like.untyped_storage().nbytes()

    def overwrite():
        streams.launch(stream, ctypes.memset, address, _GARBAGE, used)

    def free():
        # A graph's memory is its own. Other memory has no new owner while its stream captures.
        if stream.capture is capture:
            overwrite()
        pool.append(mapping)

    adopt(address, None, size)
    overwrite()
    weakref.finalize(owner, free).atexit = False
    return _on(torch.frombuffer(owner, dtype=torch.uint8).untyped_storage(), like)


def borrowed(tensor):
    """An alias that does not keep the tensor's memory alive, as a queued kernel does not."""
    if not is_on_device(tensor):
        return tensor
    alias = _on(_blocks[tensor.untyped_storage().data_ptr()], tensor)
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _on(storage, like):
    empty = torch.empty(0, dtype=like.dtype)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())
