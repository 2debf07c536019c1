"""What a CPU rank spends beyond moving data: on a small call, when idle, and in a long wait.

    torchrun --standalone --nproc-per-node 2 bench/overheads.py

The empty backend is a Python process group whose all-reduce does nothing, so its time is torch's.
"""

from __future__ import annotations

import os
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

WAIT_SECONDS = 5


class Empty(dist.ProcessGroup):
    def allreduce(self, tensors: Any, opts: Any) -> None:  # type: ignore[override]
        return None


def small_call() -> str:
    dist.Backend.register_backend("empty", lambda _, *place: Empty(*place[:2]), devices=["cpu"])
    groups = {"hetccl": dist.group.WORLD, "empty": dist.new_group(backend="empty")}
    tensor = torch.tensor([1.0, 2.0]) + dist.get_rank()
    dist.all_reduce(tensor)
    assert tensor.tolist() == [3, 5]
    times: dict[str, list[float]] = {name: [] for name in groups}
    for _ in range(51):
        for name, group in groups.items():
            dist.barrier()
            call = partial(dist.all_reduce, tensor, group=group)
            times[name].append(timeit.timeit(call, number=2000) / 2000 * 1e6)
    ours, empty = (statistics.median(times[name]) for name in groups)
    return f"8 B: {ours:.2f} us, and {empty:.2f} us on an empty backend: {ours - empty:.2f} us more"


def share_of_a_core(wait: Callable[[], object]) -> str:
    dist.barrier()
    start, used = time.monotonic(), time.process_time()
    if dist.get_rank() == 1:
        time.sleep(WAIT_SECONDS)
    wait()
    return f"{(time.process_time() - used) / (time.monotonic() - start):.2%} of a core"


def main() -> None:
    rank = int(os.environ["RANK"])
    os.environ.update(HETCCL_DEVICE="cpu", HETCCL_DOMAIN="ab"[rank])
    dist.init_process_group("hetccl")
    tensor = torch.zeros(2)
    waits: dict[str, Callable[[], object]] = {
        "idle": lambda: time.sleep(WAIT_SECONDS * (rank == 0)),
        "waiting in a collective": lambda: dist.all_reduce(tensor),
        "waiting for an async one": lambda: dist.all_reduce(tensor, async_op=True).wait(),
        "waiting in recv": lambda: dist.send(tensor, 0) if rank else dist.recv(tensor, 1),
    }
    lines = [small_call(), *(f"{name}: {share_of_a_core(wait)}" for name, wait in waits.items())]
    if rank == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
