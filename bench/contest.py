"""What the benchmarks share that time several groups in turns, in the same processes."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist

T = TypeVar("T")


def hetccl_group(members: list[list[int]] | None = None, **settings: str) -> Any:
    """Under a Gloo world each is a job of its own, and so reads its own settings."""
    everyone = [list(range(dist.get_world_size()))]
    with mock.patch.dict(os.environ, {f"HETCCL_{k.upper()}": v for k, v in settings.items()}):
        return dist.new_subgroups_by_enumeration(members or everyone, backend="hetccl")[0]


def checked_all_reduce(
    group: Any, nbytes: int, device: str = "cpu", tolerance: float = 1e-6
) -> Callable[..., Any]:
    """A call that has been made once, and given the right values."""

    def values(rank: int) -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(rank)
        return 1 + torch.rand(nbytes // 4, generator=generator, device=device)

    tensor = values(dist.get_rank())
    wanted = sum(values(rank).double() for rank in dist.get_process_group_ranks(group))
    dist.all_reduce(tensor, group=group)
    torch.testing.assert_close(tensor.double(), wanted, rtol=tolerance, atol=0)
    return lambda async_op=False: dist.all_reduce(tensor, group=group, async_op=async_op)


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_turns(trials: Mapping[T, Callable[[], float]], rounds: int) -> dict[T, float]:
    """Each trial's median over the rounds, of the greatest figure that a rank returned."""
    figures: dict[T, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            dist.barrier()
            figure = torch.tensor(trial(), dtype=torch.float64)
            dist.all_reduce(figure, dist.ReduceOp.MAX)
            figures[name].append(figure.item())
    return {name: statistics.median(each) for name, each in figures.items()}


def show(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
