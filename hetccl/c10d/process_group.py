"""The ProcessGroup that torch calls. Each collective turns its arguments into a request.

Where torch has renamed a method, the group has it under both the old name and the new.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm import reentry
from ..comm.communicator import Communicator
from ..comm.job import Job
from ..comm.requests import ALL_GATHER, ALL_TO_ALL, PREMUL_SUM, Request, call_of
from ..common import torch_internals as internals
from ..common.constants import NAME
from ..common.torch_internals import is_observed, never_traced, registers_every_work
from ..executor.pending import Pending
from ..planner.call import Counts
from . import arguments, ddp, monitored_barrier, sparse
from .arguments import Splits, check_list, only
from .functional import install_kernels
from .observers import observed, refuse_tracing
from .overloads import short_forms
from .own_backend import OwnBackend, OwnHostBackend
from .work import Work

Tensors = Tensor | Sequence[Tensor]
_STRIDED = torch.strided


class Dependent(Protocol):
    """An object that has made further groups from a group's ranks, and closes with that group."""

    def fail(self, what_happened: str) -> None: ...

    def close(self) -> None: ...


@never_traced
class Group(dist.ProcessGroup):
    """A hetccl group, as torch sees it."""

    def __init__(self, job: Job, communicator: Communicator, store: dist.Store) -> None:
        super().__init__(communicator.rank, communicator.size)  # type: ignore[call-arg]
        self._begin(store)
        self._adopt(job, communicator)

    def _begin(self, store: dist.Store) -> None:
        """Sets up what does not depend on the group's members."""
        self._store: dist.Store | None = store
        # What the group was made with, for a later group that takes its place.
        self.pg_options: Any = None
        self._name = ""
        # For each thread that is in a coalescing block, the Works of the block's calls so far.
        self._blocks: dict[int, list[Work]] = {}
        self.dependents: list[Dependent] = []
        # Keeps alive the Works of DDP's Join, which holds only their C++ objects.
        self._kept: deque[Work | None] = deque(maxlen=64)

    def _adopt(self, job: Job, communicator: Communicator) -> None:
        self.job, self.communicator = job, communicator
        self._rank, self._size = communicator.rank, communicator.size
        for device_type in ("cpu", communicator.device.type):
            install_kernels(device_type)

    @short_forms(internals.AllreduceOptions, "op")
    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        tensor = only(tensors)
        if tensor.layout is not _STRIDED:
            sparse.all_reduce(self, tensor, opts.reduceOp, opts.timeout)
            return self._joined([tensor], [])
        work = self._run(("all_reduce", hash(opts.reduceOp), None, None), [], [tensor], opts)
        if work is not None and tensor.numel() == 1 and ddp.is_for_join():
            self._kept.append(work)
        return work

    @short_forms(internals.ReduceOptions, "root", "op")
    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        request: Request = "reduce", hash(opts.reduceOp), self._root(opts), None
        return self._run(request, [], [only(tensors)], opts)

    @short_forms(internals.BroadcastOptions, "root")
    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._run(("broadcast", None, self._root(opts), None), [], [only(tensors)], opts)

    @short_forms(internals.AllgatherOptions)
    def allgather(self, outputs: Sequence[Any], inputs: Tensors, opts: Any) -> Work | None:
        tensor = only(inputs)
        blocks = check_list(outputs, inputs, self._size, "output", only_at=self._rank)
        if all(block.numel() == tensor.numel() for block in blocks):
            return self._run(ALL_GATHER, [tensor], blocks, opts)
        # If the blocks differ in size, each is sent by a broadcast of its own.
        refuse_tracing("all_gather")
        self.communicator.copy(blocks[self._rank], tensor)
        works = [
            self._run(("broadcast", None, root, None), [], [block], opts)
            for root, block in enumerate(blocks)
        ]
        return self._joined(blocks, works)

    @short_forms(internals.AllgatherOptions)
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self._run(ALL_GATHER, [tensor], [output], opts)

    @short_forms(internals.ReduceScatterOptions, "op")
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Any], opts: Any) -> Work | None:
        output, op = only(outputs), hash(opts.reduceOp)
        blocks = check_list(inputs, outputs, self._size, "input", only_at=self._rank)
        if all(block.numel() == output.numel() for block in blocks):
            return self._run(("reduce_scatter", op, None, None), blocks, [output], opts)
        # If the blocks differ in size, each gets a reduce of its own. `call_of` checks the
        # arguments first, so that a bad call raises before the output is overwritten.
        refuse_tracing("reduce_scatter")
        call_of(("reduce", op, self._rank, None), [], [output], self._size)
        self.communicator.copy(output, blocks[self._rank])
        blocks[self._rank] = output
        works = [
            self._run(("reduce", op, root, None), [], [block], opts)
            for root, block in enumerate(blocks)
        ]
        return self._joined([output], works)

    @short_forms(internals.ReduceScatterOptions, "op")
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        request: Request = "reduce_scatter", hash(opts.reduceOp), None, None
        return self._run(request, [tensor], [output], opts)

    @short_forms(internals.GatherOptions, "root")
    def gather(self, outputs: Sequence[Any], inputs: Tensors, opts: Any) -> Work | None:
        root = self._root(opts)
        blocks = self._at_root(outputs, inputs, root, "output")
        return self._run(("gather", None, root, None), [only(inputs)], blocks, opts)

    @short_forms(internals.GatherOptions, "root")
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        root = self._root(opts)
        outputs = [output] if root == self._rank else []
        return self._run(("gather", None, root, None), [tensor], outputs, opts)

    @short_forms(internals.ScatterOptions, "root")
    def scatter(self, outputs: Tensors, inputs: Sequence[Any], opts: Any) -> Work | None:
        root = self._root(opts)
        blocks = self._at_root(inputs, outputs, root, "input")
        return self._run(("scatter", None, root, None), blocks, [only(outputs)], opts)

    @short_forms(internals.AllToAllOptions)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        arguments.check_one_each(inputs, self._size, "input")
        arguments.check_one_each(outputs, self._size, "output")
        counts = tuple(tensor.numel() for tensor in (*inputs, *outputs))
        return self._run(ALL_TO_ALL, list(inputs), list(outputs), opts, counts)

    @short_forms(internals.AllToAllOptions)
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, receives: Splits, sends: Splits, opts: Any
    ) -> Work | None:
        counts = arguments.split_counts(tensor, sends, output, receives, self._size)
        return self._run(ALL_TO_ALL, [tensor], [output], opts, counts)

    @short_forms(internals.BarrierOptions)
    def barrier(self, opts: Any) -> Work | None:
        # The token is a CPU tensor, so that waiting for it blocks the host on a device rank too.
        token = torch.zeros(1, dtype=torch.int32, device="cpu")
        return self._run(("barrier", None, None, None), [], [token], opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        seconds = self.communicator.health.timeout if timeout is None else timeout.total_seconds()
        monitored_barrier.monitored_barrier(self.communicator, seconds, wait_all_ranks)

    @short_forms(internals.AllreduceCoalescedOptions, "op")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        return self._joined(tensors, [self.allreduce(tensor, opts) for tensor in tensors])

    @short_forms(internals.AllgatherOptions)
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        by_input = zip(zip(*outputs, strict=True), inputs, strict=True)
        works = [self.allgather([list(blocks)], [tensor], opts) for blocks, tensor in by_input]
        return self._joined([tensor for listed in outputs for tensor in listed], works)

    @short_forms(internals.AllgatherOptions)
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._joined(outputs, [self.all_gather_single(*pair, opts) for pair in pairs])

    @short_forms(internals.ReduceScatterOptions)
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

    @property
    def supports_reconfigure(self) -> bool:
        return False

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store | None:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self.communicator.calls

    def _set_sequence_number_for_group(self) -> None:
        """Does nothing, since every group already numbers its calls from 1."""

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
        # torch also calls this while it makes the group. If it got the library's backend then,
        # it would connect the library at once.
        if internals.is_on_record(self) or type(self) is not Group:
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

    def _run(
        self,
        request: Request,
        inputs: list[Tensor],
        outputs: list[Tensor],
        opts: Any,
        counts: Counts | None = None,
    ) -> Work | None:
        """Passes any collective to the group's Launcher, and returns its Work.

        As with NCCL, a blocking call returns None if nothing is left to wait for.
        """
        comm, wait, timeout = self.communicator, not opts.asyncOp, opts.timeout
        # torch's value for no timeout is negative.
        seconds = timeout.total_seconds() if timeout.days >= 0 else None
        factor = opts.reduceOp.__getstate__()[1] if request[1] == PREMUL_SUM else None
        if counts and counts[self._rank] != counts[self._size + self._rank]:
            arguments.refuse_own_block(counts, self._rank, self._size)
        if comm.compares_shapes:
            request = arguments.with_shape(request, inputs, outputs)
        if is_observed():
            with observed(request[0], inputs or outputs, self._size):
                pending = comm.collective(request, inputs, outputs, wait, seconds, counts, factor)
        else:
            pending = comm.collective(request, inputs, outputs, wait, seconds, counts, factor)
        return self._work(outputs, pending) if pending or not wait else None

    def _transfer(self, tensor: Tensor, sends: bool, peer: int | None, tag: int) -> Work:
        if not monitored_barrier.RESERVED_TAG < tag < 1 << 63:
            raise ValueError(f"tag {tag} does not fit in 63 bits and a sign")
        if not is_observed():
            return self._work([tensor], self.communicator.transfer(tensor, sends, peer, tag))
        with observed("send" if sends else "recv", [tensor], 2):
            return self._work([tensor], self.communicator.transfer(tensor, sends, peer, tag))

    def _work(self, results: list[Tensor], parts: Sequence[Pending]) -> Work:
        work = Work(self, results, parts)
        if self._blocks and (block := self._blocks.get(threading.get_ident())) is not None:
            # A blocking send may need a receive that comes later in the block.
            work.held = not all(part.in_turn for part in parts)
            block.append(work)
        if registers_every_work():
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
    """Returns `group`, or the world if `group` is None. Raises unless that is a hetccl group."""
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, Group):
        raise ValueError(f"{caller} needs a hetccl group that this rank is in, not {chosen!r}")
    return chosen
