"""Scenarios for `balance.measure`, which times each rank's forward and backward pass."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hetccl.balance import measure
from hetccl.c10d.process_group import Group
from hetccl.c10d.work import Work
from support.scenarios import device
from support.scenarios.balancing.reference import corpus, loss_of, network, sharded, whole


class Pretence:
    """A fake clock. Queued work counts only once it is waited for, and a wait for peers is long."""

    def __init__(self):
        self.now = self.queued = 0.0
        self.waits = 0

    def synchronize(self, _=None):
        self.now, self.queued = self.now + self.queued, 0.0

    def wait_for_peers(self):
        self.synchronize()
        self.now, self.waits = self.now + 1000, self.waits + 1

    @contextlib.contextmanager
    def installed(self):
        start, wait, finished = Group._run, Work.wait, []

        def late_start(*arguments, **options):
            self.wait_for_peers()
            return start(*arguments, **options)

        def late_finish(work, *arguments, **options):
            if work not in finished:
                finished.append(work)
                self.wait_for_peers()
            return wait(work, *arguments, **options)

        with (
            mock.patch("hetccl.balance.stopwatch.perf_counter", lambda: self.now),
            mock.patch.object(torch.get_device_module(device()), "synchronize", self.synchronize),
            mock.patch.object(Group, "_run", late_start),
            mock.patch.object(Work, "wait", late_finish),
        ):
            yield


def speed_is_the_ranks_own(rank, wrap):
    model, clock = wrap(network(nn.BatchNorm1d(5), nn.Dropout())), Pretence()
    inputs, labels, _ = corpus(9)
    # Twice, so that the gradients are views of the buckets that DDP keeps.
    for _ in range(2):
        loss_of(model, inputs[rank:], labels[rank:]).backward()
    gradients = [whole(each.grad).clone() for each in model.parameters()]
    buffers = [each.clone() for each in model.buffers()]
    calls = itertools.count()

    def run_pass(size):
        # Slow at first, as a real model is, and once more later.
        clock.queued += 0.25 + (rank + 1) * size / 8 + (50 if next(calls) in (0, 1, 2, 7) else 0)
        loss_of(model, inputs[:size], labels[:size]).backward()
        clock.queued += 0.25

    torch.manual_seed(rank)
    with clock.installed():
        speed = measure(model, run_pass, (2, 4 + rank), repeats=3)
    assert clock.waits >= 10
    assert speed.samples_per_second == pytest.approx(8 / (rank + 1))
    assert speed.fixed_seconds == pytest.approx(0.5)

    drawn = torch.rand(3, device=device())
    torch.manual_seed(rank)
    assert torch.equal(drawn, torch.rand(3, device=device()))
    assert all(map(torch.equal, [whole(each.grad) for each in model.parameters()], gradients))
    assert all(map(torch.equal, model.buffers(), buffers))


def measuring_ddp_and_fsdp2(rank):
    speed_is_the_ranks_own(rank, lambda m: DistributedDataParallel(m, gradient_as_bucket_view=True))
    speed_is_the_ranks_own(rank, sharded)


def a_failed_measurement_leaves_no_trace(rank):
    model, methods = network(), dict(vars(type(dist.group.WORLD)))
    with pytest.raises(ValueError, match="rank 0: a batch size is 0"):
        measure(model, print, (rank, 8))
    with pytest.raises(ValueError, match="number of batch sizes is 1 on rank 0, but 2 on rank 1"):
        measure(model, print, range(1, 2 + rank))

    def run_out_of_memory(size):
        loss_of(model, *corpus(size)[:2]).backward()
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        measure(model, run_out_of_memory, [2])
    assert all(each.grad is None for each in model.parameters())
    assert vars(type(dist.group.WORLD)) == methods


MEASURING = [measuring_ddp_and_fsdp2, a_failed_measurement_leaves_no_trace]
