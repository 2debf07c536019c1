"""How long a hierarchical plan's chunks are. Every rank reaches the same answer."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from math import lcm

from ..topology import Domain, Topology
from .builder import Run, cut
from .call import Call
from .layout import Segment

# A tensor is cut into at least this many chunks, unless that leaves slots this many times too big.
_PIPELINE_DEPTH = 4
_CACHE_LINE = 64


def packs_input(call: Call) -> bool:
    """Whether a vendor library needs each chunk copied, however evenly it divides."""
    scales_a_bystander = call.kind == "reduce" and call.op == "avg" and call.floating
    return call.kind in ("reduce_scatter", "all_gather") or scales_a_bystander


@dataclass(frozen=True)
class Sizing:
    """Bounds on messages and scratch, in elements, for a chunk of `length` a block."""

    topology: Topology
    call: Call
    segments: list[Segment]
    slot: int

    def held(self, length: int) -> int:
        """The most that one rank of a domain of several holds."""
        return max(
            (
                sum(domain.largest_share(len(s.blocks) * length) for s in self.segments)
                for domain in self.topology.domains
                if len(domain.ranks) > 1
            ),
            default=0,
        )

    def runs(self) -> list[Run]:
        count, itemsize = self.call.count, self.call.itemsize
        domains = self.topology.domains
        quantum = lcm(*(len(d.ranks) for d in domains if d.library and d.uniform))
        always_packs = packs_input(self.call) or self.call.kind == "reduce"
        longest = 0 if always_packs else self._longest(packed=quantum)
        if longest < quantum:
            longest, quantum = self._longest(packed=None), 1
        if not longest:
            raise ValueError(
                f"{self.call.signature()} does not fit this group's {self.slot * itemsize}-byte "
                "slots; raise HETCCL_HOST_MEMORY and HETCCL_DEVICE_MEMORY"
            )
        depth = 1 if self.topology.take_turns else _PIPELINE_DEPTH
        chunk = min(longest, max(-(-count // depth), longest // depth, quantum))
        aligned = quantum * len(domains) * max(1, _CACHE_LINE // itemsize)
        unit = aligned if aligned <= chunk else quantum
        chunk = min(-(-chunk // unit), longest // unit) * unit
        # A tail that does not divide evenly is packed. If it is too long for that, only its end is.
        return cut(count, chunk, 1 if self._fits(chunk, count % chunk) else quantum)

    def _longest(self, packed: int | None) -> int:
        """The longest chunk, given room to pack `packed` elements (None: the chunk itself)."""
        lengths = range(1, self.slot * self.topology.size * len(self.topology.domains) + 1)
        return bisect_left(lengths, True, key=lambda n: not self._fits(n, packed or n))

    def _fits(self, length: int, packed: int) -> bool:
        domains = self.topology.domains
        held, owned = self.held(length), self._owned(length)
        message = owned if len(domains) > 1 else 0
        if any(domain.library is None and len(domain.ranks) > 1 for domain in domains):
            message = max(message, held)
        scratch = 2 * held + ((len(domains) + 1) * owned if self.topology.teams else 0)
        scratch += max((self._pack(d, packed) for d in domains if d.library), default=0)
        return message <= self.slot and scratch * self.call.itemsize <= self.topology.scratch_bytes

    def _pack(self, domain: Domain, length: int) -> int:
        totals = [len(segment.blocks) * length for segment in self.segments]
        if not domain.uniform:
            return sum(totals)
        return len(domain.ranks) * sum(map(domain.largest_share, totals))

    def _owned(self, length: int) -> int:
        """The most that one rank owns, which also bounds a message between domains."""
        domains = self.topology.domains
        if self.segments[0].owner is not None:
            return max(
                domains[segment.owner or 0].largest_share(len(segment.blocks) * length)
                for segment in self.segments
            )
        held = max(domain.largest_share(length) for domain in domains)
        cells = 1 + sum(len(domain.borders) - 1 for domain in domains)
        # Each cell's share may round up.
        return min(held, (held + cells * (len(domains) - 1)) // len(domains))
