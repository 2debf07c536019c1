"""A routine is a call that has been checked, planned and compiled, and so is quick to repeat."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from ..common.log import warn_once
from ..executor.base import Executor
from ..executor.binding import Binding
from ..executor.emulated_ops import EmulatedOp
from ..link.links import Links
from ..link.stats import Tally, TallyOfBlocks, tally_of_plan
from ..planner import plan
from ..planner.call import PAIRWISE, Call, Counts
from ..planner.direct import open_pairwise
from ..planner.topology import Topology

_MOST_ROUTINES = 512


class Routine:
    """Its plan is made at once. It is compiled only once its first call has a number.

    Compiling connects links and joins libraries, and so can wait for peers or fail the group.
    """

    compiled: Any = None
    binding: Binding
    # What each call adds to the stats.
    tally: Tally | TallyOfBlocks

    def __init__(
        self, call: Call, emulated_op: EmulatedOp | None, topology: Topology, rank: int, inputs: int
    ) -> None:
        self.call, self.emulated_op = call, emulated_op
        self.signature = sys.intern(call.signature())
        self._topology, self._rank, self._inputs = topology, rank, inputs
        size = topology.size
        # A gather's or a scatter's. Those of an all-to-all come with each call.
        self.counts: Counts | None = None
        if call.kind in ("gather", "scatter"):
            self.counts = call.input_blocks(rank, size) + call.output_blocks(rank, size)
        # For a pairwise call: the ranks whose blocks have all been empty, which the plan omits.
        self.unused_peers = set(range(size)) - {rank} if call.kind in PAIRWISE else set()
        self._plan = None if call.kind in PAIRWISE else plan(topology, call, rank)
        library = topology.domains[topology.domain_of[rank]].library
        if library and not library.serves(call.fold_op, call.dtype):
            warn_once(
                f"{library.name} has no {call.op} of {call.dtype}, so hetccl's own channels carry "
                f"that inside domain {topology.domains[topology.domain_of[rank]].name!r}"
            )

    def new_peers(self, counts: Counts) -> set[int]:
        """The ranks that a pairwise call needs, and that the compiled plan lacks."""
        size = len(counts) // 2
        return {peer for peer in self.unused_peers if counts[peer] or counts[size + peer]}

    def compile(
        self, executor: Executor, links: Links, tensors: int, counts: Counts | None
    ) -> None:
        call, rank, size = self.call, self._rank, self._topology.size
        unused = self.unused_peers - self.new_peers(counts) if counts else self.unused_peers
        planned = self._plan or open_pairwise(self._topology, call, rank, set(range(size)) - unused)
        peers = sorted({*planned.traffic("sources"), *planned.traffic("targets")})
        used = {peer: links.needed(peer, planned.lane) for peer in peers}
        binding = Binding(call, planned, used, rank, size, self._inputs, tensors - self._inputs)
        domain = executor.health.me.domain
        self.tally = (
            TallyOfBlocks(used, domain, size, call.itemsize)
            if counts
            else tally_of_plan(planned, used, domain, call.itemsize)
        )
        self.compiled, self.binding = executor.compile(binding), binding
        self.unused_peers = unused


class Routines(OrderedDict[Hashable, Routine]):
    """A group's cache of routines, the least recently used first."""

    def add(self, key: Hashable, routine: Routine) -> Routine:
        self[key] = routine
        if len(self) > _MOST_ROUTINES:
            self.popitem(last=False)
        return routine
