"""The traffic that `hetccl.stats` reports."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..planner.steps import Plan, Vendor
from .link import Link


class Tally(NamedTuple):
    """An amount of traffic. The fields are keys of `hetccl.stats`."""

    cross_domain_bytes_sent: int = 0
    host_staged_bytes: int = 0
    border_reductions: int = 0


class Stats:
    """The traffic of a group's sends and receives. The core adds up that of its collectives."""

    def __init__(self) -> None:
        self._crossed = self._staged = self._border_reductions = 0

    def add(self, tally: Tally, device_data: bool) -> None:
        """Only `device_data` counts as staged. A CPU tensor is in host memory anyway."""
        crossed, staged, border_reductions = tally
        self._crossed += crossed
        self._border_reductions += border_reductions
        if device_data:
            self._staged += staged

    def total(self) -> Tally:
        return Tally(self._crossed, self._staged, self._border_reductions)


def tally_of_transfer(link: Link, domain: str, sent: int, received: int) -> Tally:
    return Tally(sent if link.peer.domain != domain else 0, 0 if link.direct else sent + received)


def tally_of_plan(plan: Plan, links: Mapping[int, Link], domain: str, itemsize: int) -> Tally:
    by_library = sum(len(s.chunks) for s in plan.steps if isinstance(s, Vendor) and s.border)
    tallies = [Tally(border_reductions=by_library)]
    for peer, traffic in plan.traffic("targets").items():
        sent = traffic.elements * plan.itemsize_to(peer, itemsize)
        tallies.append(tally_of_transfer(links[peer], domain, sent, 0))
    for peer, traffic in plan.traffic("sources").items():
        received = traffic.elements * plan.itemsize_to(peer, itemsize)
        tallies.append(tally_of_transfer(links[peer], domain, 0, received))
    return Tally(*map(sum, zip(*tallies, strict=True)))
