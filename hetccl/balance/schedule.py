"""Decides which samples each replica takes in each forward and backward pass of an epoch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, repeat
from typing import NamedTuple

import numpy as np

from .split import Cost, shares, spread


class Step(NamedTuple):
    """One replica's part of a global batch of `total` samples.

    The replica's samples start at `offset` in the batch, and `sizes` has its count for each pass.
    """

    total: int
    offset: int
    sizes: list[int]


class Schedule:
    """The steps of one replica in an epoch. The last step may be a partial global batch."""

    def __init__(
        self, samples: int, global_batch: int, passes: int, costs: Sequence[Cost], replica: int
    ) -> None:
        def step(total: int, passes: int, split: Sequence[int]) -> Step:
            return Step(total, sum(split[:replica]), spread(split[replica], passes))

        self.shares = shares(global_batch, passes, costs)
        self._full = step(global_batch, passes, self.shares)
        self._full_steps, rest = divmod(samples, global_batch)
        # The partial step's number of passes is rounded up, so that they are no fuller than a full
        # step's.
        fewer = -(-passes * rest // global_batch)
        self._partial = [step(rest, fewer, shares(rest, fewer, costs))] if rest else []
        self.passes = self._full_steps * passes + fewer

    def __iter__(self) -> Iterator[Step]:
        return chain(repeat(self._full, self._full_steps), self._partial)

    def micro_batches(self, order: Sequence[int]) -> Iterator[list[int]]:
        """Yields the sample indices of each pass, taken from the epoch's `order` of samples."""
        start = 0
        for step in self:
            firsts = accumulate(step.sizes, initial=start + step.offset)
            for first, size in zip(firsts, step.sizes, strict=False):
                # Collate functions and models reject an empty batch, so an empty pass gets one
                # filler sample.
                taken = order[first : first + size] if size else [order[start]]
                yield [int(index) for index in taken]
            start += step.total


def shuffled(samples: int, seed: int, epoch: int) -> Sequence[int]:
    """Returns an epoch's order of samples, which is the same on every rank.

    NumPy never changes RandomState's sequence. torch's generator may change between releases, and
    ranks may run different releases.
    """
    generator = np.random.RandomState([*divmod(seed % 2**64, 2**32), epoch % 2**32])
    return generator.permutation(samples).data
