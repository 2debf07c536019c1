"""A routine is a call that has been checked, planned and compiled, and so is quick to repeat."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from ..common.log import warn_once
from ..executor.base import Executor
from ..executor.binding import Binding
from ..executor.emulated_ops import EmulatedOp
from ..link.links import Links
from ..link.stats import Tally, tally_of_plan, tally_of_transfer
from ..planner import plan
from ..planner.call import PAIRWISE, Call, Counts
from ..planner.direct import open_pairwise
from ..planner.topology import Topology

_MOST_ROUTINES = 512


class _Packed(NamedTuple):
    """The fields of a routine that hetccl/csrc/python/launch.c reads, by their position."""

    signature: str
    # Whether Python must look at the tensors of every call.
    needs_preparing: bool
    # The block sizes of a gather or a scatter. An all-to-all's sizes come with each call.
    counts: Counts | None
    # Whether the routine is compiled, with a link to every peer that a call could need.
    is_ready: bool = False
    compiled: Any = None
    # The scratch memory and its address, if the plan needs any.
    scratch: tuple[Tensor, int] | None = None
    # What a call adds to the statistics, as int64. First comes one Tally for the whole call. A
    # pairwise call then has a Tally for each block, which counts once for each element.
    tally: bytes = b""


class Routine:
    """The plan for one request, dtype and size, with its compiled form.

    The routine is compiled only once its first call has a number. Compiling connects links and
    joins libraries, and so can wait for peers or fail the group. A pairwise plan is made then too;
    any other plan is made with the routine.
    """

    # The number of the last call that used this routine.
    last_used = 0
    binding: Binding | None = None

    def __init__(
        self,
        call: Call,
        emulated_op: EmulatedOp | None,
        is_complex: bool,
        inputs: int,
        topology: Topology,
        rank: int,
    ) -> None:
        self._inputs = inputs
        self.call, self.emulated_op, self._topology, self._rank = call, emulated_op, topology, rank
        size, domain = topology.size, topology.domains[topology.domain_of[rank]]
        counts = None
        if call.kind in ("gather", "scatter"):
            counts = call.input_blocks(rank, size) + call.output_blocks(rank, size)
        self.packed = _Packed(sys.intern(call.signature()), bool(emulated_op) or is_complex, counts)
        # A pairwise plan leaves out the ranks whose blocks have all been empty, to spare links.
        self._unused_peers = set(range(size)) - {rank} if call.kind in PAIRWISE else set()
        self._plan = None if call.kind in PAIRWISE else plan(topology, call, rank)
        if domain.library and not domain.library.serves(call.fold_op, call.dtype):
            warn_once(
                f"{domain.library.name} has no {call.op} of {call.dtype}, so hetccl's own "
                f"channels carry that inside domain {domain.name!r}"
            )

    def compile(
        self, executor: Executor, links: Links, tensors: int, counts: Counts | None
    ) -> None:
        """Connects the plan's links, and compiles the plan for the executor.

        A routine that is already compiled is compiled again only if `counts` involve a new peer.
        """
        call, rank, size = self.call, self._rank, self._topology.size
        unused = {p for p in self._unused_peers if not (counts and counts[p] + counts[size + p])}
        if self.binding and unused == self._unused_peers:
            return
        planned = self._plan or open_pairwise(self._topology, call, rank, set(range(size)) - unused)
        peers = sorted({*planned.traffic("sources"), *planned.traffic("targets")})
        used = {peer: links.needed(peer, planned.lane) for peer in peers}
        binding = Binding(call, planned, used, rank, size, self._inputs, tensors - self._inputs)
        compiled = executor.compile(binding)
        scratch = executor.scratch.tensor() if binding.needs_scratch else None
        self.packed = self.packed._replace(
            is_ready=not unused or bool(self.packed.counts),
            compiled=compiled,
            scratch=None if scratch is None else (scratch, scratch.data_ptr()),
            tally=array("q", chain(*_tallies(binding, executor.health.me.domain))).tobytes(),
        )
        self.binding, self._unused_peers = binding, unused


def remember(routines: dict[Hashable, Routine], key: Hashable, routine: Routine) -> None:
    """Adds a routine to a group's cache. A full cache loses the one used least recently."""
    if len(routines) >= _MOST_ROUTINES:
        del routines[min(routines.items(), key=lambda entry: entry[1].last_used)[0]]
    routines[key] = routine


def _tallies(binding: Binding, domain: str) -> Iterator[Tally]:
    itemsize, links = binding.call.itemsize, binding.links
    if not binding.is_open:
        yield tally_of_plan(binding.plan, links, domain, itemsize)
        return
    yield Tally()
    for bytes_each_way in ((itemsize, 0), (0, itemsize)):
        for link in map(links.get, range(binding.size)):
            yield tally_of_transfer(link, domain, *bytes_each_way) if link else Tally()
