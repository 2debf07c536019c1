"""The libraries that hetccl is timed against. Each is called in its own quickest form."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from .cases import Case

Call = Callable[[], object]


class Rival(ABC):
    """A library that `--against` can name."""

    name: str

    @abstractmethod
    def has(self, case: Case) -> bool:
        """Whether the library supports the case's op and dtype."""

    @abstractmethod
    def stages(self, collective: str) -> bool:
        """Whether the library needs device tensors copied to the host for this collective."""

    @abstractmethod
    def _call(self, case: Case, in_place: bool) -> Call: ...

    def in_place(self, case: Case) -> bool:
        return case.has_in_place

    def call(self, case: Case) -> Call:
        """A function that makes the call once, including any copies to and from the host."""
        in_place = self.in_place(case)
        if case.device.type == "cpu" or not self.stages(case.collective):
            return self._call(case, in_place)
        on_host = replace(case, device=torch.device("cpu"), pinned=True)
        call = self._call(on_host, in_place)
        (source, target), (host_source, host_target) = (
            each.tensors(in_place) for each in (case, on_host)
        )
        gives = case.collective not in ("broadcast", "scatter") or case.rank == case.root
        takes = case.collective not in ("reduce", "gather") or case.rank == case.root

        def staged() -> None:
            if gives:
                host_source.copy_(source)
            call()
            if takes:
                target.copy_(host_target)

        return staged


class Gloo(Rival):
    """Gloo, through torch.distributed."""

    name = "gloo"

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo")

    def has(self, case: Case) -> bool:
        # Gloo has no average in some of the torch releases that hetccl supports.
        return not (case.reduces and case.op == "AVG")

    def stages(self, collective: str) -> bool:
        return collective == "sendrecv"

    def _call(self, case: Case, in_place: bool) -> Call:
        return case.call(in_place, self._group)


class Mpi(Rival):
    """The MPI that launched the job, through mpi4py."""

    name = "mpi"

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ValueError(f"--against mpi needs mpi4py ({error}); pip install mpi4py") from None
        self._mpi: Any = MPI
        self._world: Any = MPI.COMM_WORLD
        world = self._world
        if (world.rank, world.size) != (dist.get_rank(), dist.get_world_size()):
            raise ValueError(
                f"rank {dist.get_rank()} of {dist.get_world_size()} is rank {world.rank} of "
                f"{world.size} to mpi4py; install it for the MPI that started the job"
            )

    def has(self, case: Case) -> bool:
        is_short_float = case.dtype in (torch.float16, torch.bfloat16)
        return not (case.reduces and (case.op == "AVG" or is_short_float))

    def stages(self, collective: str) -> bool:
        return True

    def in_place(self, case: Case) -> bool:
        # MPI's in-place reduce-scatter leaves the result at the start of the buffer, and not in the
        # rank's own block.
        return case.has_in_place and case.collective != "reduce_scatter"

    def _call(self, case: Case, in_place: bool) -> Call:
        world, root, here = self._world, case.root, self._mpi.IN_PLACE
        source, target = (
            (tensor if case.reduces else tensor.view(torch.uint8)).numpy()
            for tensor in case.tensors(in_place)
        )
        op = getattr(self._mpi, case.op.replace("PRODUCT", "PROD")) if case.reduces else None
        to_root = (here, target) if case.rank == root else (source, None)
        from_root = (source, here) if case.rank == root else (None, target)
        after, before = ((case.rank + step) % case.ranks for step in (1, -1))
        calls: dict[str, Call] = {
            "all_reduce": lambda: world.Allreduce(here, target, op),
            "reduce": lambda: world.Reduce(*to_root, op, root),
            "broadcast": lambda: world.Bcast(target, root),
            "all_gather": lambda: world.Allgather(here, target),
            "reduce_scatter": lambda: world.Reduce_scatter_block(source, target, op),
            "gather": lambda: world.Gather(*to_root, root),
            "scatter": lambda: world.Scatter(*from_root, root),
            "all_to_all": lambda: world.Alltoall(source, target),
            "sendrecv": lambda: world.Sendrecv(source, after, 0, target, before),
        }
        return calls[case.collective]


RIVALS: dict[str, Callable[[], Rival]] = {"gloo": Gloo, "mpi": Mpi}
