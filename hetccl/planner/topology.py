"""A group's shape, as every member knows it. Ranks here are ranks within the group."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Literal, NamedTuple

# Slots in a channel's ring. A plan has at most three messages in flight on one channel.
RING_SLOTS = 4
# The most ranks with no library that each keep a link to all the others.
MOST_DIRECT = 16
# Among fewer, no other route saves a message.
FEWEST_ROUTED = 4
_SHARE_STEPS = 1024

# How ranks with no library move data among themselves, if not directly.
Route = Literal["ring", "halving", "tree"]
FabricKind = Literal["switched", "rail-optimised", "torus"]


class Lane(Enum):
    WIDE = "wide"  # large slots, to the few ranks that hierarchical plans use
    MESH = "mesh"  # small slots, to any rank
    P2P = "p2p"  # send and receive
    STAMP = "stamp"  # no data: ranks compare their calls before they enter a host library


class Library(NamedTuple):
    """A vendor library, and what hetccl must do another way.

    `lacks` holds op names, dtype names, "op:dtype" pairs, and any of:
    "exchange": an all-to-all of lists of uneven tensors;
    "reduce_scatter": one that can be waited for with a timeout;
    "read_only_reduce": a reduce that leaves the inputs of ranks other than the root alone.
    """

    name: str
    lacks: frozenset[str] = frozenset()

    def serves(self, op: str | None, dtype: str) -> bool:
        """Whether it has the reduction. With no op it only copies, which it can do as bytes."""
        return op is None or self.lacks.isdisjoint((op, dtype, f"{op}:{dtype}"))


class Border(NamedTuple):
    """A rank that carries traffic between domains, in proportion to its weight."""

    rank: int
    weight: int = 1
    host: str = ""


class Speed(NamedTuple):
    bandwidth: float  # bytes a second, each way
    latency: float  # seconds

    def time(self, nbytes: float) -> float:
        return self.latency + nbytes / self.bandwidth


# What the cost model takes where nothing is stated or discovered.
BETWEEN_DEVICES = Speed(300e9, 0.5e-6)
THROUGH_MEMORY = Speed(6e9, 2e-6)
OVER_PCIE = Speed(25e9, 10e-6)
OVER_ETHERNET = Speed(10e9 / 8, 30e-6)
RDMA_LATENCY = 2.7e-6


class Fabric(NamedTuple):
    """What joins a domain's ranks."""

    kind: FabricKind = "switched"
    # A rank's, to the others of its host. In a torus, one link's.
    inside: Speed = THROUGH_MEMORY
    # A host's, if that is another network than the border's.
    between_hosts: Speed | None = None
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Domain:
    """Ranks that one library joins. Without a library, hetccl's own channels join them."""

    name: str
    ranks: tuple[int, ...]
    borders: tuple[Border, ...]
    library: Library | None = None
    border_reduce: bool = True
    hosts: int = 1
    fabric: Fabric = field(default_factory=Fabric)
    # All of its border ranks' links together, and all of one host's NICs.
    border: Speed = OVER_ETHERNET
    nics: Speed = OVER_ETHERNET
    # The planner's choice for one call.
    route: Route | None = None

    @property
    def ranks_a_host(self) -> int:
        return -(-len(self.ranks) // self.hosts)

    @property
    def between_hosts(self) -> Speed:
        return self.fabric.between_hosts or self.nics

    @cached_property
    def uniform(self) -> bool:
        """Whether each rank holds an equal share, in rank order, as vendor collectives deal."""
        return (
            tuple(border.rank for border in self.borders) == self.ranks
            and len({border.weight for border in self.borders}) == 1
        )

    @cached_property
    def total_weight(self) -> int:
        return sum(border.weight for border in self.borders)

    @cached_property
    def _top_weight(self) -> int:
        return max(border.weight for border in self.borders)

    @cached_property
    def border_index(self) -> dict[int, int]:
        return {border.rank: index for index, border in enumerate(self.borders)}

    def largest_share(self, length: int) -> int:
        """A bound on what one border rank holds of `length` elements."""
        return -(-length * self._top_weight // self.total_weight)


@dataclass(frozen=True)
class Topology:
    domains: tuple[Domain, ...]
    wide_slot_bytes: int = 1 << 20
    mesh_slot_bytes: int = 1 << 20
    scratch_bytes: int = 8 << 20
    # Whether all ranks get the same bits from the same fold, NaNs and signed zeros included.
    same_arithmetic: bool = True
    # Whether all ranks share one device. Nothing then overlaps, and each wait costs a switch.
    take_turns: bool = False
    # Whether long float32 sums cross borders as bfloat16.
    halves_floats: bool = False

    def slot_bytes(self, lane: Lane) -> int:
        return self.wide_slot_bytes if lane is Lane.WIDE else self.mesh_slot_bytes

    @cached_property
    def size(self) -> int:
        return sum(len(domain.ranks) for domain in self.domains)

    @cached_property
    def domain_of(self) -> dict[int, int]:
        return {rank: index for index, domain in enumerate(self.domains) for rank in domain.ranks}

    @cached_property
    def owned_shares(self) -> tuple[int, ...]:
        """How much of an all-reduce each domain finishes, so that the slowest border carries least.

        With C domains, one that owns the part s sends and receives 1 + (C - 2) s of the tensor.
        """
        speeds = [domain.border.bandwidth for domain in self.domains]
        if len(speeds) < 3 or len(set(speeds)) == 1:
            return (1,) * len(speeds)
        # All that own anything take the same time. One that needs longer with nothing owns nothing.
        owners = sorted(speeds)
        while (seconds := (len(speeds) - 2 + len(owners)) / math.fsum(owners)) * owners[0] < 1:
            del owners[0]
        parts = (max(0.0, seconds * speed - 1) / (len(speeds) - 2) for speed in speeds)
        return tuple(round(part * _SHARE_STEPS * len(speeds)) for part in parts)

    @cached_property
    def teams(self) -> dict[int, tuple[int, ...]]:
        """Each rank's border communicator: one member per domain, all on one host."""
        members = len(self.domains)
        teams: dict[int, tuple[int, ...]] = {}
        for domain in self.domains:
            if members == 1 or domain.library is None or not domain.border_reduce:
                continue
            by_host = defaultdict(list)
            for border in domain.borders:
                by_host[border.host].append(border.rank)
            for ranks in by_host.values():
                for first in range(0, len(ranks) - members + 1, members):
                    team = tuple(ranks[first : first + members])
                    teams.update(dict.fromkeys(team, team))
        return teams

    @cached_property
    def domains_with_teams(self) -> set[int]:
        return {self.domain_of[rank] for rank in self.teams}

    @cached_property
    def planned(self) -> Topology:
        """The shape to plan for directly: a lone domain with no library is one domain per rank."""
        first = self.domains[0]
        if len(self.domains) > 1 or first.library or self.size > MOST_DIRECT:
            return self
        border, local = first.fabric.inside, first.ranks_a_host
        if first.hosts > 1:
            # Of what a host's ranks send, this part leaves it.
            leaving = local * (self.size - local) / (self.size - 1)
            bandwidth = min(border.bandwidth, first.between_hosts.bandwidth / leaving)
            border = Speed(bandwidth, first.between_hosts.latency)
        singles = (Domain(str(r), (r,), (Border(r),), border=border) for r in range(self.size))
        return replace(self, domains=tuple(singles))
