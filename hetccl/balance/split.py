"""Divides a step's samples among replicas.

All arithmetic is in integers, so that every rank finds exactly the same split.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import islice, repeat
from typing import NamedTuple


class Cost(NamedTuple):
    """The cost of one pass on one replica: two times in a common unit, and a cap on its samples."""

    fixed: int
    per_sample: int
    cap: int


def shares(total: int, passes: int, costs: Sequence[Cost]) -> list[int]:
    """Returns each replica's number of samples, such that the slowest replica finishes soonest.

    The replicas' caps must have room for `total` samples in `passes` passes.
    """
    # An empty pass still runs on a filler sample, so the first sample of each pass costs nothing.
    if total <= passes * len(costs):
        return spread(total, len(costs))

    def finishing_times(cost: Cost) -> range:
        fixed, step = passes * cost.fixed, cost.per_sample
        return range(fixed + (passes + 1) * step, fixed + passes * cost.cap * step + 1, step)

    offers = (zip(finishing_times(cost), repeat(replica)) for replica, cost in enumerate(costs))
    soonest = islice(heapq.merge(*offers), total - passes * len(costs))
    extra = Counter(replica for _, replica in soonest)
    return [passes + extra[replica] for replica in range(len(costs))]


def spread(total: int, parts: int) -> list[int]:
    """Splits `total` into nearly equal parts.

    Larger parts come first, so that replicas in lockstep run their longer passes at the same time.
    """
    each, left_over = divmod(total, parts)
    return [each + (part < left_over) for part in range(parts)]
