"""What the statistics and the times of dumps add to an 8-byte call, on two CPU ranks.

    python bench/monitoring_cost.py OTHER_PYTHON [--jobs 8]

Monitoring cannot be switched off, so this compares two builds. OTHER_PYTHON is an interpreter that
has the same torch, and a hetccl without monitoring. A job of each build runs at once, and the two
take short turns, so that both meet the same machine. A process's memory layout changes its speed by
a few percent, so the figures are medians over several pairs of jobs. To see the method's own noise,
give this interpreter as the other.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

CALLS = "all-reduce", "async all-reduce", "all-to-all", "send and receive"
TURNS, CALLS_A_TURN = 400, 60


def one_rank(rank: int, folder: str) -> None:
    """Times the call that each line of standard input names."""
    import torch
    import torch.distributed as dist

    cores = sorted(os.sched_getaffinity(0))
    dist.init_process_group("hetccl", f"file://{folder}/store", rank=rank, world_size=2)
    world, tensor, other = dist.group.WORLD, torch.tensor([1, 2 + rank]).int(), torch.empty(2).int()
    dist.all_reduce(tensor)
    assert tensor.tolist() == [2, 5]
    os.sched_setaffinity(0, {cores[rank % len(cores)]})

    def round_trip() -> None:
        for sender in (0, 1):
            (dist.send if sender == rank else dist.recv)(tensor, 1 - rank, world)

    calls: list[Callable[[], object]] = [
        lambda: dist.all_reduce(tensor, group=world),
        lambda: dist.all_reduce(tensor, group=world, async_op=True).wait(),
        lambda: dist.all_to_all_single(other, tensor, group=world),
        round_trip,
    ]
    for line in sys.stdin:
        call = calls[CALLS.index(line.strip())]
        timeit.timeit(call, number=CALLS_A_TURN // 4)
        print(timeit.timeit(call, number=CALLS_A_TURN) / CALLS_A_TURN * 1e6, flush=True)
    dist.destroy_process_group()


@contextmanager
def job(python: str) -> Iterator[Callable[[str], float]]:
    """Starts a job, and yields a function that has it take a turn and returns the microseconds."""
    with ExitStack() as running:
        folder, ranks = running.enter_context(tempfile.TemporaryDirectory()), []
        for rank in range(2):
            settings = {"HETCCL_DEVICE": "cpu", "HETCCL_DOMAIN": "ab"[rank]}
            process = subprocess.Popen(
                [python, os.path.abspath(__file__), "--rank", str(rank), folder],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder,
                env={**os.environ, **settings, "HETCCL_DUMP_DIR": folder},
            )  # fmt: skip
            ranks.append(running.enter_context(process))
        for process in ranks:
            assert process.stdin
            running.callback(process.stdin.close)

        def take_turn(call: str) -> float:
            for process in ranks:
                print(call, file=process.stdin, flush=True)
            return max(float(process.stdout.readline()) for process in ranks if process.stdout)

        yield take_turn


def main() -> None:
    if sys.argv[1:2] == ["--rank"]:
        return one_rank(int(sys.argv[2]), sys.argv[3])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("OTHER_PYTHON")
    parser.add_argument("--jobs", type=int, default=8)
    given = parser.parse_args()
    pairs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for _ in range(given.jobs):
        with job(os.path.abspath(given.OTHER_PYTHON)) as without, job(sys.executable) as with_it:
            for call in CALLS:
                turns = [(without(call), with_it(call)) for _ in range(TURNS)]
                # Other processes only ever slow a turn, so the quicker turns are the truer ones.
                old, new = (
                    statistics.quantiles(each, n=20)[0] for each in zip(*turns, strict=True)
                )
                pairs[call].append((old, new))
    for call, times in pairs.items():
        old, new = map(statistics.median, zip(*times, strict=True))
        costs = sorted(new / old - 1 for old, new in times)
        print(
            f"{call}: {old:.2f} us without, {new:.2f} us with: {statistics.median(costs):+.1%} "
            f"(jobs from {costs[0]:+.1%} to {costs[-1]:+.1%})"
        )


if __name__ == "__main__":
    main()
