"""Plans for copies between two caches, and between a cache and the bytes that travel.

Those bytes are the *wire*. The wire holds a request's cells in order from token 0, and each cell
holds all pieces in order. A message is a range of the wire's bytes, which never divides a piece.
items.cu defines cells and items.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .geometry import FORMATS, Geometry, Pieces, Plane
from .transfers import cells_of

# The device moves this many bytes at a time, if they are aligned.
ALIGNMENT = 16


class Pair(NamedTuple):
    """The two ends of one plane's copy. Each number is multiplied by `factor` on its way."""

    source: Plane
    target: Plane
    factor: float = 1.0

    @property
    def converts(self) -> bool:
        return self.source.dtype != self.target.dtype or self.factor != 1


# The pairs of each piece.
Pairs = list[list[Pair]]


class Wire:
    """The places of the pieces on the wire."""

    def __init__(self, cell_tokens: int, piece_bytes: Sequence[int]) -> None:
        self.cell_tokens, self.largest_piece = cell_tokens, max(piece_bytes)
        *self.starts, self.cell_bytes = accumulate(piece_bytes, initial=0)

    def span_of(self, tokens: range) -> range:
        """The bytes of all the cells that hold any of the tokens."""
        cells = cells_of(tokens, self.cell_tokens)
        return range(cells.start * self.cell_bytes, cells.stop * self.cell_bytes)

    def first_part(self, span: range, most: int) -> range:
        """As many of the span's first pieces as fit in `most` bytes."""
        cell, offset = divmod(min(span.start + most, span.stop), self.cell_bytes)
        stop = cell * self.cell_bytes + self.starts[bisect_right(self.starts, offset) - 1]
        if stop <= span.start:
            raise ValueError(f"a layer's block of {self.largest_piece} bytes exceeds {most}")
        return range(span.start, stop)

    def parts(self, span: range, most: int) -> Iterator[range]:
        while span:
            yield (part := self.first_part(span, most))
            span = range(part.stop, span.stop)


class Plan:
    """How to copy any request's pieces. An end with 0 tokens in a block is the wire."""

    def __init__(self, pairs: Pairs, wire: Wire, source_tokens: int, target_tokens: int) -> None:
        self.pairs, self.wire = [pair for piece in pairs for pair in piece], wire
        self.source_tokens = source_tokens or wire.cell_tokens
        self.target_tokens = target_tokens or wire.cell_tokens
        self._first_planes = dict(
            zip(wire.starts, accumulate(map(len, pairs), initial=0), strict=False)
        )

    @cached_property
    def table(self) -> NDArray[np.int64]:
        """The planes, as the `Plane` of items.cu."""
        return np.array([_row_of(pair) for pair in self.pairs], dtype=np.int64)

    def item_at(self, offset: int) -> int:
        """The first item of the piece that begins at a byte of the wire."""
        cell, within = divmod(offset, self.wire.cell_bytes)
        return cell * len(self.pairs) + self._first_planes[within]

    def shortest_run(self) -> int:
        """The fewest consecutive bytes that a copy of whole blocks moves at once."""
        tokens = min(self.source_tokens, self.target_tokens)

        def run_of(pair: Pair) -> int:
            run = pair.source.itemsize
            for length, source, target in reversed(_loops_of(pair)):
                if pair.converts or not run == source == target:
                    break
                run *= length or tokens
            return run

        return min(map(run_of, self.pairs))


class Route(NamedTuple):
    """The plans for some pieces of two caches: straight across, or by way of the wire."""

    direct: Plan
    gather: Plan
    scatter: Plan

    @classmethod
    def between(cls, source: Geometry, target: Geometry, pieces: Pieces) -> Route:
        """The wire has the source's dtype and stride order, so the sender only copies long runs."""
        pairs, tokens = pairs_of(source, target, pieces), source.block_tokens
        sizes = [[_wire_bytes(pair.source, tokens) for pair in piece] for piece in pairs]
        wire = Wire(tokens, list(map(sum, sizes)))
        offsets = accumulate((size for piece in sizes for size in piece), initial=0)
        dense = [[_dense(pair.source, next(offsets), wire) for pair in piece] for piece in pairs]
        both = [list(zip(*piece, strict=True)) for piece in zip(pairs, dense, strict=True)]
        gather = [[Pair(pair.source, plane) for pair, plane in piece] for piece in both]
        scatter = [[pair._replace(source=plane) for pair, plane in piece] for piece in both]
        return cls(
            Plan(pairs, wire, tokens, target.block_tokens),
            Plan(gather, wire, tokens, 0),
            Plan(scatter, wire, 0, target.block_tokens),
        )


def pairs_of(source: Geometry, target: Geometry, pieces: Pieces) -> Pairs:
    """Pairs the planes of two caches. The result does not depend on where each cache begins."""
    return [
        _joined(_by_factor(source.planes_of(piece), target.planes_of(piece))) for piece in pieces
    ]


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def _by_factor(sources: Iterable[Plane], targets: Iterable[Plane]) -> list[Pair]:
    """Divides the planes where their heads' factors differ."""
    pairs = []
    for source, target in zip(sources, targets, strict=True):
        factors = np.divide(source.scales, target.scales, dtype=np.float32)
        first = 0
        for factor, run in groupby(factors.tolist()):
            count = len(list(run))
            pairs.append(Pair(source.narrow(first, count), target.narrow(first, count), factor))
            first += count
    return pairs


def _joined(pairs: list[Pair]) -> list[Pair]:
    """Makes one plane of the keys and the values, if each key's value follows it at both ends."""

    def follows(one: Plane, other: Plane) -> bool:
        beside = one._replace(address=one.address + one.width * one.element)
        return beside[:7] == other[:7] and one.element == one.itemsize

    if len(pairs) != 2 or pairs[0].factor != pairs[1].factor:
        return pairs
    keys, values = pairs
    if not (follows(keys.source, values.source) and follows(keys.target, values.target)):
        return pairs
    width = keys.source.width + values.source.width
    return [Pair(keys.source._replace(width=width), keys.target._replace(width=width), keys.factor)]


def _wire_bytes(plane: Plane, tokens: int) -> int:
    return aligned(plane.heads * tokens * plane.width * plane.itemsize)


def _dense(plane: Plane, offset: int, wire: Wire) -> Plane:
    """A plane on the wire, whose strides are in the same order as those of `plane`."""
    lengths = {"element": plane.width, "token": wire.cell_tokens, "head": plane.heads}
    stride, strides = plane.itemsize, {}
    for name in sorted(lengths, key=lambda name: getattr(plane, name)):
        strides[name], stride = stride, stride * lengths[name]
    ordered = strides["head"], strides["token"], strides["element"]
    return Plane(plane.dtype, offset, wire.cell_bytes, *ordered, plane.heads, plane.width, ())


def _loops_of(pair: Pair) -> list[tuple[int, int, int]]:
    """Each loop's length and its two strides, the outermost first. The tokens have the length 0."""
    source, target = pair.source, pair.target
    loops = [
        (source.heads, source.head, target.head),
        (0, source.token, target.token),
        (source.width, source.element, target.element),
    ]
    return sorted(loops, key=lambda loop: (loop[0] != 1, -loop[2]))


def _row_of(pair: Pair) -> list[int]:
    lengths, *strides = zip(*_loops_of(pair), strict=True)
    row = []
    for plane, own in zip(pair[:2], strides, strict=True):
        kind = FORMATS.index(plane.dtype) + 1 if pair.converts else 0
        row += [kind, plane.itemsize, plane.address, plane.block, plane.token, *own]
    return [*row, *lengths, int(np.float32(pair.factor).view(np.uint32))]
