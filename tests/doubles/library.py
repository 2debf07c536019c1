"""NCCL, RCCL and HCCL as c10d backends over Gloo. Each refuses what the real one does."""

import ctypes
import functools
import os
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from . import nccl
from .device import Overlay, Stream, replace_torch, runtime
from .native import load_library

_FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}


class Library:
    watchdog_setting = ""
    made = 0

    def __init__(self, store, rank, size, options):
        assert os.environ[self.watchdog_setting] == "0"
        assert options._timeout > timedelta(days=1)
        type(self).made += 1
        self.rank, self.size, self._aborted, self.options = rank, size, False, options
        self._store = store
        self._gloo = None

    def allreduce(self, tensors, options):
        tensors[0].copy_(self.fold(tensors[0], options))
        return self._work()

    def reduce(self, tensors, options):
        total = self.fold(tensors[0], options)
        if options.rootRank == self.rank:
            tensors[0].copy_(total)
        return self._work()

    def _reduce_scatter_base(self, output, whole, options):
        output.copy_(self.fold(whole, options).view(self.size, -1)[self.rank])
        return self._work()

    def broadcast(self, tensors, options):
        tensors[0].copy_(self.everyones(tensors[0])[options.rootRank])
        return self._work()

    def allgather(self, outputs, inputs, options):
        for output, theirs in zip(outputs[0], self.everyones(inputs[0]), strict=True):
            output.copy_(theirs)
        return self._work()

    def _allgather_base(self, whole, tensor, options):
        return self.allgather([whole.view(self.size, -1)], [tensor], options)

    def alltoall(self, outputs, inputs, options):
        lengths = self.everyones(torch.tensor([len(tensor) for tensor in inputs]))
        padded = torch.zeros(self.size, max(map(max, lengths)) + 1, dtype=inputs[0].dtype)
        for row, tensor in zip(padded, inputs, strict=True):
            row[: len(tensor)] = tensor
        for output, rows, theirs in zip(outputs, self.everyones(padded), lengths, strict=True):
            assert len(output) == theirs[self.rank]
            output.copy_(rows[self.rank, : len(output)])
        return self._work()

    def shutdown(self):
        pass

    def _connect(self):
        return dist.ProcessGroupGloo(self._store, self.rank, self.size, self.options._timeout)

    def fold(self, tensor, options):
        op = options.reduceOp.op
        if op not in _FOLDS or not self._has(op, tensor.dtype):
            raise RuntimeError(f"{type(self).__name__} has no {op} of {tensor.dtype}")
        terms = self.everyones(tensor)
        if op == ReduceOp.AVG and tensor.is_floating_point():
            return sum(term / self.size for term in terms)
        total = functools.reduce(_FOLDS[op], terms)
        return total.div(self.size, rounding_mode="trunc") if op == ReduceOp.AVG else total

    def everyones(self, tensor):
        assert tensor.is_contiguous()
        if self._aborted:
            raise RuntimeError("the communicator was aborted")
        # Like the real ones, it connects at its first call.
        self._gloo = self._gloo or self._connect()
        everyones = [torch.empty_like(tensor) for _ in range(self.size)]
        as_bytes = [each.view(-1).view(torch.uint8) for each in (tensor, *everyones)]
        work = self._gloo.allgather([as_bytes[1:]], as_bytes[:1])
        while not work.is_completed():
            if self._aborted:
                raise RuntimeError("the communicator was aborted")
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=0.05))
        work.wait()
        return everyones


class ProcessGroupNCCL(Library):
    watchdog_setting = "TORCH_NCCL_ASYNC_ERROR_HANDLING"

    class Options:
        config = SimpleNamespace(blocking=1)

    def _comm_ptr(self):
        if self._aborted:
            raise RuntimeError("the communicator was aborted")
        nccl.communicators[id(self)] = self
        return id(self)

    def transfer(self, sends, receives):
        if self.rank in sends:
            receives.pop(self.rank).copy_(sends.pop(self.rank))
        works = [self._gloo.send([tensor], peer, 0) for peer, tensor in sends.items()]
        for work in works + [self._gloo.recv([out], peer, 0) for peer, out in receives.items()]:
            work.wait()

    def shutdown(self):
        nccl.communicators.pop(id(self), None)

    def abort(self):
        self._aborted = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))

    def _has(self, op, dtype):
        return dtype != torch.int16

    def _work(self):
        return None


class ProcessGroupHCCL(Library):
    """As on an Atlas A2."""

    watchdog_setting = "HCCL_ASYNC_ERROR_HANDLING"

    class Options:
        __slots__ = ("_timeout", "global_ranks_in_group", "group_id")

    def __init__(self, store, rank, size, options):
        assert len(options.global_ranks_in_group) == size
        assert options.global_ranks_in_group[rank] == int(os.environ["DOUBLES_RANK"])
        super().__init__(store, rank, size, options)

    def _connect(self):
        self._store.set(f"name/{self.rank}", self.options.group_id)
        assert self._store.get("name/0").decode() == self.options.group_id
        return super()._connect()

    def _has(self, op, dtype):
        no_product = op == ReduceOp.PRODUCT and dtype in (torch.int16, torch.bfloat16)
        return dtype not in (torch.float64, torch.uint8) and not no_product

    def _work(self):
        return SimpleNamespace(wait=lambda: True)


def pose_as_gpu_build(vendor, version, functions):
    """torch, as the backend of NVIDIA or of AMD sees it. It has loaded the C `functions`."""
    from hetccl.backends import gpu

    load_library(f"lib{vendor}.so", {**functions, **nccl.FUNCTIONS})
    cuda = runtime(
        vendor,
        can_device_access_peer=lambda one, other: True,
        ExternalStream=Stream,
        nccl=SimpleNamespace(version=lambda: (2, 28, 9)),
    )
    modules = [f"hetccl.backends.{name}" for name in ("gpu", "cuda", "rocm")]
    version = SimpleNamespace(**{"cuda": None, "hip": None, **version})
    native = Overlay(
        torch._C,
        _cuda_getDevice=cuda.current_device,
        _cuda_getCurrentRawStream=lambda index: Stream.cuda_stream,
        _cuda_isCurrentStreamCapturing=cuda.is_current_stream_capturing,
        __file__=f"lib{vendor}.so",
    )
    replace_torch(modules, cuda=cuda, version=version, _C=native)
    gpu.dist = Overlay(dist, ProcessGroupNCCL=ProcessGroupNCCL)
