"""A small model and corpus, and one process to compare their training with."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from hetccl.balance import BalancedBatchSampler, Speed
from hetccl.balance.schedule import shuffled
from support.scenarios import device, values

IGNORED = -100
# With this seed the last two rows of the first epoch are one with labels and one without.
SEED = 5
SGD = functools.partial(torch.optim.SGD, lr=0.5, momentum=0.5)
ADAM = functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3)


def corpus(samples):
    """Inputs, full labels, and ragged labels. Every third row of the ragged labels is empty."""
    inputs = values(0, samples * 5 * 4).view(samples, 5, 4)
    labels = values(1, samples * 5, torch.int64).remainder(4).view(samples, 5)
    lengths = torch.tensor([0 if row % 3 == 0 else 1 + row % 5 for row in range(samples)])
    return inputs, labels, labels.masked_fill(torch.arange(5) >= lengths[:, None], IGNORED)


def network(*extra):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), *extra).to(device())


def sharded(model, mesh=None):
    mesh = mesh or dist.init_device_mesh(device().type, (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def loss_of(model, inputs, labels):
    return cross_entropy(model(inputs.to(device())).flatten(0, 1), labels.to(device()).flatten())


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def matches_one_process(model, make_optimizer, by_token, *, epochs=1, workers=0, **options):
    """Trains on balanced batches, and compares with one process on the same global batches.

    An epoch has two steps of 19 samples, and one of 2 in which most ranks get no sample.
    """
    rank, (inputs, dense, ragged) = dist.get_rank(), corpus(40)
    labels = ragged if by_token else dense
    data = TensorDataset(inputs, labels, torch.arange(40))
    speed = Speed(10 * (1 + rank % 3) ** 2, 0.01 * rank)
    sampler = BalancedBatchSampler(data, 19, speed, seed=SEED, **options)
    assert len(set(sampler.shares)) > 1
    context = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(data, batch_sampler=sampler, **context)
    count = (lambda batch: (batch[1] != IGNORED).sum()) if by_token else None
    alone = network()
    optimizer, reference = make_optimizer(model.parameters()), make_optimizer(alone.parameters())
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        global_batches = torch.tensor(shuffled(40, SEED, epoch).tolist()).split(19)
        passes = 0
        for step, rows in zip(
            sampler.steps(loader, model, count=count), global_batches, strict=True
        ):
            reported = torch.zeros((), device=device())
            for (some_inputs, some_labels, indices), weigh in step:
                assert len(indices) <= options.get("max_batch_size", 19)
                loss = weigh(loss_of(model, some_inputs, some_labels))
                loss.backward()
                reported += loss.detach()
                passes += 1
            wanted = loss_of(alone, inputs[rows], labels[rows])
            wanted.backward()
            dist.all_reduce(reported, dist.ReduceOp.AVG)
            torch.testing.assert_close(reported, wanted.detach())
            for each in (optimizer, reference):
                each.step()
                each.zero_grad()
        assert passes == len(loader)
    for got, wanted in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(whole(got), wanted, rtol=1e-4, atol=1e-5)
    return optimizer
