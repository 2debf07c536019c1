"""Training with the balanced sampler."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from hetccl.balance import BalancedBatchSampler, Speed
from support.scenarios.balancing.reference import ADAM, SGD, matches_one_process, network, sharded


def under_ddp(rank):
    def wrapped():
        return DistributedDataParallel(network(), gradient_as_bucket_view=True)

    matches_one_process(wrapped(), SGD, False, epochs=2, workers=int(rank == 0))
    matches_one_process(wrapped(), ADAM, True, accumulation=2)
    model, reductions = wrapped(), []

    def counting_hook(_, bucket):
        reductions.append(bucket.index())
        work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, counting_hook)
    matches_one_process(model, SGD, True, accumulation=3, max_batch_size=1 + rank % 2 * 2)
    assert reductions == [0, 0, 0]


def under_fsdp2(rank):
    matches_one_process(sharded(network()), SGD, False, accumulation=2, max_batch_size=3)
    # Some passes of the full steps have no sample either.
    matches_one_process(sharded(network()), SGD, True, accumulation=6)


def what_each_rank_is_given(rank):
    size = dist.get_world_size()
    sampler = BalancedBatchSampler(range(100), 8 * size - 4, Speed(1 if rank == 1 else 2))
    assert sampler.shares == tuple(4 if each == 1 else 8 for each in range(size))
    first = list(sampler)
    everyone = [None] * size
    dist.all_gather_object(everyone, [index for batch in first for index in batch])
    assert sorted(itertools.chain(*everyone)) == list(range(100))
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first
    assert list(BalancedBatchSampler(range(100), 28, Speed(1), seed=-1)) != first

    in_order = BalancedBatchSampler(
        range(2 * size + 1), size, Speed(1), shuffle=False, drop_last=True
    )
    assert list(in_order) == [[rank], [size + rank]]
    assert len(in_order) == 2
    assert not list(BalancedBatchSampler([], 4, Speed(1)))

    pair = dist.new_group([1, 2])
    if rank in (1, 2):
        sampler = BalancedBatchSampler(range(6), 6, Speed(rank), shuffle=False, group=pair)
        ((batch, weigh),) = next(
            sampler.steps(DataLoader(range(6), batch_sampler=sampler), count=len)
        )
        assert batch.tolist() == ([0, 1] if rank == 1 else [2, 3, 4, 5])
        assert weigh(torch.tensor(3.0)).item() == pytest.approx(2 * rank)
    else:
        with pytest.raises(ValueError, match=f"rank {rank} is not in the group"):
            BalancedBatchSampler(range(6), 6, Speed(1), group=pair)


def a_bad_sampler_on_one_rank_raises_on_all(rank):
    good = {"dataset": range(50), "global_batch_size": 20, "speed": Speed(1)}
    for bad, pattern in [
        ({"speed": Speed(math.nan)}, "rank 1: speed is .*nan.*; give a finite rate"),
        ({"speed": 3.0}, "rank 1: speed is 3.0; give measure's result"),
        ({"max_batch_size": 0}, "rank 1: max_batch_size is 0; give an integer of at least 1"),
        ({"accumulation": 1.5}, "rank 1: accumulation is 1.5"),
        ({"dataset": iter(())}, r"rank 1: TypeError.*len\(\)"),
        ({"dataset": range(49)}, "length is 50 on rank 0, but 49 on rank 1"),
        ({"seed": 1}, "seed is 0 on rank 0, but 1 on rank 1"),
        ({"replica": 9}, "replicas are {0: 0, 1: 9, .*no gap"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            BalancedBatchSampler(**{**good, **(bad if rank == 1 else {})})
    with pytest.raises(
        ValueError, match=r"is 20, .* \[1, 2, 3, 4\] .* holds 10; use accumulation=2"
    ):
        BalancedBatchSampler(**good, max_batch_size=rank + 1)
    with pytest.raises(ValueError, match="use accumulation=20 or less"):
        BalancedBatchSampler(**good, accumulation=21)

    sampler = BalancedBatchSampler(**good)
    loader = DataLoader(range(50), batch_sampler=sampler)
    with pytest.raises(ValueError, match="rank 1: the loader has another sampler"):
        sampler.steps(DataLoader(range(50)) if rank == 1 else loader)
    with pytest.raises(ValueError, match="rank 1: in_order=False"):
        sampler.steps(DataLoader(range(50), batch_sampler=sampler, in_order=rank != 1))
    with pytest.raises(ValueError, match="count is None on rank 0, but given on rank 1"):
        sampler.steps(loader, count=len if rank == 1 else None)
    with pytest.raises(ValueError, match=r"rank 2: count gave \[-1.0\]"):
        next(sampler.steps(loader, count=lambda _: -1 if rank == 2 else 1))
    ((_, weigh),) = next(sampler.steps(loader, count=lambda _: 0))
    assert weigh(torch.tensor(math.nan)).item() == 0
    sampler.set_epoch(rank // 3)
    with pytest.raises(ValueError, match="epoch is 0 on rank 0, but 1 on rank 3"):
        sampler.steps(loader)


TRAINING = [
    under_ddp,
    under_fsdp2,
    what_each_rank_is_given,
    a_bad_sampler_on_one_rank_raises_on_all,
]
