"""NCCL's C functions, with the prototypes and numbers of nccl.h, on the c10d double."""

import ctypes
import threading
from ctypes import c_int, c_size_t, c_void_p
from types import SimpleNamespace

import torch
from torch.distributed import ReduceOp

_DTYPES = [
    torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64,
    torch.float16, torch.float32, torch.float64, torch.bfloat16,
]  # fmt: skip
_OPS = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.AVG]
communicators = {}
_group = threading.local()


def tensor_at(address, count, dtype):
    return torch.frombuffer(
        (ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype
    )


def _at(address, count, code):
    return tensor_at(address, count, _DTYPES[code])


def _total(address, count, dtype, op, library):
    options = SimpleNamespace(reduceOp=SimpleNamespace(op=_OPS[op]))
    return library.fold(_at(address, count, dtype), options)


def _all_reduce(send, receive, count, dtype, op, library):
    _at(receive, count, dtype).copy_(_total(send, count, dtype, op, library))


def _reduce(send, receive, count, dtype, op, root, library):
    total = _total(send, count, dtype, op, library)
    if root == library.rank:
        _at(receive, count, dtype).copy_(total)


def _reduce_scatter(send, receive, count, dtype, op, library):
    total = _total(send, library.size * count, dtype, op, library)
    _at(receive, count, dtype).copy_(total.view(library.size, count)[library.rank])


def _broadcast(send, receive, count, dtype, root, library):
    _at(receive, count, dtype).copy_(library.everyones(_at(send, count, dtype))[root])


def _all_gather(send, receive, count, dtype, library):
    gathered = torch.cat(library.everyones(_at(send, count, dtype)))
    _at(receive, library.size * count, dtype).copy_(gathered)


def _transfer(side):
    def post(address, count, dtype, peer, library):
        _group.library, _group.sides[side][peer] = library, _at(address, count, dtype)

    return post


def _start():
    _group.library, _group.sides = None, ({}, {})


def _end():
    """Only the pairs that have something to say meet, and nobody else need make the call."""
    if _group.library:
        _group.library.transfer(*_group.sides)
    del _group.sides


def _on_a_stream(body, *types):
    def call(*arguments):
        body(*arguments[:-2], communicators[arguments[-2]])

    return [*types, c_void_p, c_void_p], call


_BUFFERS = c_void_p, c_void_p, c_size_t, c_int
FUNCTIONS = {
    "ncclAllReduce": _on_a_stream(_all_reduce, *_BUFFERS, c_int),
    "ncclReduce": _on_a_stream(_reduce, *_BUFFERS, c_int, c_int),
    "ncclReduceScatter": _on_a_stream(_reduce_scatter, *_BUFFERS, c_int),
    "ncclBroadcast": _on_a_stream(_broadcast, *_BUFFERS, c_int),
    "ncclAllGather": _on_a_stream(_all_gather, *_BUFFERS),
    "ncclSend": _on_a_stream(_transfer(0), *_BUFFERS[1:], c_int),
    "ncclRecv": _on_a_stream(_transfer(1), *_BUFFERS[1:], c_int),
    "ncclGroupStart": ([], _start),
    "ncclGroupEnd": ([], _end),
}
