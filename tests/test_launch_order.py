"""Every rank enters its vendor library in the caller's order, across all groups.

The library's double deadlocks otherwise; see doubles/launch_order.py.
"""

import random
import time

import pytest
import torch.distributed as dist
from doubles import launch_order, needs_vendor, streams
from harness import SMALL_BUFFERS, each_with, layout, on_doubles, run, running_late
from scenarios import device, poison, same
from stream_order import data, open_receive, total

ROUNDS, CALLS = 10, 6


def two_groups_during_a_receive(rank):
    streams.set_card(streams.own_card())
    groups, choices = [dist.new_group(), dist.new_group()], random.Random(0)
    for group in groups:
        dist.all_reduce(poison(1001), group=group)
    streams.synchronize()
    for turn in range(ROUNDS):
        order = [choices.randrange(2) for _ in range(CALLS)]
        tensors = [data(rank, CALLS * turn + call, 1001).to(device()) for call in range(CALLS)]
        message, output = data(rank, turn, 50_000).to(device()), poison(50_000)
        receiving = dist.irecv(output, 1 - rank)
        launch_order.entries.clear()
        works = [
            dist.all_reduce(tensor, group=groups[which], async_op=True)
            for tensor, which in zip(tensors, order, strict=True)
        ]
        for work in works:
            work.wait()
        streams.synchronize()
        assert [entry.communicator for entry in launch_order.entries] == order
        dist.send(message, 1 - rank)
        receiving.wait()
        same(output, data(1 - rank, turn, 50_000))
        for call, tensor in enumerate(tensors):
            same(tensor, total(CALLS * turn + call, 1001))


def two_ranks(vendor, queues):
    ranks = on_doubles(layout("aa"), f"{vendor}:0 {vendor}:1")
    return running_late(each_with(ranks, SMALL_BUFFERS), queues)


@pytest.mark.parametrize(
    ("vendor", "queues"),
    [("cuda", 1), ("cuda", 8), pytest.param("ascend", 8, marks=needs_vendor("torch_npu"))],
)
def test_async_calls_on_two_groups_during_a_receive(vendor, queues):
    run(two_groups_during_a_receive, two_ranks(vendor, queues), timeout=10, limit=40)


def a_first_call_behind_a_driven_one(rank):
    """A new communicator is warmed up with a call of its own, which must also keep its place."""
    pair, everyones, pairs = dist.new_group([0, 1]), data(rank, 0), data(rank, 1)
    everyones, pairs = everyones.to(device()), pairs.to(device())
    dist.all_reduce(everyones.clone())
    with open_receive(rank):
        known = {entry.communicator for entry in launch_order.entries}
        if rank == 2:
            # The others' library calls for the first all-reduce then still wait for its data.
            time.sleep(0.3)
        work = dist.all_reduce(everyones, async_op=True)
        if rank < 2:
            dist.all_reduce(pairs, group=pair)
            same(pairs, data(0, 1) + data(1, 1))
        work.wait()
        same(everyones, total(0))
    is_new = [entry.communicator not in known for entry in launch_order.entries]
    assert is_new == sorted(is_new)


@pytest.mark.parametrize(
    "vendor", ["cuda", pytest.param("ascend", marks=needs_vendor("torch_npu"))]
)
def test_a_groups_first_call_comes_after_the_calls_before_it(vendor):
    ranks = running_late(on_doubles(layout("aab"), f"{vendor}:0 {vendor}:1 cpu"))
    run(a_first_call_behind_a_driven_one, ranks, timeout=10, limit=40)


def first_call(rank):
    dist.all_reduce(tensor := data(rank, 0, 1001).to(device()))
    same(tensor, total(0, 1001))
    return launch_order.entries


def test_a_communicator_is_warm_before_the_first_call_is_queued():
    """Its first kernel may load code, which must not happen behind a counter wait."""
    for _, call in run(first_call, two_ranks("cuda", 8), timeout=10):
        assert call.found_it_idle
