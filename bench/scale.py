"""How the cost of planning, simulating and starting a job grows with the number of ranks.

    python bench/scale.py

Connections are the connected sockets that a rank holds after start-up and one all-reduce, so a link
over shared memory counts too. Requests are the rank's calls to torch's store up to that point.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import torch.distributed as dist
from contest import checked_all_reduce

from hetccl.cli.bench.turns import seconds_of
from hetccl.cli.forecast.blueprint import blueprint
from hetccl.cluster.description import Description
from hetccl.planner import plan
from hetccl.planner.call import Call, Kind

_REQUESTS = "set", "get", "add", "check", "compare_set", "multi_get", "wait", "delete_key"


def cluster(folder: str, ranks: int) -> Path:
    path, lines = Path(folder, f"{ranks}.yaml"), ["version: 1", "domains:"]
    for index, vendor in enumerate(("nvidia", "amd", "ascend", "nvidia")):
        where = f"hosts: 'd{index}-[1-{ranks // 32}]', ranks_per_host: 8"
        lines.append(
            f"  d{index}: {{vendor: {vendor}, {where}, nics: {{count: 8, bandwidth: 400Gb/s}}}}"
        )
    path.write_text("\n".join(lines))
    return path


def planning(folder: str) -> None:
    topology = blueprint(Description(cluster(folder, 4096))).topology
    cases: list[tuple[Kind, int, str | None, int | None]] = [
        ("all_reduce", 1, "sum", None),
        ("all_reduce", 1 << 28, "sum", None),
        ("all_reduce", 1_000_000_007, "avg", None),
        ("reduce_scatter", 1 << 16, "avg", None),
        ("all_gather", 1 << 16, None, None),
        ("broadcast", 1 << 28, None, 0),
    ]
    for kind, count, op, root in cases:
        call = Call(kind, count, "float32", 4, op, root)
        times = [seconds_of(partial(plan, topology, call, rank)) for rank in range(5, 4096, 500)]
        print(
            f"4,096 ranks, a plan for {call.signature()}: {statistics.median(times) * 1e3:.0f} ms"
        )
    line = [sys.executable, "-m", "hetccl", "simulate", str(cluster(folder, 16384))]
    seconds = seconds_of(partial(subprocess.run, line, check=True, capture_output=True))
    print(f"16,384 ranks, the whole of `hetccl simulate`: {seconds:.1f} s")


def one_rank(rank: int, size: int, domains: int, port: int, results: SimpleQueue[Any]) -> None:
    os.environ.update(HETCCL_DEVICE="cpu", HETCCL_DOMAIN=str(rank * domains // size))
    requests = []

    def counted(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: (requests.append(1), method(*given))[1]  # type: ignore[func-returns-value]

    for name in _REQUESTS:
        setattr(dist.Store, name, counted(getattr(dist.Store, name)))
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("hetccl", store=store, rank=rank, world_size=size)
    checked_all_reduce(dist.group.WORLD, 1 << 20)
    links = {os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()}
    # Two of the sockets are listeners, and not connections.
    results.put((sum("socket:" in link for link in links) - 2, len(requests)))
    time.sleep(2)
    dist.destroy_process_group()


def starting(size: int, domains: int) -> list[int]:
    context = get_context("forkserver")
    context.set_forkserver_preload(["hetccl.c10d.creation"])
    store, results = (
        dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False),
        context.SimpleQueue(),
    )
    ranks = [
        context.Process(target=one_rank, args=(r, size, domains, store.port, results))
        for r in range(size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        sys.exit("a rank failed")
    return list(map(max, zip(*(results.get() for _ in ranks), strict=True)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        planning(folder)
    for domains in (1, 2, 4):
        few, many = starting(4, domains), starting(40, domains)
        for what, at_4, at_40 in zip(("connections", "store requests"), few, many, strict=True):
            print(f"{domains} domains, the most {what} of a rank: {at_4} at 4 ranks, {at_40} at 40")


if __name__ == "__main__":
    main()
