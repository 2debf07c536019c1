"""The ProcessGroup that torch calls. Methods that torch has renamed have both spellings."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from ..comm import reentry
from ..comm.communicator import Communicator
from ..comm.job import Job
from ..comm.tracing import may_be_tracing, refuse_tracing
from ..common.constants import NAME
from ..common.torch_internals import never_traced
from ..executor.emulated_ops import EmulatedOp
from ..executor.pending import Pending
from ..planner.call import BARRIER, Call, Kind
from . import arguments, ddp, monitored_barrier, profiling, sparse
from .arguments import Splits, check_joined, check_list, movement, only, reduction
from .functional import install_kernels
from .overloads import short_forms
from .own_backend import OwnBackend, OwnHostBackend
from .work import Work

Tensors = Tensor | Sequence[Tensor]
_AllreduceOptions, _STRIDED = c10d.AllreduceOptions, torch.strided


class Dependent(Protocol):
    def fail(self, what_happened: str) -> None: ...

    def close(self) -> None: ...


@never_traced
class Group(dist.ProcessGroup):
    def __init__(self, job: Job, communicator: Communicator, store: dist.Store) -> None:
        super().__init__(communicator.rank, communicator.size)  # type: ignore[call-arg]
        self.job, self.communicator = job, communicator
        self._store: dist.Store | None = store
        self._rank, self._size = communicator.rank, communicator.size
        self._name = ""
        # By thread, the calls of its open coalescing block.
        self._blocks: dict[int, list[Work]] = {}
        # The groups that hetccl has made for itself among this one's ranks.
        self.dependents: list[Dependent] = []
        self._kept: deque[Work | None] = deque(maxlen=64)
        for device_type in ("cpu", communicator.device.type):
            install_kernels(device_type)

    def allreduce(self, *given: Any, **named: Any) -> Work | None:
        """A small all-reduce takes less time than the layers of Python below."""
        if len(given) != 2:
            return self._all_reduce(*given, **named)
        tensors, opts = given
        if not (
            type(opts) is _AllreduceOptions
            and type(tensors) is list
            and len(tensors) == 1
            and (tensor := tensors[0]).layout is _STRIDED
            and tensor.is_contiguous()
            and not (tensor.is_neg() or profiler._is_profiler_enabled or may_be_tracing())
            and opts.timeout.days < 0
            # A complex tensor may be a conjugate view, and torch passes real views of them anyway.
            and not (dtype := tensor.dtype).is_complex
        ):
            return self._all_reduce(tensors, opts, **named)
        key = tensor.nbytes, dtype, hash(opts.reduceOp), tensor.get_device()
        if not opts.asyncOp:
            if self.communicator.repeat(key, tensors):
                return None
        elif tensor.numel() == 1:
            return self._all_reduce(tensors, opts)  # It may be the one that DDP's join makes.
        elif pending := self.communicator.repeat_async(key, tensor):
            return self._work([tensor], pending)
        call, emulated_op = reduction("all_reduce", tensor, opts, self._size)
        work = self._run(call, [], [tensor], opts, emulated_op)
        if not emulated_op:
            self.communicator.remember(key, call, tensor)
        return work

    @short_forms(c10d.AllreduceOptions, "op")
    def _all_reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        tensor = only(tensors)
        if tensor.layout != torch.strided:
            sparse.all_reduce(self, tensor, opts.reduceOp, opts.timeout)
            return self._joined([tensor], [])
        work = self._reduce("all_reduce", [], tensor, opts)
        if work and tensor.numel() == 1 and opts.asyncOp and ddp.is_for_join():
            self._kept.append(work)
        return work

    @short_forms(c10d.ReduceOptions, "root", "op")
    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._reduce("reduce", [], only(tensors), opts, self._root(opts))

    @short_forms(c10d.BroadcastOptions, "root")
    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        tensor = only(tensors)
        return self._run(movement("broadcast", tensor, self._root(opts)), [], [tensor], opts)

    @short_forms(c10d.AllgatherOptions)
    def allgather(self, outputs: Sequence[Any], inputs: Tensors, opts: Any) -> Work | None:
        tensor = only(inputs)
        blocks = check_list(outputs, inputs, self._size, "output", only_at=self._rank)
        if all(block.numel() == tensor.numel() for block in blocks):
            return self._run(movement("all_gather", tensor), [tensor], blocks, opts)
        self.communicator.copy(blocks[self._rank], tensor)
        calls = [(movement("broadcast", block, root), block) for root, block in enumerate(blocks)]
        return self._joined(blocks, [self._run(call, [], [block], opts) for call, block in calls])

    @short_forms(c10d.AllgatherOptions)
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        whole = check_joined(output, tensor, self._size, "output")
        return self._run(movement("all_gather", tensor), [tensor], whole, opts)

    @short_forms(c10d.ReduceScatterOptions, "op")
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Any], opts: Any) -> Work | None:
        output = only(outputs)
        blocks = check_list(inputs, outputs, self._size, "input", only_at=self._rank)
        if all(block.numel() == output.numel() for block in blocks):
            return self._reduce("reduce_scatter", blocks, output, opts)
        reduction("reduce", output, opts, self._size)  # A refused op must leave the output alone.
        self.communicator.copy(output, blocks[self._rank])
        blocks[self._rank] = output
        works = [self._reduce("reduce", [], block, opts, root) for root, block in enumerate(blocks)]
        return self._joined([output], works)

    @short_forms(c10d.ReduceScatterOptions, "op")
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        whole = check_joined(tensor, output, self._size, "input")
        return self._reduce("reduce_scatter", whole, output, opts)

    @short_forms(c10d.GatherOptions, "root")
    def gather(self, outputs: Sequence[Any], inputs: Tensors, opts: Any) -> Work | None:
        tensor, root = only(inputs), self._root(opts)
        blocks = self._at_root(outputs, inputs, root, "output")
        return self._run(movement("gather", tensor, root), [tensor], blocks, opts)

    @short_forms(c10d.GatherOptions, "root")
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        root = self._root(opts)
        whole = check_joined(output, tensor, self._size, "output") if root == self._rank else []
        return self._run(movement("gather", tensor, root), [tensor], whole, opts)

    @short_forms(c10d.ScatterOptions, "root")
    def scatter(self, outputs: Tensors, inputs: Sequence[Any], opts: Any) -> Work | None:
        output, root = only(outputs), self._root(opts)
        blocks = self._at_root(inputs, outputs, root, "input")
        return self._run(movement("scatter", output, root), blocks, [output], opts)

    @short_forms(c10d.AllToAllOptions)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        arguments.check_one_each(inputs, self._size, "input")
        arguments.check_one_each(outputs, self._size, "output")
        arguments.check_dtypes([*inputs, *outputs], inputs[0])
        sends, receives = ([tensor.numel() for tensor in side] for side in (inputs, outputs))
        call = arguments.exchange(inputs[0].dtype, sends, receives, self._rank)
        return self._run(call, list(inputs), list(outputs), opts)

    @short_forms(c10d.AllToAllOptions)
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, receives: Splits, sends: Splits, opts: Any
    ) -> Work | None:
        call = arguments.split_exchange(tensor, output, sends, receives, self._rank, self._size)
        return self._run(call, [tensor], [output], opts)

    @short_forms(c10d.BarrierOptions)
    def barrier(self, opts: Any) -> Work | None:
        # On the CPU, so that waiting for it blocks the host on a device rank too.
        token = [torch.zeros(1, dtype=torch.int32, device="cpu")]
        return self._run(BARRIER, [], token, opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        seconds = self.communicator.health.timeout if timeout is None else timeout.total_seconds()
        monitored_barrier.monitored_barrier(self.communicator, seconds, wait_all_ranks)

    @short_forms(c10d.AllreduceCoalescedOptions, "op")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        return self._joined(tensors, [self._all_reduce(tensor, opts) for tensor in tensors])

    @short_forms(c10d.AllgatherOptions)
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        by_input = zip(zip(*outputs, strict=True), inputs, strict=True)
        works = [self.allgather([list(blocks)], [tensor], opts) for blocks, tensor in by_input]
        return self._joined([tensor for listed in outputs for tensor in listed], works)

    @short_forms(c10d.AllgatherOptions)
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._joined(outputs, [self.all_gather_single(*pair, opts) for pair in pairs])

    @short_forms(c10d.ReduceScatterOptions)
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._joined(outputs, [self.reduce_scatter_single(*pair, opts) for pair in pairs])

    def _start_coalescing(self, device: object) -> None:
        self._blocks[threading.get_ident()] = []

    def _end_coalescing(self, device: object) -> Work:
        works = self._blocks.pop(threading.get_ident())
        for work in works:
            work.held = False
        return self._joined([tensor for work in works for tensor in work.result()], works)

    startCoalescing, endCoalescing = _start_coalescing, _end_coalescing
    gather_into_tensor = gather_single
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(
            only(tensors), True, arguments.check_rank(peer, self._size, "destination"), tag
        )

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(
            only(tensors), False, arguments.check_rank(peer, self._size, "source"), tag
        )

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._transfer(only(tensors), False, None, tag)

    recvAnysource = recv_anysource

    def set_timeout(self, timeout: timedelta) -> None:
        self.communicator.health.set_timeout(timeout.total_seconds())

    def shutdown(self) -> None:
        self._end(self._shut_down)

    def abort(self) -> None:
        self._end(self._abort)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store | None:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self.communicator.calls

    def _set_sequence_number_for_group(self) -> None:
        """Every group's calls already count from 1."""

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        return [
            torch.device(kind) for kind in dict.fromkeys(["cpu", self.communicator.device.type])
        ]

    def _get_backend(self, device: torch.device) -> Any:
        # torch asks while it makes the group, and would connect the library there and then.
        if self in dist.distributed_c10d._world.pg_map or type(self) is not Group:
            library = self.communicator.library(device)
            if library is not None:
                return library
        return (OwnHostBackend if device.type == "cpu" else OwnBackend)(self.communicator)

    get_backend = _get_backend

    def _end(self, how: Callable[[], None]) -> None:
        # The store may be a server, whose port the next world needs.
        self._store = None
        if not self.communicator.health.is_inherited:
            reentry.end_safely(how, self.communicator)

    def _shut_down(self) -> None:
        while self.dependents:
            self.dependents.pop().close()
        self.job.destroy_group(self.communicator)

    def _abort(self) -> None:
        self.communicator.health.fail_here("aborted the group")
        for dependent in self.dependents:
            dependent.fail("aborted the group")
        self._shut_down()

    def _reduce(
        self, kind: Kind, inputs: list[Tensor], output: Tensor, opts: Any, root: int | None = None
    ) -> Work | None:
        call, emulated_op = reduction(kind, output, opts, self._size, root)
        return self._run(call, inputs, [output], opts, emulated_op)

    def _run(
        self,
        call: Call,
        inputs: list[Tensor],
        outputs: list[Tensor],
        opts: Any,
        emulated_op: EmulatedOp | None = None,
    ) -> Work | None:
        wait, timeout, group = not opts.asyncOp, arguments.own_timeout(opts), self.communicator
        if group.compares_shapes:
            call = arguments.with_shape(call, inputs, outputs)
        if profiler._is_profiler_enabled:
            with profiling.calling(call.kind, inputs or outputs, self._size):
                pending = group.collective(call, inputs, outputs, wait, emulated_op, timeout)
        else:
            pending = group.collective(call, inputs, outputs, wait, emulated_op, timeout)
        # As with NCCL, a blocking call gets no Work if it has nothing left to wait for.
        return self._work(outputs, pending) if pending or not wait else None

    def _transfer(self, tensor: Tensor, sends: bool, peer: int | None, tag: int) -> Work:
        if not monitored_barrier.RESERVED_TAG < tag < 1 << 63:
            raise ValueError(f"tag {tag} does not fit in 63 bits and a sign")
        if may_be_tracing():
            refuse_tracing("send or receive")
        with profiling.calling("send" if sends else "recv", [tensor], 2):
            return self._work([tensor], [self.communicator.transfer(tensor, sends, peer, tag)])

    def _work(self, results: list[Tensor], parts: Sequence[Pending]) -> Work:
        work = Work(self, results, parts)
        if self._blocks and (block := self._blocks.get(threading.get_ident())) is not None:
            # A blocking send may need a receive that comes later in the block.
            work.held = not all(part.in_turn for part in parts)
            block.append(work)
        if c10d._allow_inflight_collective_as_graph_input():
            work.register()
        return work

    def _joined(self, results: list[Tensor], works: Sequence[Work | None]) -> Work:
        parts = [part for work in works if work for part in work.parts]
        return Work(self, list(results), parts)

    def _root(self, opts: Any) -> int:
        return arguments.check_rank(opts.rootRank, self._size, "root")

    def _at_root(self, lists: Sequence[Any], like: Tensors, root: int, what: str) -> list[Tensor]:
        return check_list(lists, like, self._size, what) if root == self._rank else []


def as_hetccl(group: dist.ProcessGroup | None, caller: str) -> Group:
    """`group`, or the world if that is None."""
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, Group):
        raise ValueError(f"{caller} needs a hetccl group that this rank is in, not {chosen!r}")
    return chosen
