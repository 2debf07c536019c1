"""How long TCP links stall at a network fault, and how fast they are afterwards. Needs root.

    python bench/healing.py

Two network namespaces are joined by two rails, each shaped to 1 Gb/s. A rank on each all-reduces
16 MiB again and again, and checks every element. A stall is the longest call of a phase, less the
usual time of a call.
"""

from __future__ import annotations

import itertools
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from network import GIGABIT, command, network

from hetccl.cli.bench.turns import show

COUNT = 4 << 20
RAMP = torch.arange(COUNT, dtype=torch.int32)
# The times of the long calls, and of each together with the short call that follows it.
Times = tuple[list[float], list[float]]


def calls_during(seconds: float, fault: Callable[[], object] = lambda: None) -> Times:
    """Times calls for `seconds`. Rank 0 begins the fault in the first call."""
    times, rounds, end = list[float](), list[float](), time.monotonic() + seconds
    causer = threading.Timer(0.03, fault if dist.get_rank() == 0 else lambda: None)
    causer.start()
    for salt in itertools.count():
        tensor = RAMP * (dist.get_rank() + 1) + salt
        start = time.monotonic()
        dist.all_reduce(tensor)
        times.append(time.monotonic() - start)
        assert tensor.equal(3 * RAMP + 2 * salt)
        dist.all_reduce(is_over := torch.tensor([time.monotonic() > end]))
        rounds.append(time.monotonic() - start)
        if is_over:
            break
    causer.join()
    return times, rounds


def report(phase: str, rails: int, measured: Times) -> None:
    times, rounds = measured
    share = 32 * COUNT / statistics.median(times[len(times) // 2 :]) / (rails * GIGABIT)
    stall = max(rounds) - statistics.median(rounds)
    show(f"{phase:28}stall {stall:5.2f} s, then {share:4.0%} of {rails} Gb/s")


def reset_again_and_again(times: int) -> None:
    for _ in range(times):
        command("ss -Kt")
        time.sleep(0.5)


def measure() -> None:
    dist.init_process_group("hetccl")
    calls_during(0.5)
    report("healthy", 2, calls_during(2))
    report("20 resets of every socket", 2, calls_during(12, partial(reset_again_and_again, 20)))
    for rail in ("rail0", "rail1"):
        for state, rails in (("down", 1), ("up", 2)):
            change = partial(command, f"ip link set {rail} {state}")
            report(f"{rail} {state}", rails, calls_during(6, change))
    dist.destroy_process_group()


def main() -> int:
    if "RANK" in os.environ:
        measure()
        return 0
    with network(2) as made:
        made.rails(GIGABIT, GIGABIT)
        settings = [{"HETCCL_SOCKET_IFNAME": "rail", "HETCCL_DOMAIN": name} for name in "ab"]
        return made.launch([__file__], list(enumerate(settings)))


if __name__ == "__main__":
    sys.exit(main())
