"""Doubles of NCCL, RCCL and HCCL: c10d backends over Gloo that refuse what the real ones refuse."""

import ctypes
import functools
import os
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from . import allocator, fibers, graphs, launch_order, nccl, pools, streams
from .device import Overlay, replace_torch, runtime
from .native import load_library
from .nested import each_tensor, tensors_in

_FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}


def _collective(body):
    """Makes a method of the backend from `body`, which is what the library's kernel does."""

    @functools.wraps(body)
    def call(library, *arguments):
        *tensors, options = arguments
        if hasattr(options, "reduceOp"):
            library.check(options.reduceOp.op, tensors_in(tensors)[0].dtype)
        tensors = each_tensor(allocator.borrowed, tensors)
        kernel = functools.partial(body, library, *tensors, options)
        if library.uses_callers_stream and not options.asyncOp:
            library.enter(streams.thread.stream, body.__name__, kernel)
            return None
        library.stream.wait_stream(streams.thread.stream)
        end = library.enter(library.stream, body.__name__, kernel)
        return SimpleNamespace(wait=lambda: streams.follow(streams.thread.stream, end) or True)

    return call


class Library:
    watchdog_setting = ""
    # For a blocking call. Any other runs on the library's own stream, until its Work is waited for.
    uses_callers_stream = False
    made = 0
    # How often the process has aborted a communicator that a thread was inside.
    aborts_under_a_thread = 0

    def __init__(self, store, rank, size, options):
        assert os.environ[self.watchdog_setting] == "0"
        assert options._timeout > timedelta(days=1)
        type(self).made += 1
        self.rank, self.size, self.aborted, self.options = rank, size, False, options
        self._store, self._threads_inside = store, set()
        self._gloo, self.stream = None, streams.Stream()

    @_collective
    def allreduce(self, tensors, options):
        tensors[0].copy_(self.fold(tensors[0], options.reduceOp.op))

    @_collective
    def reduce(self, tensors, options):
        total = self.fold(tensors[0], options.reduceOp.op)
        if options.rootRank == self.rank:
            tensors[0].copy_(total)

    @_collective
    def _reduce_scatter_base(self, output, whole, options):
        output.copy_(self.fold(whole, options.reduceOp.op).view(self.size, -1)[self.rank])

    @_collective
    def broadcast(self, tensors, options):
        tensors[0].copy_(self.everyones(tensors[0])[options.rootRank])

    @_collective
    def allgather(self, outputs, inputs, options):
        for output, theirs in zip(outputs[0], self.everyones(inputs[0]), strict=True):
            output.copy_(theirs)

    @_collective
    def _allgather_base(self, whole, tensor, options):
        whole.view(-1).copy_(torch.cat([theirs.view(-1) for theirs in self.everyones(tensor)]))

    @_collective
    def alltoall(self, outputs, inputs, options):
        lengths = self.everyones(torch.tensor([len(tensor) for tensor in inputs]))
        padded = torch.zeros(self.size, max(map(max, lengths)) + 1, dtype=inputs[0].dtype)
        for row, tensor in zip(padded, inputs, strict=True):
            row[: len(tensor)] = tensor
        for output, rows, theirs in zip(outputs, self.everyones(padded), lengths, strict=True):
            assert len(output) == theirs[self.rank]
            output.copy_(rows[self.rank, : len(output)])

    def shutdown(self):
        pass

    def _connect(self):
        return dist.ProcessGroupGloo(self._store, self.rank, self.size, self.options._timeout)

    def enter(self, stream, verb, kernel):
        if self.aborted:
            raise RuntimeError("the communicator was aborted")
        # Like the real ones, it connects at its first call, and blocks the host meanwhile.
        self._gloo = self._gloo or self._connect()
        self._threads_inside.add(threading.get_ident())
        try:
            return launch_order.enter(self, stream, verb, kernel)
        finally:
            self._threads_inside.discard(threading.get_ident())

    def check(self, op, dtype):
        if op not in _FOLDS or not self._has(op, dtype):
            raise RuntimeError(f"{type(self).__name__} has no {op} of {dtype}")

    def fold(self, tensor, op):
        self.check(op, tensor.dtype)
        terms = self.everyones(tensor)
        if op == ReduceOp.AVG and tensor.is_floating_point():
            return sum(term / self.size for term in terms)
        total = functools.reduce(_FOLDS[op], terms)
        return total.div(self.size, rounding_mode="trunc") if op == ReduceOp.AVG else total

    def everyones(self, tensor):
        assert tensor.is_contiguous()
        everyones = [torch.empty_like(tensor) for _ in range(self.size)]
        as_bytes = [each.view(-1).view(torch.uint8) for each in (tensor, *everyones)]
        work = self._gloo.allgather([as_bytes[1:]], as_bytes[:1])
        while not work.is_completed():
            if self.aborted:
                raise RuntimeError("the communicator was aborted")
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=0.05))
        work.wait()
        return everyones


class ProcessGroupNCCL(Library):
    watchdog_setting = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    uses_callers_stream = True

    class Options:
        config = SimpleNamespace(blocking=1)

    def _comm_ptr(self):
        if self.aborted:
            raise RuntimeError("the communicator was aborted")
        # torch looks the communicator up by its current device.
        if streams.torchs_card() != streams.own_card():
            return 0
        nccl.communicators[id(self)] = self
        return id(self)

    def transfer(self, sends, receives):
        sends, receives = dict(sends), dict(receives)
        if self.rank in sends:
            receives.pop(self.rank).copy_(sends.pop(self.rank))
        # Gloo's sends and receives cannot be polled or cancelled. So a thread waits for them, and
        # they use copies, since after an abort they outlive the caller's buffers.
        landed = {peer: torch.empty_like(out) for peer, out in receives.items()}
        works = [self._gloo.send([tensor.clone()], peer, 0) for peer, tensor in sends.items()]
        works += [self._gloo.recv([out], peer, 0) for peer, out in landed.items()]
        ended = Future()

        def wait_for_all():
            try:
                ended.set_result([work.wait() for work in works])
            except RuntimeError as error:
                ended.set_exception(error)

        threading.Thread(target=wait_for_all, name="double-transfer", daemon=True).start()
        while not wait([ended], timeout=0.05).done:
            if self.aborted:
                raise RuntimeError("the communicator was aborted")
        ended.result()
        for peer, out in receives.items():
            out.copy_(landed[peer])

    def shutdown(self):
        nccl.communicators.pop(id(self), None)

    def abort(self):
        Library.aborts_under_a_thread += bool(self._threads_inside)
        self.aborted = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))

    def _has(self, op, dtype):
        return dtype != torch.int16


class ProcessGroupHCCL(Library):
    """HCCL, with the limits that it has on an Atlas A2."""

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


def pose_as_gpu_build(vendor, version, functions):
    """Makes torch look like a CUDA or ROCm build to hetccl, with the C `functions` loaded."""
    from hetccl.backends import gpu, pool_segments
    from hetccl.backends.cuda import CudaBackend
    from hetccl.backends.rocm import RocmBackend

    from hetccl.executor import warm_up

    # The real sizes would take Gloo most of a second for each communicator.
    warm_up._MOST_BYTES = 256
    if not fibers.is_wanted():
        del CudaBackend.compiler, RocmBackend.compiler
    load_library(f"lib{vendor}.so", {**functions, **nccl.FUNCTIONS})
    cuda = runtime(
        vendor,
        can_device_access_peer=lambda one, other: True,
        ExternalStream=lambda handle, device: streams.by_handle(handle),
        CUDAGraph=graphs.CUDAGraph,
        MemPool=pools.MemPool,
        use_mem_pool=pools.use_mem_pool,
        nccl=SimpleNamespace(version=lambda: (2, 28, 9)),
    )
    modules = [f"hetccl.backends.{name}" for name in ("gpu", "cuda", "rocm")]
    version = SimpleNamespace(**{"cuda": None, "hip": None, **version})
    native = Overlay(
        torch._C,
        _cuda_getDevice=cuda.current_device,
        _cuda_getCurrentRawStream=lambda index: streams.thread.stream.cuda_stream,
        _construct_storage_from_data_pointer=allocator.adopt,
        _cuda_isCurrentStreamCapturing=cuda.is_current_stream_capturing,
        _cuda_customAllocator=pools.custom_allocator,
        __file__=f"lib{vendor}.so",
    )
    modules.append("hetccl.common.torch_internals")
    replace_torch(modules, cuda=cuda, version=version, _C=native)
    pool_segments.torch = Overlay(torch, cuda=cuda, empty=pools.empty)
    gpu.dist = Overlay(dist, ProcessGroupNCCL=ProcessGroupNCCL)
