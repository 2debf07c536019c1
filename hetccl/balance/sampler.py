"""A batch sampler that gives faster ranks more samples, and weights their losses to match."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import islice
from typing import Any, SupportsFloat

import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Sampler

from ..c10d.gathering import gather_checked
from .arguments import integer
from .schedule import Schedule, shuffled
from .speed import Speed
from .split import Cost
from .weighting import Passes, weighted_passes

_TICKS_PER_SECOND = 10**15


class BalancedBatchSampler(Sampler[list[int]]):
    """Splits each global batch so that the slowest rank finishes as soon as it can.

    Every rank of `group` must construct the sampler. Give it to a DataLoader as `batch_sampler`,
    and train through `steps`. The global batches depend on the seed and the epoch, and never
    on the split.

    Args:
        dataset: Only its length is used.
        global_batch_size: Samples in one optimiser step, over all ranks and passes.
        speed: This rank's speed, usually the result of `measure`.
        max_batch_size: The most samples that this rank can take in one pass (default: no limit).
        accumulation: Forward and backward passes in one optimiser step, on every rank.
        shuffle: Whether each epoch has a new order; see `set_epoch`.
        seed: The seed of the shuffle.
        drop_last: Whether to leave out a last global batch that is not full.
        replica: Under tensor parallelism, this rank's data-parallel coordinate. Ranks with the
            same coordinate get the same samples (default: the rank in `group`).
        group: All the ranks that train the model (default: the world).
    """

    def __init__(
        self,
        dataset: Sized,
        global_batch_size: int,
        speed: Speed,
        *,
        max_batch_size: int | None = None,
        accumulation: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        replica: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        def offer() -> tuple[int, Cost]:
            total = integer("global_batch_size", global_batch_size)
            cap = total if max_batch_size is None else integer("max_batch_size", max_batch_size)
            own = dist.get_rank(group) if replica is None else integer("replica", replica, 0)
            return own, _cost(speed, cap)

        def settings() -> dict[str, object]:
            return {
                "the dataset's length": len(dataset),
                "global_batch_size": int(global_batch_size),
                "accumulation": integer("accumulation", accumulation),
                "shuffle": bool(shuffle),
                "seed": operator.index(seed),
                "drop_last": bool(drop_last),
            }

        offers = gather_checked(offer, group, settings)
        members: dict[int, list[int]] = {}
        for rank, (index, _) in offers.items():
            members.setdefault(index, []).append(rank)
        if sorted(members) != list(range(len(members))):
            given = {rank: index for rank, (index, _) in offers.items()}
            raise ValueError(f"the ranks' replicas are {given}; number them from 0, with no gap")
        costs = [_slowest(offers[rank][1] for rank in members[i]) for i in range(len(members))]
        total, passes = int(global_batch_size), int(accumulation)
        _check_fit(total, passes, [cost.cap for cost in costs])

        self._samples, self._shuffle, self._seed = len(dataset), shuffle, int(seed)
        self._epoch, self._group = 0, group
        self._first_ranks = [ranks[0] for ranks in members.values()]
        used = self._samples - self._samples % total if drop_last else self._samples
        self._schedule = Schedule(used, total, passes, costs, offers[dist.get_rank()][0])

    @property
    def shares(self) -> tuple[int, ...]:
        """Each replica's samples in a full global batch."""
        return tuple(self._schedule.shares)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next iteration, as in DistributedSampler."""
        self._epoch = epoch

    def __len__(self) -> int:
        """The number of micro-batches in an epoch, which is the same on every rank."""
        return self._schedule.passes

    def __iter__(self) -> Iterator[list[int]]:
        """Yields each pass's indices. An empty pass gets a filler sample with a weight of zero."""
        if self._shuffle:
            return self._schedule.micro_batches(shuffled(self._samples, self._seed, self._epoch))
        return self._schedule.micro_batches(range(self._samples))

    def steps(
        self,
        loader: DataLoader[Any],
        model: nn.Module | None = None,
        *,
        count: Callable[[Any], SupportsFloat] | None = None,
    ) -> Iterator[Passes]:
        """Returns one epoch's optimiser steps, each an iterator of `(batch, weigh)` pairs.

        Every rank must call it. `weigh` scales a batch's mean loss, so that averaging the ranks'
        gradients gives the gradient of the mean loss over the global batch::

            for step in sampler.steps(loader, model):
                for (inputs, targets), weigh in step:
                    weigh(criterion(model(inputs), targets)).backward()
                optimizer.step()
                optimizer.zero_grad()

        Args:
            loader: A DataLoader with this sampler as its `batch_sampler`.
            model: If given, DDP and HSDP all-reduce only in a step's last pass.
            count: Returns the number of terms that a batch's loss averages, such as the batch's
                labelled tokens (default: its number of samples).
        """

        def check() -> None:
            if getattr(loader, "batch_sampler", None) is not self:
                raise ValueError("the loader has another sampler; pass this as its batch_sampler")
            if not getattr(loader, "in_order", True):
                raise ValueError("in_order=False would mix up the steps; make the loader without")
            if not isinstance(model, nn.Module | None):
                raise ValueError(f"model is a {type(model).__name__}; give the module, or None")

        def settings() -> dict[str, object]:
            return {"the epoch": integer("the epoch", self._epoch, 0), "count": count and "given"}

        gather_checked(check, self._group, settings)
        return self._steps(iter(loader), model, count)

    def _steps(
        self,
        loaded: Iterator[Any],
        model: nn.Module | None,
        count: Callable[[Any], SupportsFloat] | None,
    ) -> Iterator[Passes]:
        for step in self._schedule:
            batches = list(islice(loaded, len(step.sizes)))
            counts: Sequence[float] = step.sizes
            total: float = step.total
            if count is not None:
                everyone = gather_checked(partial(_counts, count, batches, step.sizes), self._group)
                counts = everyone[dist.get_rank()]
                total = math.fsum(each for rank in self._first_ranks for each in everyone[rank])
            yield weighted_passes(batches, counts, total, len(self._first_ranks), model)
        # Exhaust the loader's iterator, since that stops its worker processes.
        next(loaded, None)


def _cost(speed: Speed, cap: int) -> Cost:
    if not isinstance(speed, Speed):
        raise ValueError(f"speed is {speed!r}; give measure's result, or Speed(samples_per_second)")
    if not (0 < speed.samples_per_second < math.inf and 0 <= speed.fixed_seconds < math.inf):
        raise ValueError(f"speed is {speed}; give a finite rate above 0, and seconds of 0 or more")
    per_sample = max(1, round(_TICKS_PER_SECOND / float(speed.samples_per_second)))
    return Cost(round(_TICKS_PER_SECOND * float(speed.fixed_seconds)), per_sample, cap)


def _slowest(costs: Iterable[Cost]) -> Cost:
    """Returns the cost of a replica, whose ranks run in lockstep at the pace of the slowest."""
    fixed, per_sample, caps = zip(*costs, strict=True)
    return Cost(max(fixed), max(per_sample), min(caps))


def _check_fit(total: int, passes: int, caps: list[int]) -> None:
    if total > passes * sum(caps):
        raise ValueError(
            f"global_batch_size is {total}, but max_batch_size is {caps} by replica, which with "
            f"accumulation={passes} holds {passes * sum(caps)}; use accumulation="
            f"{math.ceil(total / sum(caps))} or more, or a smaller global batch"
        )
    if passes > total:
        raise ValueError(
            f"accumulation is {passes}, so a global batch of {total} would leave whole passes "
            f"empty; use accumulation={total} or less"
        )


def _counts(
    count: Callable[[Any], SupportsFloat], batches: Sequence[Any], sizes: Sequence[int]
) -> list[float]:
    """Returns the number of loss terms in each pass, which is 0 for a filler sample."""
    pairs = zip(batches, sizes, strict=True)
    counts = [float(count(batch)) if size else 0.0 for batch, size in pairs]
    if not all(0 <= each < math.inf for each in counts):
        raise ValueError(f"count gave {counts}; it must return a finite number of 0 or more")
    return counts
