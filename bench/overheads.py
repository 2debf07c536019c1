"""What a CPU rank spends beyond moving data: on 8-byte calls, when idle, and in a long wait.

    torchrun --standalone --nproc-per-node 2 bench/overheads.py [--short-calls-only]

The empty backend is a Python process group whose all-reduce does nothing, so its time is torch's.
Every call names its group, since looking up the default one is a cost of torch's too.
"""

from __future__ import annotations

import itertools
import os
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

WAIT_SECONDS = 5
# The old names warn from torch 2.13, which takes longer than the call.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Empty(dist.ProcessGroup):
    def allreduce(self, tensors: Any, opts: Any) -> None:  # type: ignore[override]
        return None


def all_to_all_with(splits: list[tuple[int, int]]) -> Callable[[], None]:
    """Each call takes the next of `splits`: the bytes that rank 0 sends, and that rank 1 does."""
    rank, world, data = dist.get_rank(), dist.group.WORLD, torch.arange(128, dtype=torch.uint8)

    def arguments(crossing: tuple[int, int]) -> tuple[Any, ...]:
        sends, receives = [crossing[rank]] * 2, [crossing[1 - rank]] * 2
        sends[rank] = receives[rank] = 4
        return torch.empty_like(data[: sum(receives)]), data[: sum(sends)], receives, sends, world

    calls = itertools.cycle(map(arguments, splits))
    return lambda: dist.all_to_all_single(*next(calls))


def short_calls() -> list[str]:
    dist.Backend.register_backend("empty", lambda _, *place: Empty(*place[:2]), devices=["cpu"])
    world, empty = dist.group.WORLD, dist.new_group(backend="empty")
    tensor = torch.tensor([1.0, 2.0]) + dist.get_rank()
    part, other = tensor[:1].clone(), torch.empty(2)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [3, 5]
    calls: dict[str, Callable[[], object]] = {
        "all-reduce": lambda: dist.all_reduce(tensor, group=world),
        "the same on an empty backend": lambda: dist.all_reduce(tensor, group=empty),
        "async all-reduce with its wait": lambda: dist.all_reduce(
            tensor, group=world, async_op=True
        ).wait(),
        "all-gather": lambda: all_gather(other, part, group=world),
        "reduce-scatter": lambda: reduce_scatter(part, other, group=world),
        "all-to-all": lambda: dist.all_to_all_single(other, tensor, group=world),
        "all-to-all, the same splits": all_to_all_with([(4, 4)]),
        # More kinds of call than any cache holds.
        "all-to-all, changing splits": all_to_all_with(
            [*itertools.product(range(1, 46), range(1, 46))]
        ),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    # Short turns, so that a pause of the machine spoils few of them.
    for _ in range(201):
        for name, call in calls.items():
            dist.barrier()
            times[name].append(timeit.timeit(call, number=100) / 100 * 1e6)
    medians = {name: statistics.median(each) for name, each in times.items()}
    return [
        f"{name}: {us:.2f} us, {us / medians['all-reduce']:.2f}x" for name, us in medians.items()
    ]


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
    lines = short_calls()
    if "--short-calls-only" not in sys.argv:
        lines += [f"{name}: {share_of_a_core(wait)}" for name, wait in waits.items()]
    if rank == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
