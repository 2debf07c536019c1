"""Turns a collective into one rank's steps.

The planner does no I/O, does not import torch, and uses only what every rank of the group knows.
So all ranks make plans that fit together, with no messages.
"""

from __future__ import annotations

from dataclasses import replace

from .call import PAIRWISE, Call
from .choice import Way, choose, is_halved
from .direct import one_step_all_reduce, pairwise, whole_call
from .hierarchical import hierarchical
from .steps import Plan
from .topology import Lane, Topology


def plan(topology: Topology, call: Call, rank: int, way: Way | None = None) -> Plan:
    """The rank's plan, by the algorithm that the cost model prefers unless `way` names one."""
    if call.kind in PAIRWISE:
        return pairwise(topology, call, rank)
    if not call.count:
        return Plan("hierarchical", Lane.WIDE, ())
    algorithm, shape, lane, _ = way or choose(topology, call)
    if algorithm == "library":
        return whole_call(shape, call)
    if algorithm == "latency":
        return one_step_all_reduce(shape, call, rank, lane)
    planned = hierarchical(shape, call, rank, lane)
    return _halved(planned, topology, rank) if is_halved(topology, call) else planned


def _halved(plan: Plan, topology: Topology, rank: int) -> Plan:
    peers, home = {*plan.traffic("sources"), *plan.traffic("targets")}, topology.domain_of
    return replace(plan, halved=frozenset(peer for peer in peers if home[peer] != home[rank]))
