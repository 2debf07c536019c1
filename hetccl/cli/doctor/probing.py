"""Times and verifies the links of a running job, one pair of ranks at a time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ... import stats as stats_of

Pair = tuple[int, int]

_TRANSFERS, _CROSSINGS = 3, 30


class Measure(NamedTuple):
    """The result of testing one direction of a link. `via` names the transport or the library."""

    sender: int
    receiver: int
    via: str
    bandwidth: float
    latency: float
    problem: str = ""


def rounds(pairs: Iterable[Pair], hosts: Sequence[str]) -> list[list[Pair]]:
    """Schedules pairs in rounds. No host is in two pairs of a round, so pairs never share a NIC."""
    found: list[list[Pair]] = []
    taken: dict[str, int] = dict.fromkeys(hosts, 0)  # bit r is set if the host is busy in round r
    for one, other in pairs:
        busy = taken[hosts[one]] | taken[hosts[other]]
        free = (~busy & (busy + 1)).bit_length() - 1
        found += [[]] * (free == len(found))
        found[free].append((one, other))
        for rank in (one, other):
            taken[hosts[rank]] |= 1 << free
    return found


def measure(pair: Pair, nbytes: int) -> Measure:
    """Tests a link.

    Both ranks call this, and each gets the result for the data that it received.
    """
    rank = dist.get_rank()
    peer = sum(pair) - rank
    try:
        group = dist.new_group(list(pair), use_local_synchronization=True)
        try:
            return _measure(group, pair, rank, peer, nbytes)
        finally:
            dist.destroy_process_group(group)
    except (RuntimeError, ValueError) as error:
        return Measure(peer, rank, "", 0, 0, str(error))


def _measure(group: dist.ProcessGroup, pair: Pair, rank: int, peer: int, nbytes: int) -> Measure:
    device = torch.device(stats_of(group)["device"])
    token = torch.zeros(1, dtype=torch.int32, device=device)

    def meet() -> None:
        dist.all_reduce(token, group=group)
        token.item()

    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        meet()
        return time.perf_counter() - start

    def transfers(sender: int) -> Iterator[tuple[float, int]]:
        for turn in range(1 + _TRANSFERS):
            seeded = torch.Generator().manual_seed(sender * (1 + _TRANSFERS) + turn)
            words = torch.randint(1 << 31, (-(-nbytes // 4),), generator=seeded, dtype=torch.int32)
            wanted = words.to(device)
            tensor = wanted.clone() if rank == sender else ~wanted
            meet()
            seconds = timed(lambda: dist.broadcast(tensor, sender, group))  # noqa: B023
            yield seconds, int((tensor != wanted).sum())

    results = {sender: list(transfers(sender)) for sender in pair}[peer]
    # Take the lower quartile, to leave out the calls that had to wake the peer.
    crossing = statistics.quantiles([timed(lambda: None) for _ in range(_CROSSINGS)], n=4)[0]
    wrong, stats = sum(count for _, count in results), stats_of(group)
    via = stats["links"].get(peer) or stats["domains"][stats["domain"]]["library"]
    problem = f"{wrong} words arrived wrong; check the cable, the NIC and the memory" * bool(wrong)
    return Measure(peer, rank, via, nbytes / min(s for s, _ in results[1:]), crossing, problem)
