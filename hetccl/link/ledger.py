"""Adds up what links have carried, for a group and for the process.

A link counts for its whole life, but a lease takes it from group to group. So what a link has
counted since it was last read is entered in the ledger of the group that has it.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, get_args
from weakref import WeakKeyDictionary

from .. import _core
from ..bootstrap.peer_info import Contact
from ..common.repairs import Repair
from ..planner.topology import Lane
from .links import Links, LinkSet

Amounts = dict[str, float]
_OF_THE_CORE = "calls", "bytes_sent", "bytes_received", "waiting_seconds"
LINK_AMOUNTS = *_OF_THE_CORE, *get_args(Repair)


class LinkName(NamedTuple):
    """What the statistics know a link by. Links that have one name are added together."""

    peer: int
    host: str
    lane: str
    transport: str


class Readings:
    """The last reading of each thing that counts, and the lock for reading them."""

    def __init__(self) -> None:
        self._last: WeakKeyDictionary[object, Amounts] = WeakKeyDictionary()
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def news(self, source: object, reading: Amounts) -> Amounts:
        """What `source` has counted since its last reading. The caller holds the lock."""
        last, self._last[source] = self._last.get(source, {}), reading
        return {key: amount - last.get(key, 0) for key, amount in reading.items()}

    def _new_lock(self) -> None:
        # It is reentrant for the sake of signal handlers.
        self.lock = threading.RLock()


def add_to(total: Amounts, amounts: Mapping[str, float]) -> None:
    for key, amount in amounts.items():
        total[key] = total.get(key, 0) + amount


def sum_of(parts: Iterable[Amounts]) -> Amounts:
    total: Amounts = dict.fromkeys(LINK_AMOUNTS, 0)
    for part in parts:
        add_to(total, part)
    return total


class Ledger(dict[LinkName, Amounts]):
    """The amounts of a group's links, or of all that the process has had."""

    def by_link(self) -> list[dict[str, Any]]:
        return [{**name._asdict(), **amounts} for name, amounts in sorted(self.items())]

    def by_peer(self) -> dict[int, Amounts]:
        peers = defaultdict(list)
        for name, amounts in sorted(self.items()):
            peers[name.peer].append(amounts)
        return {peer: sum_of(parts) for peer, parts in peers.items()}


readings, of_process = Readings(), Ledger()
os.register_at_fork(after_in_child=of_process.clear)


def count_in_place(peer: Contact, key: str, nbytes: int) -> None:
    """Adds KV that one process has copied from another's memory to the process's amount `key`."""
    name = LinkName(peer.rank, peer.host, Lane.P2P.value, "in place")
    with readings.lock:
        of_process.setdefault(name, dict.fromkeys(LINK_AMOUNTS, 0))[key] += nbytes


class CountedLinks(Links):
    """A group's links, which enter their counts in its ledger before they leave it."""

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger()

    def update_ledger(self) -> None:
        with readings.lock:
            for links in list(self._sets.values()):
                self._enter(links)

    def detach(self, links: LinkSet) -> None:
        with readings.lock:
            self._enter(links)
            super().detach(links)

    def close(self) -> None:
        self.update_ledger()
        super().close()

    def rates(self) -> list[dict[str, Any]]:
        """The entries of a dump for the links that have movers; see csrc/meter.h."""
        keys = "best_rate", "latest_rate", "intake_rate"
        return [
            {
                "peer": link.peer.rank,
                "name": links.name,
                "transport": link.transport,
                **dict(zip(keys, map(round, _core.link_rates(link.core)), strict=True)),
            }
            for links in list(self._sets.values())
            for link in list(links.links.values())
            if link.has_mover and links.lane not in (Lane.STAMP, Lane.CONTROL)
        ]

    def _enter(self, links: LinkSet) -> None:
        for link in list(links.links.values()):
            reading = dict(zip(_OF_THE_CORE, _core.link_totals(link.core), strict=True))
            if links.lane is Lane.PRELUDE:
                # Sizes and addresses are not the user's data.
                reading.update(bytes_sent=0, bytes_received=0)
            reading.update(link.repairs.counts.items())
            news = readings.news(link, reading)
            name = LinkName(link.peer.rank, link.peer.host, links.lane.value, link.transport)
            for ledger in (self.ledger, of_process):
                add_to(ledger.setdefault(name, {}), news)
