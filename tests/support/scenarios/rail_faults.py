"""Calls that go on while RDMA rails fail and return, on the verbs double and on a real stack."""

import itertools
import logging
import time
from collections import Counter
from contextlib import nullcontext

import torch.distributed as dist
from hetccl.transports.rdma import sharing

from support.doubles import nics

from . import Suite, device, in_place, meet, same, values
from .rdma_scenarios import children, proxies


def links():
    return dist.group.WORLD.communicator.links.existing().values()


def repairs():
    """How many repairs of each kind this rank's links have had."""
    return sum((Counter(link.repairs.counts) for link in links()), Counter())


def copiers():
    """The process ids of the copiers that this rank's proxy has started."""
    return [pid for proxy in proxies() for pid in children(proxy, b"copier_main.py")]


def listen():
    """Returns a list to which all of hetccl's log is added from now on."""
    lines, handler, logger = [], logging.Handler(), logging.getLogger("hetccl")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    return lines


def repeat(call, until, seconds=30):
    """Repeats a collective call until the condition holds on every rank.

    Returns the longest time that a call took.
    """
    deadline, longest = time.monotonic() + seconds, 0
    for turn in itertools.count():
        start = time.monotonic()
        call()
        longest = max(longest, time.monotonic() - start)
        # The ranks agree through the store, so that only `call` uses their links.
        store, name = dist.distributed_c10d._get_default_store(), f"turn {next(_turns)}"
        store.add(name, int(not until()))
        meet(name)
        if not store.add(name, 0):
            return longest
        state = [(link.details, link.repairs.counts) for link in links()]
        assert time.monotonic() < deadline, f"still waiting after {turn} calls: {state}"


_turns = itertools.count()


def through_an_outage(rank, outage, count=300_001, seconds=30):
    """All-reduces before, during and after `outage`, a context manager that rank 0 enters.

    Returns the longest call, the link's repairs, and the log's lines about them.
    """
    suite, lines = Suite(), listen()

    def call():
        suite.all_reduce(count)

    call()
    meet()
    with nullcontext() if rank else outage():
        longest = repeat(call, lambda: repairs()["failovers"], seconds)
        turns = itertools.count()
        longest = max(longest, repeat(call, lambda: next(turns) > 2, seconds))
        assert not repairs()["failbacks"]
        meet("the outage ends")
    longest = max(longest, repeat(call, lambda: repairs()["failbacks"], seconds))
    suite.broadcast(4 * count, root=1)
    return longest, repairs(), [line for line in lines if "link to" in line and " has " in line]


def device_memory_over_tcp(rank, folder, synchronize, tick_seconds):
    """The only rail fails, and later returns. Rank 0 has a device, and `synchronize` waits for it.

    Returns the seconds that the first call without a rail took.
    """
    sharing.TICK_SECONDS = tick_seconds
    suite, lines, count = Suite(), listen(), 1_500_001
    suite.all_reduce(count)
    tensor = values(rank, count).to(device())
    meet()
    with nics.outage(folder, "lost", "mlx5_0") if rank else nullcontext():
        meet("the outage begins")
        start = time.monotonic()
        dist.all_reduce(tensor)
        if rank == 0:
            synchronize()
        same(tensor, values(0, count) + values(1, count))
        seconds = time.monotonic() - start
        meet("a call has gone over TCP")
        # The broadcasts use no slots, and the short calls make links that start without a rail.
        assert in_place.every_verb(rank)["broadcast"] == ""
        Suite(async_op=True).everything(1001)
        assert all(k.transport == "rdma" and (rank or k.direct) for k in links())
        before = repairs()["failbacks"]
        meet("the outage ends")
    repeat(lambda: suite.all_reduce(count), lambda: repairs()["failbacks"] > before)
    suite.all_reduce(count)
    assert any("goes over TCP until a rail returns" in line for line in lines), lines
    return seconds
