"""`hetccl doctor` under a launcher: measures the job's links, and reports the slow ones."""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

import torch.distributed as dist

from ... import launch
from ...bootstrap.peer_info import PeerInfo
from ...c10d.gathering import gather_json
from ...c10d.process_group import Group
from ...cluster.units import spell_bandwidth, spell_bytes, spell_time
from ...planner.layout import wide_peers
from ...planner.topology import Topology
from .. import flags
from ..terminal import columns, say
from .probing import Measure, Pair, measure, rounds
from .record import own_nic, write

_MOST_FOR_ALL_PAIRS = 64
_WIDEST_MATRIX = 16
# A link is slow below the first fraction of the speed of similar links. Against other domains'
# links only the second fraction applies, since those may have other NICs.
_SLOW, _SLOW_FOR_ANY_DOMAIN = 0.5, 0.1
_QUIET_SECONDS = 10.0
_CURE_BETWEEN_HOSTS = (
    "check the port's rate, its cable and its PCIe slot, or state this speed in a topology file"
)
_CURE_IN_A_HOST = (
    "run again while the host is idle, then check the ranks' binding to cores and any PCIe slots"
)


def examine_links(given: argparse.Namespace) -> int:
    """Runs one rank of the examination, and returns its exit status."""
    if not 0 < given.size <= 1 << 30:
        raise ValueError(f"--size {given.size} is not from 1 byte to 1G")
    launch.init_world()
    world, rank = dist.group.WORLD, dist.get_rank()
    assert isinstance(world, Group)
    peer_infos, topology = world.communicator.peer_infos, world.communicator.topology
    if refusal := gather_json(_refusal(given) if rank == 0 else "")[0]:
        dist.destroy_process_group()
        raise ValueError(refusal)
    is_all = given.all_pairs or len(peer_infos) <= _MOST_FOR_ALL_PAIRS
    pairs = list(combinations(range(len(peer_infos)), 2)) if is_all else _used(topology, rank)
    own, told = [], time.monotonic()
    for done, turn in enumerate(every := rounds(pairs, [peer.network for peer in peer_infos])):
        own += [measure(pair, given.size) for pair in turn if rank in pair]
        dist.barrier()
        if rank == 0 and time.monotonic() - told > _QUIET_SECONDS:
            say(f"{done + 1} of {len(every)} rounds done")
            told = time.monotonic()
    measures = [Measure(*each) for listed in gather_json(own) for each in listed]
    nics = gather_json(own_nic(peer_infos[rank]))
    dist.destroy_process_group()
    problems = list(_problems(measures, peer_infos))
    if rank == 0:
        which = "every pair" if is_all else "the pairs that collectives use (--all-pairs for all)"
        say(
            f"Sent {spell_bytes(given.size)} each way between {which}, and compared every byte.", ""
        )
        ranks = [
            (peer.rank, peer.host, peer.domain, peer.vendor, nics[peer.rank] or "-")
            for peer in peer_infos
        ]
        say(*columns([("Rank", "Host", "Domain", "Vendor", "NIC"), *ranks], left=5), "")
        say(*_figures(measures, peer_infos), *(f"PROBLEM: {problem}" for problem in problems))
        say(f"{len(problems) or 'No'} problem{'s' * (len(problems) != 1)} found.")
        if given.write:
            write(given.write, peer_infos, nics, measures)
            say(f"Wrote {given.write}.")
    # Only rank 0 fails: a launcher kills all ranks when any fails, and could cut the report short.
    return int(rank == 0 and bool(problems))


def _refusal(given: argparse.Namespace) -> str:
    """Why the file for --write cannot be written, or "" if it can."""
    try:
        flags.check_outputs(given.write)
        if given.write and given.write.exists():
            raise ValueError(f"{given.write} exists; remove it, or name another file")
    except ValueError as error:
        return str(error)
    return ""


def _used(topology: Topology, rank: int) -> list[Pair]:
    """The pairs that collectives use: those with wide links, and neighbours within each domain."""
    ranks = topology.domains[topology.domain_of[rank]].ranks
    peers = wide_peers(topology, rank) | ({ranks[ranks.index(rank) - 1]} - {rank})
    every = enumerate(gather_json(sorted(peers)))
    return sorted({(min(one, other), max(one, other)) for one, own in every for other in own})


def _by_kind(
    measures: Sequence[Measure], peer_infos: Sequence[PeerInfo]
) -> dict[str, list[Measure]]:
    """Groups the good measurements by kind of link.

    Links of one kind should be about equally fast.
    """
    kinds = defaultdict(list)
    for each in measures:
        one, other = peer_infos[each.sender], peer_infos[each.receiver]
        where = "in a host" if one.network == other.network else "between hosts"
        if not each.problem:
            kinds[f"{one.domain} to {other.domain} by {each.via}, {where}"].append(each)
    return kinds


def _figures(measures: Sequence[Measure], peer_infos: Sequence[PeerInfo]) -> Iterator[str]:
    """The matrices of bandwidth and latency, and the medians for each kind of link."""
    found, ranks = {(m.sender, m.receiver): m for m in measures}, range(len(peer_infos))
    tables: dict[str, Callable[[Measure], str]] = {
        "Bandwidth in Gb/s": lambda each: f"{each.bandwidth * 8 / 1e9:.2f}",
        "Latency in us": lambda each: f"{each.latency * 1e6:.0f}",
    }
    for title, spell in tables.items():
        yield f"{title}, from the row's rank to the column's"
        cells = {pair: "failed" if each.problem else spell(each) for pair, each in found.items()}
        for first in ranks[::_WIDEST_MATRIX]:
            shown = ranks[first : first + _WIDEST_MATRIX]
            rows = [(row, *(cells.get((row, at), "-") for at in shown)) for row in ranks]
            yield from columns([("", *shown), *(row for row in rows if {*row[1:]} != {"-"})])
            yield ""
    for kind, own in sorted(_by_kind(measures, peer_infos).items()):
        speed = spell_bandwidth(statistics.median(each.bandwidth for each in own))
        yield f"{kind}: median {speed}, {spell_time(statistics.median(m.latency for m in own))}"
    yield ""


def _problems(measures: Sequence[Measure], peer_infos: Sequence[PeerInfo]) -> Iterator[str]:
    """Describes each link that failed, or that is slower than it should be."""

    def name(each: Measure) -> str:
        return f"{peer_infos[each.sender]} to {peer_infos[each.receiver]}"

    def in_one_host(each: Measure) -> bool:
        return peer_infos[each.sender].network == peer_infos[each.receiver].network

    def stated(each: Measure) -> float:
        ends = peer_infos[each.sender], peer_infos[each.receiver]
        speeds = (sum(nic.bandwidth for nic in peer.stated.nics) for peer in ends)
        return 0 if in_one_host(each) else min(speeds)

    def family(each: Measure) -> str:
        """Names the links that can be compared across domains.

        All links between hosts are comparable. Inside a host only links of one transport are, since
        IPC is far faster than the others.
        """
        return each.via if in_one_host(each) else ""

    yield from (f"{name(each)} failed: {each.problem}" for each in measures if each.problem)
    kinds = _by_kind(measures, peer_infos).values()
    # Small domains have few links of each kind, and all of those may be slow. So each link is also
    # compared with its whole family.
    families: dict[str, list[Measure]] = defaultdict(list)
    for own in kinds:
        families[family(own[0])] += own
    widely = {key: _usual(own) for key, own in families.items()}
    for own in kinds:
        alike = [
            (_SLOW, _usual(own), "others like it reach"),
            (_SLOW_FOR_ANY_DOMAIN, widely[family(own[0])], "other domains' links reach"),
        ]
        for each in own:
            marks = [(_SLOW, stated(each), "the topology file has")] if stated(each) else alike
            cure = _CURE_IN_A_HOST if in_one_host(each) else _CURE_BETWEEN_HOSTS
            for part, expected, source in marks:
                if each.bandwidth < part * expected:
                    yield (
                        f"{name(each)} is slow, at {spell_bandwidth(each.bandwidth)} by "
                        f"{each.via}, where {source} {spell_bandwidth(expected)}; {cure}"
                    )
                    break


def _usual(measures: Sequence[Measure]) -> float:
    """A healthy link's bandwidth, taken as the upper quartile.

    The median would not do, since one slow NIC can be in half of the pairs.
    """
    return sorted(each.bandwidth for each in measures)[len(measures) * 3 // 4]
