"""DualPath's scheduling rules, as pure functions. Ties go to the first engine.

Requests are given by their lengths in tokens, oldest first. A result that is shorter than its
input leaves the rest waiting.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

__all__ = [
    "Engine", "balanced_ratios", "choose_path", "fill_batch", "place_decode", "place_in_groups",
    "place_prefill",
]  # fmt: skip

# How far past the mean an engine's tokens may go while requests are still spread by their number.
_SLACK = 1.05


class Engine(NamedTuple):
    """All but `requests` are in tokens."""

    tokens: int = 0
    requests: int = 0
    read_queue: int = 0
    room: float = math.inf


def place_prefill(
    lengths: Sequence[int], engines: Sequence[Engine], *, short_queue: int, most_tokens: int
) -> list[int]:
    """The least loaded that is not overloaded; first among those whose storage may run dry."""
    loads, placed = [engine.tokens for engine in engines], list[int]()
    for length in lengths:
        able = [index for index, load in enumerate(loads) if load <= most_tokens]
        if not able:
            break
        chosen = min(able, key=lambda n: (engines[n].read_queue > short_queue, loads[n]))
        loads[chosen] += length
        placed.append(chosen)
    return placed


def place_in_groups(lengths: Sequence[int], groups: Sequence[Sequence[Engine]]) -> list[int]:
    """The group of decode engines with the fewest tokens."""
    loads, placed = [sum(engine.tokens for engine in group) for group in groups], list[int]()
    for length in lengths if groups else ():
        placed.append(loads.index(min(loads)))
        loads[placed[-1]] += length
    return placed


def place_decode(lengths: Sequence[int], engines: Sequence[Engine]) -> list[int]:
    """Within a group: evens out the engines' requests, while their tokens stay near the mean."""
    state, placed = list(engines), list[int]()
    free, coming = sum(engine.room for engine in engines), 0
    for length in lengths:
        if coming + length > free:
            break
        coming += length
    bound = _SLACK * (coming + sum(engine.tokens for engine in engines)) / max(len(engines), 1)
    for length in lengths:
        able = [index for index, engine in enumerate(state) if engine.room >= length]
        if not able:
            break
        if light := [index for index in able if state[index].tokens + length <= bound]:
            chosen = min(light, key=lambda index: state[index].requests)
        else:
            chosen = min(able, key=lambda index: state[index].tokens)
        tokens, requests, read_queue, room = state[chosen]
        state[chosen] = Engine(tokens + length, requests + 1, read_queue, room - length)
        placed.append(chosen)
    return placed


def choose_path(prefill_queue: int, decode_queue: int) -> Literal["prefill", "decode"]:
    return "decode" if decode_queue < prefill_queue else "prefill"


def fill_batch(
    waiting: Sequence[tuple[int, int]], seconds: Callable[[int, int], float], quota: float = 0.3
) -> list[int]:
    """How many tokens each request computes in the next batch. Only the last may be cut short.

    A request is its cached and its new tokens, and `seconds` predicts its time from those two.
    """
    batch: list[int] = []
    for cached, new in waiting:
        count = bisect_right(range(1, new + 1), quota, key=partial(seconds, cached))
        if count < new:
            # A batch is never empty, or a request that is over the quota would wait for ever.
            return [*batch, max(count, 1)] if count or not batch else batch
        batch.append(new)
        quota -= seconds(cached, new)
    return batch


def balanced_ratios(gpus: int, nic: float, storage: float, memory: float) -> tuple[float, float]:
    """The least and most prefill nodes to a decode node at which only storage is a bottleneck.

    A node has `gpus` compute NICs of bandwidth `nic`; `storage` and `memory` are the node's.
    """
    share = storage / nic
    if not 0 < share < gpus:
        raise ValueError(f"storage={storage:g} must be above 0 and below the NICs' {gpus * nic:g}")
    most = (gpus - 2 * share) / share, (gpus - share) / (2 * share), (memory / storage - 3) / 2
    return share / (gpus - share), min(most)
