"""The ring, halving-doubling and tree algorithms, for a domain that has no library.

One scheme covers all three. Each holder's share travels on a tree that is rooted at that holder,
and the holders' trees are rotations of each other. A rank reduces what its children send straight
into the message for its parent, so only the messages hold data between rounds. All ranks of the
domain go through the rounds together, as they would in a library's call.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .steps import Operand, Part, Span
from .topology import Domain


class Hop(NamedTuple):
    """What one rank does with one holder's share: the arguments of a `Fold`."""

    length: int
    sources: list[Operand]
    targets: list[Operand]


def skips(size: int) -> list[int]:
    """The distances between partners in halving-doubling: the powers of two below `size`."""
    return [1 << round_ for round_ in range((size - 1).bit_length())]


def neighbours(domain: Domain, rank: int) -> set[int]:
    """The ranks with which `rank` exchanges messages on any of the routes."""
    ranks, place = domain.ranks, domain.ranks.index(rank)
    return {ranks[(place + way * s) % len(ranks)] for s in skips(len(ranks)) for way in (1, -1)}


def bundle(domain: Domain) -> int:
    """The largest number of holders' shares that one message on the domain's route carries."""
    return 1 if domain.route == "ring" else min(len(domain.ranks) // 2, len(domain.borders))


class Routes:
    """Makes one rank's hops on its domain's route.

    In the parts that it returns, `offset` is not yet an offset. It numbers the message that the
    part belongs to, and `Builder.steps` later puts the real offset in its place.
    """

    def __init__(self, domain: Domain, rank: int) -> None:
        self._ranks, self._place = domain.ranks, domain.ranks.index(rank)
        self._is_ring, self._skips = domain.route == "ring", skips(len(domain.ranks))
        self._messages = 0

    def reduce(
        self, places: Mapping[int, Span], lengths: Mapping[int, int], result: Span
    ) -> Iterator[Hop]:
        """The hops of a reduce-scatter.

        Each holder gets, at `result`, the reduction of what all ranks have at `places[holder]`.
        """
        for holder, parent, children in reversed(self._trees(places)):
            yield Hop(lengths[holder], [places[holder], *children], [parent or result])

    def share(self, places: Mapping[int, Span], lengths: Mapping[int, int]) -> Iterator[Hop]:
        """The hops of an all-gather. Every rank gets what each holder has at `places[holder]`."""
        for holder, parent, children in self._trees(places):
            yield Hop(lengths[holder], [parent or places[holder]], [places[holder], *children])

    def _trees(self, holders: Mapping[int, Span]) -> list[tuple[int, Part | None, list[Part]]]:
        """This rank's (holder, parent, children) in each holder's tree, nearest holder first."""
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
