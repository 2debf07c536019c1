"""Scenarios in which the world shrinks and grows, shared by the tests on CPUs and on the GPU."""

import os
import signal
import time
from datetime import timedelta

import torch.distributed as dist

import hetccl
from hetccl import elastic
from hetccl.errors import PeerError
from support.harness import Raised, outcomes, store_of
from support.scenarios import Suite, synchronize
from support.scenarios.faults import raised_by


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def results_without(victims, function, ranks, *arguments, **options):
    """Runs a job in which exactly `victims` are killed, and returns the other ranks' results."""
    results, codes = outcomes(function, ranks, *arguments, init=False, **options)
    traces = [f"{r}: {each.trace}" for r, each in enumerate(results) if isinstance(each, Raised)]
    assert not traces, "\n".join(traces)
    assert codes == [-signal.SIGKILL * (rank in victims) for rank in range(len(ranks))]
    return [result for rank, result in enumerate(results) if rank not in victims]


def init_on_rank_0s_store(launch, size):
    """Makes a world of the first `size` processes, whose store ends with rank 0."""
    ports = store_of(launch, "ports")
    if launch.rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ports.set("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(ports.get("port")))
    timeout = timedelta(seconds=launch.timeout)
    dist.init_process_group("hetccl", None, timeout, size, launch.rank, store)


def barrier(launch, name, ranks):
    """Lets processes meet without any group, through the test's own store."""
    store = store_of(launch, name)
    store.set(str(launch.rank), "")
    store.wait([str(rank) for rank in ranks])


def keep_reducing():
    while True:
        dist.all_reduce(Suite().data(3000)[1])
        # On a GPU only this makes the host wait for the call.
        dist.barrier()


def lose(launch, victim, ranks):
    """Kills the process `victim` while the others of `ranks` are in a collective."""
    barrier(launch, f"before {victim} dies", ranks)
    if launch.rank == victim:
        die()
    return raised_by(PeerError, "died", keep_reducing)


def check_world(numbers, me):
    """Checks that the world has exactly those members, and that it and a new subgroup work."""
    assert elastic.members() == numbers
    assert (dist.get_rank(), dist.get_world_size()) == (numbers.index(me), len(numbers))
    Suite().everything(301)
    last_two = list(range(len(numbers)))[-2:]
    pair = dist.new_group(last_two)
    if dist.get_rank() in last_two:
        Suite(pair).all_reduce(77)
    synchronize()
    dist.barrier()


def grow_to(size, place):
    """Calls `grow` until the world has `size` ranks."""
    deadline = time.monotonic() + 40
    while dist.get_world_size() < size:
        assert time.monotonic() < deadline
        if not elastic.grow(place, max_size=size):
            time.sleep(0.02)


def is_replaced(launch, place):
    """Rank 0, which hosts the store, dies. The last process then joins, and takes its number."""
    size = launch.size - 1
    if launch.rank == size:
        elastic.join(place, timeout=timedelta(seconds=launch.timeout))
    else:
        init_on_rank_0s_store(launch, size)
        before = hetccl.stats()
        check_world(list(range(size)), launch.rank)
        assert lose(launch, 0, range(size)).ranks == (0,)
        elastic.shrink()
        check_world(list(range(1, size)), launch.rank)
        grow_to(size, place)
        assert all(hetccl.stats()[key] == before[key] for key in ("device", "domain"))
    check_world([*range(1, size), 0], launch.rank % size)
    return {name: each["ranks"] for name, each in hetccl.stats()["domains"].items()}
