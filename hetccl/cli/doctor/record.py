"""`hetccl doctor --write`: saves the measured speeds as a topology file."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ...bootstrap.address import address_of_interface, interfaces
from ...bootstrap.peer_info import PeerInfo
from ...cluster.schema import VERSION
from ...cluster.units import spell_bandwidth, spell_ranks, spell_time
from ...link import selection
from ..flags import writing
from .probing import Measure


def own_nic(info: PeerInfo) -> str:
    """The NICs by which this rank reaches other hosts, as names joined by commas."""
    for transport in selection.transports().values():
        if uplinks := transport.uplinks(info):
            return ",".join(uplink.label for uplink in uplinks)
    for name in interfaces():
        with suppress(ValueError):
            if address_of_interface(name) == info.address:
                return name
    return ""


def write(
    path: Path, peer_infos: Sequence[PeerInfo], nics: Sequence[str], measures: list[Measure]
) -> None:
    hosts: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for info in peer_infos:
        hosts[info.domain][info.host].append(info.rank)
    leaving = defaultdict(list)
    inside: dict[str, list[Measure]] = defaultdict(list)
    beside: dict[str, list[Measure]] = defaultdict(list)
    for each in measures:
        one, other = peer_infos[each.sender], peer_infos[each.receiver]
        if one.network != other.network:
            leaving[one.rank].append(each)
        else:
            (inside if one.domain == other.domain else beside)[one.domain].append(each)

    def host(name: str, ranks: list[int]) -> dict[str, Any]:
        users = defaultdict(list)
        for place, rank in enumerate(ranks):
            users[nics[rank]].append(place)
        listed = []
        for nic, places in users.items():
            sent = [each for place in places for each in leaving[ranks[place]]]
            # TCP between two rails may use either rail's NIC, so prefer measurements within one.
            on_rail = [each for each in sent if nics[each.receiver] == nic]
            speed = _speed(on_rail or sent, nic.count(",") + 1)
            listed += [{"name": nic, "local_ranks": spell_ranks(places), **speed}] * bool(speed)
        return {"name": name, "ranks": spell_ranks(ranks), "nics": listed}

    domains = {
        name: {
            "vendor": peer_infos[min(map(min, own.values()))].vendor,
            "hosts": [_without_empty(host(*each)) for each in own.items()],
            "fabric": _speed(inside[name]),
            "link": {} if leaving else _speed(beside[name]),
        }
        for name, own in hosts.items()
    }
    content = {
        "version": VERSION,
        "domains": {name: _without_empty(own) for name, own in domains.items()},
    }
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=100)
    with writing(path):
        path.write_text(f"# Measured by hetccl doctor.\n{text}", "utf-8")


def _speed(measures: list[Measure], ports: int = 1) -> dict[str, str]:
    """The best bandwidth and the median latency. A lower bandwidth may be the other end's fault."""
    good = [each for each in measures if not each.problem]
    if not good:
        return {}
    return {
        "bandwidth": spell_bandwidth(max(each.bandwidth for each in good) / ports),
        "latency": spell_time(statistics.median(each.latency for each in good)),
    }


def _without_empty(entry: dict[str, Any]) -> dict[str, Any]:
    """The entry without its empty values."""
    return {key: value for key, value in entry.items() if value}
