"""Prices two simpler designs by the same cost model, for `hetccl simulate` to compare with."""

from __future__ import annotations

from ...planner.call import PAIRWISE, Call
from ...planner.cost import whole_bytes
from ...planner.fabrics import pipelined
from ...planner.topology import OVER_PCIE, THROUGH_MEMORY, Speed, Topology
from .blueprint import Blueprint


def flat_ring(cluster: Blueprint, call: Call) -> float | None:
    """The seconds for one ring over all ranks, from device to device, or None if no ring applies.

    A hop between hosts is given the bandwidth of all the host's NICs.
    """
    insides = [domain.fabric.inside for domain in cluster.topology.domains]
    return _ring(cluster.topology, call, insides)


def host_staging(cluster: Blueprint, call: Call) -> float | None:
    """The seconds to copy the data to host memory, send it round a ring there, and copy it back."""
    topology = cluster.topology
    ring = _ring(topology, call, [THROUGH_MEMORY] * len(topology.domains))
    if ring is None or set(cluster.vendors) == {"cpu"}:
        return ring
    return (
        ring
        + OVER_PCIE.time(whole_bytes(topology, call))
        + OVER_PCIE.time(call.count * call.itemsize)
    )


def _ring(topology: Topology, call: Call, insides: list[Speed]) -> float | None:
    if call.kind in PAIRWISE or topology.size == 1:
        return None
    edges: list[tuple[int, Speed]] = []
    for domain, inside in zip(topology.domains, insides, strict=True):
        crossing = domain.border
        if domain.hosts > 1:
            crossing = crossing._replace(bandwidth=min(crossing.bandwidth, domain.nics.bandwidth))
        by_torus = domain.fabric.kind == "torus" and inside is domain.fabric.inside
        edges.append((len(domain.ranks) - domain.hosts, inside))
        edges.append((domain.hosts - 1, inside if by_torus else domain.between_hosts))
        edges.append((len(topology.domains) > 1, crossing))
    passes = 2 if call.kind == "all_reduce" else 1
    part = 1 if call.root is not None else 1 - 1 / topology.size
    slowest = min(speed.bandwidth for count, speed in edges if count)
    around = sum(count * speed.latency for count, speed in edges)
    return pipelined(passes * around, passes * part * whole_bytes(topology, call) / slowest)
