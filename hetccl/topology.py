"""A group's shape, as every member knows it. Ranks here are ranks within the group."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

# Slots in a channel's ring. A plan has at most three messages in flight on one channel.
RING_SLOTS = 4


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


@dataclass(frozen=True)
class Domain:
    """Ranks that one library joins. Without a library, hetccl's own channels join them."""

    name: str
    ranks: tuple[int, ...]
    borders: tuple[Border, ...]
    library: Library | None = None
    border_reduce: bool = True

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
    def planned(self) -> Topology:
        """The shape to plan for: a lone domain with no library is one domain per rank."""
        if len(self.domains) > 1 or self.domains[0].library is not None:
            return self
        singles = tuple(Domain(str(rank), (rank,), (Border(rank),)) for rank in range(self.size))
        return replace(self, domains=singles)
