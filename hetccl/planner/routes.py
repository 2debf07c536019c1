"""Ring, halving-doubling and tree, for a domain that has no library.

All are one thing: each holder's share travels on a tree that is rooted at that holder, and the
trees are rotations of each other. A rank folds what its children send straight into the message
for its parent, so nothing is kept between the rounds but the messages themselves. The ranks go
through the rounds together, as they would through a library's call.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .steps import Operand, Part, Span
from .topology import Domain


class Hop(NamedTuple):
    length: int
    sources: list[Operand]
    targets: list[Operand]


def skips(size: int) -> list[int]:
    return [1 << round_ for round_ in range((size - 1).bit_length())]


def neighbours(domain: Domain, rank: int) -> set[int]:
    """All that any route joins to `rank`."""
    ranks, place = domain.ranks, domain.ranks.index(rank)
    return {ranks[(place + way * s) % len(ranks)] for s in skips(len(ranks)) for way in (1, -1)}


def bundle(domain: Domain) -> int:
    """The most shares in one message."""
    return 1 if domain.route == "ring" else min(len(domain.ranks) // 2, len(domain.borders))


class Routes:
    """One rank's hops. A part's offset names its message, until the builder lays the parts out."""

    def __init__(self, domain: Domain, rank: int) -> None:
        self._ranks, self._place = domain.ranks, domain.ranks.index(rank)
        self._is_ring, self._skips = domain.route == "ring", skips(len(domain.ranks))
        self._messages = 0

    def reduce(
        self, places: Mapping[int, Span], lengths: Mapping[int, int], result: Span
    ) -> Iterator[Hop]:
        """Each holder gets, at `result`, the fold of what all have at its place."""
        for holder, parent, children in reversed(self._trees(places)):
            yield Hop(lengths[holder], [places[holder], *children], [parent or result])

    def share(self, places: Mapping[int, Span], lengths: Mapping[int, int]) -> Iterator[Hop]:
        """All get what each holder has at its place."""
        for holder, parent, children in self._trees(places):
            yield Hop(lengths[holder], [parent or places[holder]], [places[holder], *children])

    def _trees(self, holders: Mapping[int, Span]) -> list[tuple[int, Part | None, list[Part]]]:
        """By the distance from the holder to this rank, the nearest first."""
        size, first = len(self._ranks), self._messages
        self._messages += size

        def part(skip: int, farther: int) -> Part:
            message = first + (farther if self._is_ring else abs(skip))
            return Part(self._ranks[(self._place + skip) % size], message)

        trees = []
        for distance in range(size):
            if (holder := self._ranks[self._place - distance]) not in holders:
                continue
            up = 1 if self._is_ring else 1 << distance.bit_length() >> 1
            down = [1] if self._is_ring else self._skips[distance.bit_length() :]
            children = [part(skip, distance + skip) for skip in down if distance + skip < size]
            trees.append((holder, part(-up, distance) if distance else None, children))
        return trees
