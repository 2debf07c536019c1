"""What it costs to check that ranks' calls match, for an 8-byte all-reduce on two CPU ranks.

    torchrun --standalone --nproc-per-node 2 bench/check_cost.py

On hetccl's own links the cost is too small to time directly, so its two parts are added up: the
caller's recording of the call, and all the CPU time of the control thread, which compares calls.
With HETCCL_LIBRARY=gloo, calls with and without the check that precedes Gloo are timed in turns.
"""

from __future__ import annotations

import os
import statistics
import threading
import time
import timeit
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from hetccl.executor.libraries import Libraries


def seconds_a_call(calls: int) -> float:
    tensor = torch.zeros(2)
    dist.barrier()
    return timeit.timeit(lambda: dist.all_reduce(tensor), number=calls) / calls


def on_channels() -> tuple[float, float]:
    """The seconds that a call takes on hetccl's links, and the seconds that checking it takes."""
    (control,) = [thread for thread in threading.enumerate() if thread.name == "hetccl-control"]
    clock, calls = time.pthread_getcpuclockid(control.ident or 0), 500_000
    start = time.clock_gettime(clock)
    call = seconds_a_call(calls)
    comparing = (time.clock_gettime(clock) - start) / calls
    return call, comparing + timeit.timeit("note('')", "note = [].append", number=calls) / calls


def on_gloo() -> tuple[float, float]:
    """The seconds that a call takes on Gloo, and the seconds that checking it takes."""

    def skipped(*_: Any) -> None: ...

    checked, differences = [], []
    for _ in range(101):
        checked.append(seconds_a_call(100))
        with mock.patch.object(Libraries, "agree", skipped):
            differences.append(checked[-1] - seconds_a_call(100))
    return statistics.median(checked), statistics.median(differences)


def main() -> None:
    os.environ["HETCCL_DEVICE"] = "cpu"
    dist.init_process_group("hetccl")
    seconds_a_call(100)
    call, check = on_gloo() if os.environ.get("HETCCL_LIBRARY") == "gloo" else on_channels()
    share = f"{check * 1e6:.2f} us of {call * 1e6:.1f} us, {check / call:.1%}"
    print(f"rank {dist.get_rank()}: {share}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
