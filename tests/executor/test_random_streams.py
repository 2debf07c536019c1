"""Random programs of collectives on several groups and streams, against doubles that run late.

All ranks make the same calls. Each rank chooses for itself the stream, the kind of tensor, whether
the call is async, when to wait for it, and which kernels are long.
"""

import random

import pytest
import torch
import torch.distributed as dist
from support.doubles import needs_vendor, streams
from support.harness import SMALL_BUFFERS, each_with, layout, on_doubles, run, running_late
from support.scenarios import device, poison, same
from support.scenarios.stream_order import data, hold_up, new_group, total

STEPS = 60
SEEDS = [pytest.param(n, marks=pytest.mark.exhaustive if n else pytest.mark.slow) for n in range(6)]


def as_kind(values, kind, slow):
    if kind == "cpu":
        return values.clone()
    source = values.to(device())
    if slow:
        hold_up()
    return torch.stack([source, -source], 1)[:, 0] if kind == "strided" else source.clone()


def start(verb, count, salt, make, **options):
    """Returns the call's Work, its output, and what that must become."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if verb == "all_reduce":
        output = make(data(rank, salt, count))
        return dist.all_reduce(output, **options), output, total(salt, count)
    if verb == "all_gather":
        output, mine = make(torch.zeros(size * count)), make(data(rank, salt, count))
        wanted = torch.cat([data(peer, salt, count) for peer in range(size)])
        return dist.all_gather_into_tensor(output, mine, **options), output, wanted
    output, mine = make(torch.zeros(count)), make(data(rank, salt, size * count))
    wanted = total(salt, size * count).view(size, count)[rank]
    return dist.reduce_scatter_tensor(output, mine, **options), output, wanted


def random_program(rank, seed):
    shared, own = random.Random(seed), random.Random(f"{seed}/{rank}")
    size, groups = dist.get_world_size(), [None, new_group(), new_group()]
    lanes = [streams.thread.stream, streams.Stream(), streams.Stream()]
    open_calls, results, receives = [], [], []

    def make(values):
        return as_kind(values, own.choice(["plain", "plain", "strided", "cpu"]), own.random() < 0.1)

    def consume(stream, work, output, wanted):
        with streams.on_stream(stream):
            if work:
                work.wait()
            results.append((output.clone(), wanted))

    def end_receive(salt, *receive):
        dist.send(make(data(rank, salt, 20_003)), (rank + 1) % size)
        consume(*receive)

    for salt in range(STEPS):
        stream, step = own.choice(lanes), shared.random()
        if step < 0.15 and receives:
            end_receive(*receives.pop())
        elif step < 0.15:
            with streams.on_stream(stream):
                work = dist.irecv(output := poison(20_003), (rank - 1) % size)
            receives.append((salt, stream, work, output, data((rank - 1) % size, salt, 20_003)))
        else:
            verb = shared.choice(["all_reduce", "all_gather", "reduce_scatter"])
            count, group = shared.choice([3, 1001, 20_003]), shared.choice(groups)
            with streams.on_stream(stream):
                call = start(verb, count, salt, make, group=group, async_op=own.random() < 0.7)
            open_calls.append((stream, *call))
        while open_calls and own.random() < 0.4:
            consume(*open_calls.pop(own.randrange(len(open_calls))))
    for receive in receives:
        end_receive(*receive)
    for call in open_calls:
        consume(*call)
    streams.synchronize()
    for got, wanted in results:
        same(got, wanted)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("queues", [1, 8])
@pytest.mark.parametrize(
    ("domains", "devices"),
    [
        ("aa", "cuda:0 cuda:1"),
        ("ab", "cuda:0 cuda:1"),
        ("aab", "cuda:0 cuda:1 cpu"),
        pytest.param("aab", "ascend:0 ascend:1 cuda:0", marks=needs_vendor("torch_npu")),
    ],
)
def test_a_random_program(domains, devices, queues, seed):
    ranks = each_with(on_doubles(layout(domains), devices), SMALL_BUFFERS)
    run(random_program, running_late(ranks, queues, seed), seed, timeout=10, limit=40)
