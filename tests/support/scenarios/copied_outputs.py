"""Scenarios for two ranks: hetccl fills an output by a copy, and nobody waits for the Work."""

import time

import torch
import torch.distributed as dist

from support.scenarios import device, poison, same, values

LATER_CALLS = {
    "barrier": dist.barrier,
    # The second of these takes the path of a repeated call.
    "all_reduce": lambda: dist.all_reduce(poison(5)),
    "repeated": lambda: dist.all_reduce(poison(5)),
    "wait": lambda: dist.all_reduce(poison(5), async_op=True).wait(),
    "future": lambda: dist.barrier(async_op=True).get_future().wait(),
    "polling": lambda: poll(dist.barrier(async_op=True)),
}


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def are_back_before_a_later_call_returns(rank):
    both = [values(peer, 6, torch.int64).view(3, 2).t() for peer in range(2)]
    # On a device rank, a CPU tensor is copied whatever its strides.
    places = dict.fromkeys([device(), torch.device("cpu")])
    reused = []
    for later_call in LATER_CALLS.values():
        for place in places:
            for pause in (0, 0.02):
                tensor = both[rank].to(place, copy=True)
                assert not tensor.is_contiguous()
                dist.all_reduce(tensor, async_op=True)
                time.sleep(pause)
                later_call()
                same(tensor, sum(both))
                reused.append(tensor.zero_())
    for place in places:
        tensor = both[rank].to(place, copy=True)
        if rank == 0:
            dist.irecv(tensor, 1)
            dist.recv(poison(1), 1)
        else:
            dist.send(tensor, 0)
            dist.send(poison(1), 0)
        same(tensor, both[1])
        reused.append(tensor.zero_())
    # Longer than hetccl takes to notice by itself that a call has ended.
    time.sleep(0.5)
    assert not any(tensor.any() for tensor in reused)
