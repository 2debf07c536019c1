"""The scheduling rules of DualPath (arXiv 2602.21548), as pure functions.

The `place_*` functions take the requests' lengths in tokens, oldest first, and return the index
chosen for each request. Ties go to the lowest index. If the result is shorter than the input, the
remaining requests must wait.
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

# Decode engines are balanced by their number of requests while their tokens stay within this
# multiple of the mean.
_SLACK = 1.05


class Engine(NamedTuple):
    """The load of one prefill or decode engine. Every field but `requests` is in tokens.

    `read_queue` is what the engine has yet to read from storage, and `room` is its free capacity.
    """

    tokens: int = 0
    requests: int = 0
    read_queue: int = 0
    room: float = math.inf


def place_prefill(
    lengths: Sequence[int], engines: Sequence[Engine], *, short_queue: int, most_tokens: int
) -> list[int]:
    """Gives each request to the least loaded prefill engine that has at most `most_tokens`.

    Engines whose read queue is at most `short_queue` are preferred, since their storage links are
    about to go idle.
    """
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
    """Gives each request to the group of decode engines that has the fewest tokens."""
    loads, placed = [sum(engine.tokens for engine in group) for group in groups], list[int]()
    for length in lengths if groups else ():
        placed.append(loads.index(min(loads)))
        loads[placed[-1]] += length
    return placed


def place_decode(lengths: Sequence[int], engines: Sequence[Engine]) -> list[int]:
    """Gives each request to a decode engine of one group that has room for the request.

    Among engines whose tokens would stay near the mean, the engine with the fewest requests wins.
    If there is no such engine, the engine with the fewest tokens wins.
    """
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
    """Chooses the side with the shorter read queue to read the store. Prefill wins a tie."""
    return "decode" if decode_queue < prefill_queue else "prefill"


def fill_batch(
    waiting: Sequence[tuple[int, int]], seconds: Callable[[int, int], float], quota: float = 0.3
) -> list[int]:
    """Returns how many tokens each request computes in the next batch of `quota` seconds.

    `waiting` has each request's numbers of cached and new tokens, from which `seconds` predicts the
    request's time. Only the last request in the batch may be cut short.
    """
    batch: list[int] = []
    for cached, new in waiting:
        count = bisect_right(range(1, new + 1), quota, key=partial(seconds, cached))
        if count < new:
            # The batch takes at least one token. Otherwise a request whose first token exceeds the
            # quota would wait for ever.
            return [*batch, max(count, 1)] if count or not batch else batch
        batch.append(new)
        quota -= seconds(cached, new)
    return batch


def balanced_ratios(gpus: int, nic: float, storage: float, memory: float) -> tuple[float, float]:
    """Returns the range of prefill-to-decode node ratios in which only storage is a bottleneck.

    A node has `gpus` compute NICs, each of bandwidth `nic`. `storage` and `memory` are the whole
    node's bandwidths.
    """
    share = storage / nic
    if not 0 < share < gpus:
        raise ValueError(f"storage={storage:g} must be above 0 and below the NICs' {gpus * nic:g}")
    most = (gpus - 2 * share) / share, (gpus - share) / (2 * share), (memory / storage - 3) / 2
    return share / (gpus - share), min(most)
