"""The cost model. The planner chooses algorithms by it, and `hetccl simulate` prints it.

The model uses a plan's real chunk sizes and shares, but never builds any rank's steps, so it stays
quick for large groups. docs/planning.md has the formulas.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import fabrics
from .call import Call
from .fabrics import MESSAGE_SECONDS
from .layout import segments_of
from .sizing import Sizing
from .topology import Lane, Topology


class Stage(NamedTuple):
    """One stage of a pipeline, with its estimated time."""

    name: str
    place: str  # "home" (inside the domains) or "border" (between them)
    seconds: float  # for one chunk, in the slowest domain


class Estimate(NamedTuple):
    """A call's estimated time, and the stages that make it up."""

    seconds: float
    stages: tuple[Stage, ...]
    chunks: int = 1
    # The seconds from one chunk's end to the next one's, once the pipeline is full.
    beat: float = 0.0
    # The lengths of any short chunks at the end, as fractions of a full chunk.
    tails: tuple[float, ...] = ()


class Crossing(NamedTuple):
    """The bytes that one domain sends to the other domains, and receives from them."""

    sent: float
    received: float

    def plus(self, other: Crossing) -> Crossing:
        return Crossing(self.sent + other.sent, self.received + other.received)


def whole_bytes(topology: Topology, call: Call) -> int:
    """The call's size as nccl-tests counts it: the bytes of the larger of its two buffers."""
    one_block = call.kind in ("all_reduce", "reduce", "broadcast", "barrier")
    return call.count * call.itemsize * (1 if one_block else topology.size)


def crossings(topology: Topology, call: Call) -> dict[str, list[Crossing]]:
    """The traffic between domains: for each border stage, by name, one `Crossing` a domain."""
    nbytes, others = whole_bytes(topology, call), len(topology.domains) - 1
    sizes = [len(domain.ranks) / topology.size for domain in topology.domains]
    if call.kind == "all_to_all":
        pairs = [nbytes * topology.size * part * (1 - part) for part in sizes]
        return {"exchange": list(map(Crossing, pairs, pairs))}
    if call.root is not None:
        owned = [float(d == topology.domain_of[call.root]) for d in range(others + 1)]
    elif call.kind in ("reduce_scatter", "all_gather"):
        owned = sizes
    else:
        owned = [share / sum(topology.owned_shares) for share in topology.owned_shares]
    if call.kind in ("gather", "scatter"):
        inwards = [
            Crossing(0, nbytes * (1 - part)) if is_root else Crossing(nbytes * part, 0)
            for is_root, part in zip(owned, sizes, strict=True)
        ]
    else:
        inwards = [Crossing(nbytes * (1 - part), nbytes * part * others) for part in owned]
    stages = {}
    if call.op or call.kind == "gather":
        stages["send to the owners"] = inwards
    if call.kind not in ("reduce", "reduce_scatter", "gather"):
        stages["send from the owners"] = [Crossing(*reversed(each)) for each in inwards]
    return stages


def by_library(topology: Topology, call: Call) -> Estimate:
    """Prices the library algorithm, in which one library makes the whole call."""
    cost = fabrics.whole_call(topology.domains[0], call.kind, whole_bytes(topology, call))
    return _in_one_stage("the library's call", "home", cost.seconds)


def in_one_step(topology: Topology, call: Call) -> Estimate:
    """Prices the latency algorithm, in which every rank sends its whole input to all."""
    nbytes, size = call.count * call.itemsize, topology.size
    times = [fabrics.exchange(domain, nbytes).seconds for domain in topology.domains]
    for domain in topology.domains if len(topology.domains) > 1 else ():
        abroad = nbytes * len(domain.ranks) * (size - len(domain.ranks))
        times.append(domain.border.time(abroad) + (size - 1) * MESSAGE_SECONDS)
    return _in_one_stage("all send to all, and fold", "border", max(times))


def pairwise(topology: Topology, call: Call) -> Estimate:
    """Prices an all-to-all, gather or scatter, taking every block to be `call.count` elements."""
    block, (crossed,) = call.count * call.itemsize, crossings(topology, call).values()
    times = [0.0]
    for domain, crossing in zip(topology.domains, crossed, strict=True):
        home = fabrics.exchange(domain, block)
        if call.root is None or call.root in domain.ranks:
            times.append(home.seconds)
        if len(topology.domains) > 1:
            messages = (topology.size - len(domain.ranks)) * MESSAGE_SECONDS
            times.append(domain.border.time(max(crossing)) + messages + home.on_nics)
    return _in_one_stage("rank to rank", "border", max(times))


def hierarchical(topology: Topology, call: Call, lane: Lane) -> Estimate:
    """Prices the hierarchical algorithm: all stages for one chunk, and a beat for each other."""
    slot = topology.slot_bytes(lane) // call.itemsize
    runs = Sizing(topology, call, segments_of(topology, call), slot).runs()
    stages, beat = _price_chunk(topology, call._replace(count=runs[0].length))
    seconds = sum(stage.seconds for stage in stages) + beat * (len(runs[0].chunks) - 1)
    for tail in runs[1:]:
        seconds += _price_chunk(topology, call._replace(count=tail.length))[1]
    tails = tuple(tail.length / runs[0].length for tail in runs[1:])
    return Estimate(seconds, stages, runs[-1].chunks.stop, beat, tails)


def _price_chunk(topology: Topology, call: Call) -> tuple[tuple[Stage, ...], float]:
    """One chunk's stages, and its beat: the time for which it occupies the busiest resource."""
    domains, nbytes = topology.domains, whole_bytes(topology, call)
    homes = [fabrics.one_pass(domain, nbytes) for domain in domains]
    home = max(cost.seconds for cost in homes)
    stages = [Stage("reduce at home", "home", home)] * bool(call.op and home)
    totals = [Crossing(0, 0)] * len(domains)
    for name, crossed in crossings(topology, call).items() if len(domains) > 1 else ():
        stages.append(Stage(name, "border", _border_seconds(topology, crossed)))
        totals = list(map(Crossing.plus, totals, crossed))
    if home and call.kind != "reduce_scatter":
        stages.append(Stage("share at home", "home", home))
    passes = sum(stage.place == "home" for stage in stages)
    on_nics = max(
        max(total) / domain.border.bandwidth + passes * cost.on_nics
        for domain, total, cost in zip(domains, totals, homes, strict=True)
    )
    # A message is read in the tick after it is sent, so a beat is at least the longest stage.
    return tuple(stages), max(passes * home, on_nics, *(stage.seconds for stage in stages))


def _border_seconds(topology: Topology, crossed: Sequence[Crossing]) -> float:
    return (len(crossed) - 1) * MESSAGE_SECONDS + max(
        domain.border.time(max(crossing))
        for domain, crossing in zip(topology.domains, crossed, strict=True)
    )


def _in_one_stage(name: str, place: str, seconds: float) -> Estimate:
    return Estimate(seconds, (Stage(name, place, seconds),))
