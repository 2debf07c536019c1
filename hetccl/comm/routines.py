"""A routine is a call that has been checked, planned and compiled, and so is quick to repeat."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Hashable, Iterator
from functools import partial
from itertools import chain
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bootstrap.peer_info import PeerInfo
from ..common.log import warn_once
from ..executor.base import Executor
from ..executor.binding import Binding
from ..executor.emulated_ops import EmulatedOp
from ..executor.libraries import Libraries
from ..executor.program import operands_of
from ..executor.workspace import Workspace
from ..link.budget import Sizes
from ..link.link import Link
from ..link.links import Links, LinkSet
from ..link.stats import Tally, tally_of_plan
from ..planner import plan
from ..planner.call import PAIRWISE, Call, Counts
from ..planner.cost import whole_bytes
from ..planner.direct import open_pairwise
from ..planner.gateways import count_exchange, open_through_gateways
from ..planner.in_place import in_place
from ..planner.lanes import lane_of
from ..planner.registered import address_exchange, elements_sent_abroad
from ..planner.steps import Buffer, Exchange, Fold, Part, Plan, Span
from ..planner.topology import Lane, Topology
from .lease import Declined, Lease
from .registered import warn_of_copies

_MOST_ROUTINES = 512
# A call with no lease has no folds.
_NO_WORKSPACE = Workspace(torch.empty, 0)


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

    The routine is planned and compiled only once its first call has a number. Planning needs a
    lease, and compiling connects links and joins libraries. So both can wait for peers, or fail the
    group.
    """

    # The number of the last call that used this routine.
    last_used = 0
    # Whether its calls give the names of their tensors, which NICs may then use in place.
    has_names = False
    binding: Binding | None = None
    lease: Lease | None = None
    # The plan, and the sizes that it was made for. It can serve another lease of those sizes.
    _plan: tuple[Plan, Sizes | None] | None = None
    # The same for the plan that works in place, which also depends on the peers that NICs join.
    _marked: tuple[Plan, tuple[Sizes, set[int]]] | None = None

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
        is_empty = not call.count and call.kind not in PAIRWISE
        self.lane = None if is_empty else lane_of(topology, call)
        # A direct pairwise plan leaves out the ranks whose blocks have all been empty, to spare
        # links. A gateway cannot do that, as it does not know the blocks in advance.
        is_direct = call.kind in PAIRWISE and self.lane is not Lane.GATEWAY
        self._unused_peers = set(range(size)) - {rank} if is_direct else set()
        if domain.library and not domain.library.serves(call.fold_op, call.dtype):
            warn_once(
                f"{domain.library.name} has no {call.op} of {call.dtype}, so hetccl's own "
                f"channels carry that inside domain {domain.name!r}"
            )

    def link_bytes(self, counts: Counts | None) -> int:
        """Roughly how many bytes a call puts on its busiest link."""
        if self.call.registered and self._topology.workers:
            return 0
        if counts:
            return max(counts) * self.call.itemsize
        sharing = min(len(domain.borders) for domain in self._topology.domains)
        return whole_bytes(self._topology, self.call) // sharing

    def fit(self, lease: Lease) -> None:
        """Plans the call for a lease. Raises Declined if not even the shortest chunk fits.

        That depends only on the lease's sizes and the call, and so is the same on every rank.
        """
        # A pairwise plan moves each block by itself, in chunks of any length.
        if self.call.kind not in PAIRWISE:
            try:
                self._planned(lease, set())
            except ValueError as error:
                raise Declined(error) from None

    def compile(
        self,
        executor: Executor,
        links: Links,
        lease: Lease | None,
        is_settled: bool,
        tensors: int,
        counts: Counts | None,
    ) -> None:
        """Plans the call for its lease, connects the plan's links, and compiles the plan.

        A routine that is already compiled is compiled again only for another lease, or if `counts`
        involve a new peer. Unless the lease `is_settled`, the routine's next call comes here too.
        """
        unused = self._unused_after(counts)
        if not self.binding or lease is not self.lease or unused != self._unused_peers:
            self._bind(executor, links, lease, tensors, unused)
        if is_settled and (not unused or self.packed.counts):
            self.packed = self.packed._replace(is_ready=True)

    def has_libraries(self, lease: Lease, counts: Counts | None, libraries: Libraries) -> bool:
        """Whether the libraries' communicators that the call needs have all connected."""
        steps = self._planned(lease, self._unused_after(counts)).steps
        return not any(
            not libraries.has_joined(step.members)
            or (
                isinstance(step, Exchange)
                and self.call.root is None
                and libraries.needs_mesh(step.members)
            )
            for step in steps
            if not isinstance(step, Fold)
        )

    def tally_of(self, counts: Counts | None) -> Tally:
        """What one call adds to the statistics, as `add_stats` in launch.c works it out."""
        words, weights = array("q", self.packed.tally), (1, *(counts or self.packed.counts or ()))
        width = len(Tally._fields)
        return Tally(*(sum(map(mul, words[field::width], weights)) for field in range(width)))

    def always_prepare(self) -> None:
        """Has Python look at the tensors of every call."""
        self.packed = self.packed._replace(needs_preparing=True)

    def unbind(self) -> None:
        """Lets go of the lease, and of the compiled form that uses the lease's memory."""
        self.packed = self.packed._replace(is_ready=False, compiled=None, scratch=None)
        self.binding = self.lease = None

    def _unused_after(self, counts: Counts | None) -> set[int]:
        size = self._topology.size
        return {p for p in self._unused_peers if not (counts and counts[p] + counts[size + p])}

    def _planned(self, lease: Lease | None, unused: set[int]) -> Plan:
        topology, sizes = (lease.topology, lease.sizes) if lease else (self._topology, None)
        if self.lane is Lane.GATEWAY:
            return open_through_gateways(topology, self.call, self._rank)
        if self.call.kind in PAIRWISE:
            peers = set(range(topology.size)) - unused
            return open_pairwise(topology, self.call, self._rank, peers)
        if not self._plan or self._plan[1] != sizes:
            self._plan = plan(topology, self.call, self._rank), sizes
        return self._plan[0]

    def _in_place(self, usual: Plan, lease: Lease, links: dict[int, Link], me: PeerInfo) -> Plan:
        for link in links.values():
            if link.transport == "tcp":
                warn_of_copies(me, f"it reaches {link.peer} over tcp")
        peers = {peer for peer, link in links.items() if link.takes_names}
        if not self._marked or self._marked[1] != (lease.sizes, peers):
            plan_of = partial(plan, lease.topology, self.call) if self.call.registered else None
            self._marked = in_place(usual, self._rank, peers, plan_of), (lease.sizes, peers)
        return self._marked[0]

    def _bind(
        self, executor: Executor, links: Links, lease: Lease | None, tensors: int, unused: set[int]
    ) -> None:
        call, rank, size = self.call, self._rank, self._topology.size
        planned = self._planned(lease, unused)

        def connected(plan: Plan, on: Lane | LinkSet) -> dict[int, Link]:
            peers = sorted({*plan.traffic("sources"), *plan.traffic("targets")})
            return {peer: links.needed(peer, on) for peer in peers}

        used = connected(planned, lease.links) if lease else {}
        if lease and self.has_names:
            planned = self._in_place(planned, lease, used, executor.health.me)
        outputs = tensors - self._inputs
        binding = Binding(call, planned, used, rank, size, self._inputs, outputs, self.has_names)
        if self.lane is Lane.GATEWAY:
            prelude, forwarded = count_exchange(self._topology, call, rank)
            binding.set_prelude(prelude, connected(prelude, Lane.PRELUDE), forwarded)
        elif planned.algorithm == "registered":
            prelude = address_exchange(self._topology, rank, tensors)
            binding.set_prelude(prelude, connected(prelude, Lane.PRELUDE))
        compiled = executor.compile(binding, lease.workspace if lease else _NO_WORKSPACE)
        scratch = lease.scratch.tensor() if lease and binding.needs_scratch else None
        self.packed = self.packed._replace(
            compiled=compiled,
            scratch=None if scratch is None else (scratch, scratch.data_ptr()),
            tally=array("q", chain(*self._tallies(binding, executor.health.me.domain))).tobytes(),
        )
        self.binding, self.lease, self._unused_peers = binding, lease, unused

    def _tallies(self, binding: Binding, domain: str) -> Iterator[Tally]:
        """The rows of `_Packed.tally`. A forwarded block counts at its sender and its receiver."""
        topology, itemsize = self._topology, self.call.itemsize
        if binding.plan.algorithm == "registered":
            yield Tally(elements_sent_abroad(topology, self.call, self._rank) * itemsize)
            return
        if not binding.is_open:
            yield tally_of_plan(binding.plan, binding.links, domain, itemsize)
            return
        rows = [Tally()] * (1 + 2 * topology.size)
        for step in binding.plan.steps:
            ends = {type(each): each for each in operands_of(step) if isinstance(step, Fold)}
            if isinstance(span := ends.get(Span), Span) and isinstance(
                part := ends.get(Part), Part
            ):
                is_abroad = topology.domain_of[span.block] != topology.domain_of[self._rank]
                crossed = itemsize * (is_abroad and span.buffer is Buffer.INPUT)
                staged = itemsize * (not binding.links[part.peer].direct)
                rows[1 + binding.locate(span)[0]] = Tally(crossed, staged)
        yield from rows


def remember(routines: dict[Hashable, Routine], key: Hashable, routine: Routine) -> None:
    """Adds a routine to a group's cache. A full cache loses the one used least recently."""
    if len(routines) >= _MOST_ROUTINES:
        del routines[min(routines.items(), key=lambda entry: entry[1].last_used)[0]]
    routines[key] = routine
