"""Turns a call into one rank's steps. Pure: no I/O, no torch, and nothing a peer does not know."""

from __future__ import annotations

import math
from dataclasses import replace

from ..topology import Lane, Topology
from .call import PAIRWISE, Call
from .direct import one_step_all_reduce, pairwise, whole_call
from .hierarchical import hierarchical
from .steps import Plan

_LATENCY_RANKS = 8
_LATENCY_BYTES = 32 << 10


def plan(topology: Topology, call: Call, rank: int) -> Plan:
    if call.kind in PAIRWISE:
        return pairwise(topology, call, rank)
    if not call.count:
        return Plan("hierarchical", Lane.WIDE, ())
    library = topology.domains[0].library
    if len(topology.domains) == 1 and library and library.serves(call.op, call.dtype):
        return whole_call(topology, call)
    able = _without_unable_libraries(topology, call)
    # Channels that stand in for a library were not counted among the wide lane's few.
    lane = Lane.WIDE if able is topology else Lane.MESH
    able = able.planned
    all_pairs = lane if len(able.domains) == able.size else Lane.MESH
    if _is_halved(topology, call):
        return _halved(hierarchical(able, call, rank, lane), topology, rank)
    if _suits_one_step(able, call, able.slot_bytes(all_pairs)):
        return one_step_all_reduce(able, call, rank, all_pairs)
    return hierarchical(able, call, rank, lane)


def _without_unable_libraries(topology: Topology, call: Call) -> Topology:
    domains = tuple(
        domain
        if domain.library is None or domain.library.serves(call.fold_op, call.dtype)
        else replace(domain, library=None)
        for domain in topology.domains
    )
    return topology if domains == topology.domains else replace(topology, domains=domains)


def _is_halved(topology: Topology, call: Call) -> bool:
    """Short sums, such as a loss or a count of tokens, would lose precision and gain no time."""
    is_sum = call.fold_op == "sum" and call.dtype == "float32"
    is_long = call.count * call.itemsize > _LATENCY_BYTES
    return topology.halves_floats and len(topology.domains) > 1 and is_sum and is_long


def _halved(plan: Plan, topology: Topology, rank: int) -> Plan:
    peers, home = {*plan.traffic("sources"), *plan.traffic("targets")}, topology.domain_of
    return replace(plan, halved=frozenset(peer for peer in peers if home[peer] != home[rank]))


def _suits_one_step(topology: Topology, call: Call, slot: int) -> bool:
    """Whether one crossing with more bytes beats two with the fewest."""
    limit: float = min(slot, _LATENCY_BYTES)
    if topology.size == 2:
        # Two ranks send no more this way, so only the lost overlap counts against it.
        limit = math.inf if topology.take_turns else slot // 8
    return (
        call.kind in ("all_reduce", "barrier")
        and 1 < topology.size <= _LATENCY_RANKS
        and (topology.same_arithmetic or not call.floating)
        and all(domain.library is None for domain in topology.domains)
        and call.count * call.itemsize * (topology.size - 1) <= limit
    )
