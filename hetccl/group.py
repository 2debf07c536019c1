"""The ProcessGroup that torch calls. Methods that torch has renamed have both spellings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import arguments
from .arguments import check_joined, check_list, movement, only, reduction
from .autoload import NAME
from .communicator import Communicator
from .errors import PeerError
from .job import Job
from .pending import Work
from .planner.call import BARRIER, Call

Tensors = Tensor | Sequence[Tensor]


class _NoSplitting:
    """What torch asks of a group's backend before it decides how to make subgroups."""

    supports_splitting = False
    supports_coalescing = False


class Group(dist.ProcessGroup):
    def __init__(self, job: Job, communicator: Communicator) -> None:
        super().__init__(communicator.rank, communicator.size)  # type: ignore[call-arg]
        self.job, self.communicator = job, communicator
        self._rank, self._size = communicator.rank, communicator.size
        self._name = ""

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        if type(tensors) is list and len(tensors) == 1 and opts and not opts.asyncOp:
            tensor = tensors[0]
            # A small all-reduce on the host takes less time than the layers of Python below.
            if tensor.is_cpu and tensor.is_contiguous():
                key = tensor.numel(), tensor.dtype, hash(opts.reduceOp)
                if self.communicator.repeat(key, tensor.data_ptr()):
                    return None
                call = reduction("all_reduce", tensor, opts)
                work = self._run(call, [], tensors, opts)
                self.communicator.remember(key, call)
                return work
        tensor = only(tensors)
        return self._run(reduction("all_reduce", tensor, opts), [], [tensor], opts)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        tensor = only(tensors)
        return self._run(reduction("reduce", tensor, opts, self._root(opts)), [], [tensor], opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work | None:
        tensor = only(tensors)
        return self._run(movement("broadcast", tensor, self._root(opts)), [], [tensor], opts)

    def allgather(self, outputs: Sequence[Any], inputs: Tensors, opts: Any = None) -> Work | None:
        tensor = only(inputs)
        listed = outputs if isinstance(inputs, Tensor) else only(outputs, "list")
        blocks = check_list(listed, tensor, self._size, "output")
        return self._run(movement("all_gather", tensor), [tensor], blocks, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work | None:
        whole = check_joined(output, tensor, self._size, "output")
        return self._run(movement("all_gather", tensor), [tensor], whole, opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Any], opts: Any = None
    ) -> Work | None:
        output = only(outputs)
        listed = inputs if isinstance(outputs, Tensor) else only(inputs, "list")
        blocks = check_list(listed, output, self._size, "input")
        return self._run(reduction("reduce_scatter", output, opts), blocks, [output], opts)

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, opts: Any = None
    ) -> Work | None:
        whole = check_joined(tensor, output, self._size, "input")
        return self._run(reduction("reduce_scatter", output, opts), whole, [output], opts)

    def gather(self, outputs: Sequence[Any], inputs: Tensors, opts: Any = None) -> Work | None:
        tensor, root = only(inputs), self._root(opts)
        blocks = self._at_root(outputs, tensor, root, "output")
        return self._run(movement("gather", tensor, root), [tensor], blocks, opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Any], opts: Any = None) -> Work | None:
        output, root = only(outputs), self._root(opts)
        blocks = self._at_root(inputs, output, root, "input")
        return self._run(movement("scatter", output, root), blocks, [output], opts)

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work | None:
        arguments.check_one_each(inputs, self._size, "input")
        arguments.check_one_each(outputs, self._size, "output")
        arguments.check_dtypes([*inputs, *outputs], inputs[0])
        sends, receives = ([tensor.numel() for tensor in side] for side in (inputs, outputs))
        call = arguments.exchange(inputs[0], sends, receives, self._rank)
        return self._run(call, list(inputs), list(outputs), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int] | None = None,
        input_splits: Sequence[int] | None = None,
        opts: Any = None,
    ) -> Work | None:
        arguments.check_dtypes([output], tensor)
        sends = arguments.split_lengths(tensor, input_splits, self._size, "input")
        receives = arguments.split_lengths(output, output_splits, self._size, "output")
        call = arguments.exchange(tensor, sends, receives, self._rank)
        return self._run(call, [tensor], [output], opts)

    def barrier(self, opts: Any = None) -> Work | None:
        # On the CPU, so that waiting for it blocks the host on a device rank too.
        return self._run(BARRIER, [], [torch.zeros(1, dtype=torch.int32, device="cpu")], opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return _joined(tensors, [self.allreduce(tensor, opts) for tensor in tensors])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return _joined(outputs, [self.all_gather_single(*pair, opts) for pair in pairs])

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return _joined(outputs, [self.reduce_scatter_single(*pair, opts) for pair in pairs])

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(only(tensors), True, self._peer(peer, "destination"), tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(only(tensors), False, self._peer(peer, "source"), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._transfer(only(tensors), False, None, tag)

    def shutdown(self) -> None:
        self.job.destroy_group(self.communicator)

    def abort(self) -> None:
        health = self.communicator.health
        health.fail(PeerError, f"{health.me} aborted the group")
        self.shutdown()

    def getBackendName(self) -> str:
        return NAME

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
        return _NoSplitting()

    def _run(
        self, call: Call, inputs: list[Tensor], outputs: list[Tensor], opts: Any
    ) -> Work | None:
        wait = opts is not None and not opts.asyncOp
        pending = self.communicator.collective(call, inputs, outputs, wait)
        # As with NCCL, a blocking call gets no Work if it has nothing left to wait for.
        return Work(outputs, *pending) if pending or not wait else None

    def _transfer(self, tensor: Tensor, sends: bool, peer: int | None, tag: int) -> Work:
        if not -(1 << 63) <= tag < 1 << 63:
            raise ValueError(f"tag {tag} does not fit in 64 bits")
        return Work([tensor], self.communicator.transfer(tensor, sends, peer, tag))

    def _root(self, opts: Any) -> int:
        root = opts.rootRank if opts else 0
        return arguments.check_rank(root, self._size, "root")

    def _peer(self, peer: int, what: str) -> int:
        if peer == self._rank:
            raise ValueError(f"{what} {peer} is this rank itself; copy the tensor instead")
        return arguments.check_rank(peer, self._size, what)

    def _at_root(self, lists: Sequence[Any], like: Tensor, root: int, what: str) -> list[Tensor]:
        return check_list(only(lists, "list"), like, self._size, what) if root == self._rank else []


def _joined(results: list[Tensor], works: list[Work | None]) -> Work:
    return Work(list(results), *(part for work in works if work for part in work.parts))


def create_group(request: Any) -> Group:
    """Subgroups of a hetccl world share its job; any other group is a job of its own."""
    ranks = list(request.global_ranks_in_group) or list(range(request.group_size))
    timeout = request.timeout.total_seconds()
    world = dist.group.WORLD
    if isinstance(world, Group):
        job = world.job
    else:
        job = Job(request.store, ranks, ranks[request.group_rank], timeout)
    return Group(job, job.make_group(ranks, timeout))


def group_stats(group: dist.ProcessGroup | None) -> dict[str, Any]:
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, Group):
        raise ValueError(f"hetccl.stats needs a hetccl group that this rank is in, not {chosen!r}")
    return chosen.communicator.stats()
