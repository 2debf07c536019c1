"""Divides a step's samples among replicas. Only integers, so every rank finds the same split."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import islice, repeat
from typing import NamedTuple


class Cost(NamedTuple):
    """One pass of one replica: its times, in any one unit, and the most samples that it holds."""

    fixed: int
    per_sample: int
    cap: int


def shares(total: int, passes: int, costs: Sequence[Cost]) -> list[int]:
    """The samples for each replica that let the last one finish soonest. The caps must suffice."""
    # A pass with no sample still runs, on a stand-in, so its first sample costs nothing.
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
    """Larger parts first, so that replicas which run in lockstep have their long passes at once."""
    each, left_over = divmod(total, parts)
    return [each + (part < left_over) for part in range(parts)]
