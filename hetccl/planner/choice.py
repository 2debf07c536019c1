"""The ways in which a group can make a call. Every rank lists the same, and takes the quickest."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from . import cost
from .call import PAIRWISE, Call
from .steps import Algorithm
from .topology import FEWEST_ROUTED, MOST_DIRECT, Domain, Lane, Route, Topology

LATENCY_BYTES = 32 << 10
_LATENCY_RANKS = 8


class Way(NamedTuple):
    algorithm: Algorithm
    # The shape to plan for.
    topology: Topology
    lane: Lane
    reason: str

    @property
    def name(self) -> str:
        route = next((domain.route for domain in self.topology.domains if domain.route), None)
        return f"{self.algorithm} with {route}" if route else self.algorithm

    def estimate(self, call: Call) -> cost.Estimate:
        if self.algorithm == "hierarchical":
            return cost.hierarchical(self.topology, call, self.lane)
        price = {"library": cost.by_library, "latency": cost.in_one_step, "pairwise": cost.pairwise}
        return price[self.algorithm](self.topology, call)


def choose(topology: Topology, call: Call) -> Way:
    found = ways(topology, call)
    return found[0] if len(found) == 1 else min(found, key=lambda way: priced(way, call))


def ways(topology: Topology, call: Call) -> list[Way]:
    if call.kind in PAIRWISE:
        return [Way("pairwise", topology, Lane.MESH, "each block has one sender and one receiver")]
    library = topology.domains[0].library
    if len(topology.domains) == 1 and library and library.serves(call.op, call.dtype):
        return [Way("library", topology, Lane.WIDE, f"{library.name} joins all the ranks")]
    able = _without_unable_libraries(topology, call)
    # Channels that stand in for a library were not counted among the wide lane's few.
    lane = Lane.WIDE if able is topology else Lane.MESH
    all_pairs = lane if len(able.planned.domains) == able.size else Lane.MESH
    if _suits_one_step(able, call, able.slot_bytes(all_pairs)):
        reason = "the group and the tensor are small, so one crossing beats two with fewer bytes"
        return [Way("latency", able, all_pairs, reason)]
    reason = "each element crosses the borders as seldom as it can"
    bare = [len(domain.ranks) for domain in able.domains if not domain.library]
    found = []
    if max(bare, default=0) <= MOST_DIRECT:
        found.append(Way("hierarchical", able.planned, lane, reason))
    routes: list[Route] = ["halving", "ring"] if max(bare, default=0) >= FEWEST_ROUTED else []
    # Its one holder would need links to all the holders of a library's domain.
    if routes and len(bare) == len(able.domains) and call.kind in ("all_reduce", "barrier"):
        routes.append("tree")
    for route in routes:
        routed = replace(able, domains=tuple(_routed(domain, route) for domain in able.domains))
        found.append(Way("hierarchical", routed, lane, f"{reason}, and no other route is quicker"))
    return found


def is_halved(topology: Topology, call: Call) -> bool:
    """Short sums, such as a loss or a count of tokens, would lose precision and gain no time."""
    is_sum = call.fold_op == "sum" and call.dtype == "float32"
    is_long = call.count * call.itemsize > LATENCY_BYTES
    return topology.halves_floats and len(topology.domains) > 1 and is_sum and is_long


def priced(way: Way, call: Call) -> float:
    try:
        return way.estimate(call).seconds
    except ValueError:
        return math.inf  # Its messages do not fit the slots.


def _routed(domain: Domain, route: Route) -> Domain:
    if domain.library or len(domain.ranks) == 1:
        return domain
    if route != "tree":
        return replace(domain, route=route)
    part = domain.borders[0].weight / domain.total_weight
    border = domain.border._replace(bandwidth=domain.border.bandwidth * part)
    return replace(domain, route=route, borders=domain.borders[:1], border=border)


def _without_unable_libraries(topology: Topology, call: Call) -> Topology:
    domains = tuple(
        domain
        if domain.library is None or domain.library.serves(call.fold_op, call.dtype)
        else replace(domain, library=None)
        for domain in topology.domains
    )
    return topology if domains == topology.domains else replace(topology, domains=domains)


def _suits_one_step(topology: Topology, call: Call, slot: int) -> bool:
    limit: float = min(slot, LATENCY_BYTES)
    if topology.size == 2:
        # Two ranks send no more this way, so only the lost overlap counts against it.
        limit = math.inf if topology.take_turns else slot // 8
    return (
        call.kind in ("all_reduce", "barrier")
        and 1 < topology.size <= _LATENCY_RANKS
        and (topology.same_arithmetic or not call.floating)
        and all(domain.library is None for domain in topology.domains)
        and call.count * call.itemsize * (topology.size - 1) <= limit
        and not is_halved(topology, call)
    )
