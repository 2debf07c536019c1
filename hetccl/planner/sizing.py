"""How long a hierarchical plan's chunks are. Every rank reaches the same answer."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from math import lcm

from .builder import Run, cut
from .call import Call
from .layout import Segment
from .routes import bundle
from .topology import Domain, Topology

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
        several = (domain for domain in self.topology.domains if len(domain.ranks) > 1)
        return max((self._held_in(domain, length) for domain in several), default=0)

    def _held_in(self, domain: Domain, length: int) -> int:
        return sum(domain.largest_share(len(s.blocks) * length) for s in self.segments)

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
        # No more chunks than that makes, but of one length if they can be.
        chunk = -(-count // -(-count // chunk))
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
        held, (owned, message) = self.held(length), self._owned(length)
        for domain in domains:
            if domain.route:
                # A chunk may have to go whole from the rank that has it to its holders.
                per_rank = self.call.kind == "all_gather" and domain.uniform
                whole = 0 if self.call.op or per_rank else length
                message = max(message, whole, bundle(domain) * self._held_in(domain, length))
            elif not domain.library and len(domain.ranks) > 1:
                message = max(message, held)
        scratch = 2 * held + (len(domains) + 1) * owned
        scratch += max((self._pack(d, packed) for d in domains if d.library or d.route), default=0)
        return message <= self.slot and scratch * self.call.itemsize <= self.topology.scratch_bytes

    def _pack(self, domain: Domain, length: int) -> int:
        totals = [len(segment.blocks) * length for segment in self.segments]
        if domain.route or not domain.uniform:
            return sum(totals)
        return len(domain.ranks) * sum(map(domain.largest_share, totals))

    def _owned(self, length: int) -> tuple[int, int]:
        """The most that a member of a border team owns, and that goes between two ranks."""
        domains, shares = self.topology.domains, self.topology.owned_shares
        # Each cell's share may round up.
        cells, total = 1 + sum(len(domain.borders) - 1 for domain in domains), sum(shares)

        def part(held: int, owner: int, segment: Segment) -> int:
            if segment.owner is not None:
                return held
            return min(held, (held * shares[owner] + cells * (total - 1)) // total)

        in_teams = between = 0
        for segment in self.segments:
            held = [domain.largest_share(len(segment.blocks) * length) for domain in domains]
            *_, second, first = 0, *sorted(held)
            for owner in range(len(domains)) if segment.owner is None else [segment.owner]:
                abroad = second if held[owner] == first else first
                between = max(between, part(min(held[owner], abroad), owner, segment))
                if owner in self.topology.domains_with_teams:
                    in_teams = max(in_teams, part(held[owner], owner, segment))
        return in_teams, between
