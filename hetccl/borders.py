"""Which ranks of each domain carry the traffic between domains, and how much of it each does."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import combinations

from .card import Card
from .contracts import Transport, Uplink
from .topology import Border


def find_borders(
    cards: Sequence[Card], members: Mapping[str, Sequence[int]], transports: Iterable[Transport]
) -> dict[str, tuple[Border, ...]]:
    """By the NICs, if those join all the domains. Through the kernel every rank is an equal."""
    weights = dict.fromkeys(range(len(cards)), Fraction(1))
    for transport in transports:
        uplinks = {name: _nearest(cards, ranks, transport) for name, ranks in members.items()}
        if _joins(cards, uplinks, transport):
            weights = _shares(
                cards, {r: nics for own in uplinks.values() for r, nics in own.items()}
            )
            break
    borders = {}
    for name, ranks in members.items():
        own = {rank: weights[rank] for rank in ranks if rank in weights}
        scale = math.lcm(*(weight.denominator for weight in own.values()))
        unit = math.gcd(*(int(weight * scale) for weight in own.values()))
        borders[name] = tuple(
            Border(rank, int(weight * scale) // unit, cards[rank].machine)
            for rank, weight in own.items()
        )
    return borders


def _nearest(
    cards: Sequence[Card], ranks: Sequence[int], transport: Transport
) -> dict[int, list[Uplink]]:
    """The ranks that reach a NIC, except those that are far from it while a neighbour is near."""
    uplinks = {rank: nics for rank in ranks if (nics := transport.uplinks(cards[rank]))}
    served = {cards[rank].machine for rank, nics in uplinks.items() if nics[0].near}
    return {
        r: nics for r, nics in uplinks.items() if nics[0].near or cards[r].machine not in served
    }


def _joins(
    cards: Sequence[Card], uplinks: Mapping[str, Mapping[int, list[Uplink]]], transport: Transport
) -> bool:
    if len(uplinks) < 2 or not all(uplinks.values()):
        return False
    forced = any(card.wants_transport == transport.name for card in cards)
    firsts = [cards[min(own)] for own in uplinks.values()]
    return (forced or len({card.network for card in cards}) > 1) and not any(
        transport.refusal(one, other) for one, other in combinations(firsts, 2)
    )


def _shares(cards: Sequence[Card], uplinks: Mapping[int, list[Uplink]]) -> dict[int, Fraction]:
    """Each NIC's bandwidth, divided among the ranks that use it."""
    sharers = Counter((cards[r].machine, nic.name) for r, nics in uplinks.items() for nic in nics)
    return {
        rank: sum(
            (
                Fraction(math.ceil(nic.gigabits), sharers[cards[rank].machine, nic.name])
                for nic in nics
            ),
            Fraction(),
        )
        for rank, nics in uplinks.items()
    }
