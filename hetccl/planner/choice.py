"""Chooses the algorithm for a call. Every rank lists the same candidates and takes the quickest."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from . import cost
from .call import PAIRWISE, Call
from .steps import Algorithm
from .topology import FEWEST_ROUTED, MOST_DIRECT, Domain, Lane, Route, Topology

# The limits of the latency algorithm: the bytes that one rank sends in all, and the group's size.
LATENCY_BYTES = 32 << 10
_LATENCY_RANKS = 8


class Way(NamedTuple):
    """One candidate for making a call: an algorithm, with the topology and lane to run it on."""

    algorithm: Algorithm
    # The group's topology as this candidate sees it, with routes chosen and unusable libraries
    # removed.
    topology: Topology
    lane: Lane
    # Why the candidate suits the call, as `hetccl plan` prints it.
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
    """The candidate that the cost model expects to be quickest."""
    found = ways(topology, call)
    return found[0] if len(found) == 1 else min(found, key=lambda way: priced(way, call))


def ways(topology: Topology, call: Call) -> list[Way]:
    """The candidates worth pricing for a call. There is always at least one."""
    if call.kind in PAIRWISE:
        return [Way("pairwise", topology, Lane.MESH, "each block has one sender and one receiver")]
    library = topology.domains[0].library
    if len(topology.domains) == 1 and library and library.serves(call.op, call.dtype):
        return [Way("library", topology, Lane.WIDE, f"{library.name} joins all the ranks")]
    usable = _without_unable_libraries(topology, call)
    # If channels must replace a library for this call, they use the mesh lane: the group reserved
    # no wide slots between ranks that the library joins.
    lane = Lane.WIDE if usable is topology else Lane.MESH
    all_pairs = lane if len(usable.planned.domains) == usable.size else Lane.MESH
    if _suits_one_step(usable, call, usable.slot_bytes(all_pairs)):
        reason = "the group and the tensor are small, so one crossing beats two with fewer bytes"
        return [Way("latency", usable, all_pairs, reason)]
    reason = "each element crosses the borders as seldom as it can"
    no_library = [domain for domain in usable.domains if not domain.library]
    largest = max((len(domain.ranks) for domain in no_library), default=0)
    found = []
    if largest <= MOST_DIRECT:
        found.append(Way("hierarchical", usable.planned, lane, reason))
    routes: list[Route] = ["halving", "ring"] if largest >= FEWEST_ROUTED else []
    # A tree gives its domain a single border rank. Beside a domain that has a library, that rank
    # would need a link to each of the other domain's border ranks.
    if routes and len(no_library) == len(usable.domains) and call.kind in ("all_reduce", "barrier"):
        routes.append("tree")
    for route in routes:
        routed = replace(usable, domains=tuple(_routed(domain, route) for domain in usable.domains))
        found.append(Way("hierarchical", routed, lane, f"{reason}, and no other route is quicker"))
    return found


def is_halved(topology: Topology, call: Call) -> bool:
    """Whether the call's float32 data crosses borders as bfloat16 (HETCCL_WIRE_DTYPE).

    Short sums, such as a loss or a count of tokens, never do: they would lose precision and gain no
    time.
    """
    is_sum = call.fold_op == "sum" and call.dtype == "float32"
    is_long = call.count * call.itemsize > LATENCY_BYTES
    return topology.halves_floats and len(topology.domains) > 1 and is_sum and is_long


def priced(way: Way, call: Call) -> float:
    """The candidate's estimated time in seconds, or infinity if it cannot be used."""
    try:
        return way.estimate(call).seconds
    except ValueError:
        return math.inf  # The candidate's messages do not fit the slots.


def _routed(domain: Domain, route: Route) -> Domain:
    """The domain as it is when it uses `route`. A tree keeps only the first border rank."""
    if domain.library or len(domain.ranks) == 1:
        return domain
    if route != "tree":
        return replace(domain, route=route)
    part = domain.borders[0].weight / domain.total_weight
    border = domain.border._replace(bandwidth=domain.border.bandwidth * part)
    return replace(domain, route=route, borders=domain.borders[:1], border=border)


def _without_unable_libraries(topology: Topology, call: Call) -> Topology:
    """Removes the libraries that lack the call's reduction.

    Returns `topology` itself if none does.
    """
    domains = tuple(
        domain
        if domain.library is None or domain.library.serves(call.fold_op, call.dtype)
        else replace(domain, library=None)
        for domain in topology.domains
    )
    return topology if domains == topology.domains else replace(topology, domains=domains)


def _suits_one_step(topology: Topology, call: Call, slot: int) -> bool:
    """Whether to use the latency algorithm, in which every rank sends its whole input to all."""
    limit: float = min(slot, LATENCY_BYTES)
    if topology.size == 2:
        # Two ranks send the same bytes by either algorithm, so the one-step algorithm loses only
        # the pipeline's overlap. Ranks that share a device have no overlap to lose.
        limit = math.inf if topology.take_turns else slot // 8
    return (
        call.kind in ("all_reduce", "barrier")
        and 1 < topology.size <= _LATENCY_RANKS
        and (topology.same_arithmetic or not call.floating)
        and all(domain.library is None for domain in topology.domains)
        and call.count * call.itemsize * (topology.size - 1) <= limit
        and not is_halved(topology, call)
    )
