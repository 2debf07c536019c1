"""Scenarios for two ranks, in which a call has a timeout of its own and rank 1 comes late."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from hetccl.errors import CallTimeoutError
from support.scenarios import Suite, device, meet, poison, same, values
from support.scenarios.faults import raised_by, until_the_group_fails

SHORT, LONG, LATE_SECONDS = timedelta(seconds=0.4), timedelta(seconds=30), 1.2


def calls(rank):
    """Functions by name. Each takes a group and a timeout, makes one call and checks the result."""
    both = [values(peer, 6, torch.int64) for peer in range(2)]

    def mine():
        return both[rank].to(device(), copy=True)

    def all_reduce(group, timeout):
        options = dist.AllreduceOptions()
        options.timeout, options.asyncOp = timeout, False
        if work := group.allreduce([tensor := mine()], options):
            work.wait()
        same(tensor, sum(both))

    def broadcast(group, timeout):
        group.broadcast(tensor := mine(), 1, timeout).wait()
        same(tensor, both[1])

    def all_to_all(group, timeout):
        group.alltoall_base(output := poison(6, torch.int64), mine(), [], [], timeout).wait()
        same(output, torch.cat([each.chunk(2)[rank] for each in both]))

    def sparse(group, timeout):
        group.allreduce(tensor := mine().to_sparse(), timeout=timeout).wait()
        same(tensor.to_dense(), sum(both))

    def barrier(group, timeout):
        group.barrier(timeout=timeout).wait()

    return {each.__name__: each for each in (all_reduce, broadcast, all_to_all, sparse, barrier)}


def waits(rank):
    def collective(group, timeout):
        tensor = values(rank, 6, torch.int64).to(device())
        dist.all_reduce(tensor, group=group, async_op=True).wait(timeout)
        same(tensor, values(0, 6, torch.int64) + values(1, 6, torch.int64))

    def receive(group, timeout):
        tensor = values(rank, 6).to(device())
        (dist.isend(tensor, 0, group) if rank else dist.irecv(tensor, 1, group)).wait(timeout)
        same(tensor, values(1, 6))

    def monitored_barrier(group, timeout):
        group.monitored_barrier(timeout)

    return {each.__name__: each for each in (collective, receive, monitored_barrier)}


def side_by_side(rank, cases, check):
    """Runs each case in a group and a thread of its own, so that their delays overlap."""
    groups = {name: dist.new_group() for name in cases}
    for name, case in cases.items():
        # A repeated all-reduce takes a path of its own.
        Suite(groups[name]).all_reduce(6, dtype=torch.int64)
        case(groups[name], LONG)
    meet(check.__name__)
    if device().type != "cpu":
        # Threads would enter the device's library in no particular order.
        return [check(name, case, groups[name]) for name, case in cases.items()]
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(check, cases, cases.values(), groups.values()))


def longer_than_the_groups(rank):
    def outlasts(name, case, group):
        group.set_timeout(SHORT)
        time.sleep(LATE_SECONDS * rank)
        case(group, LONG)
        meet(name)
        if rank == 0:
            # The next call has the group's timeout again.
            raised_by(CallTimeoutError, "waited 0.4 s", dist.barrier, group)
        meet(f"after {name}")

    side_by_side(rank, calls(rank) | waits(rank), outlasts)


def shorter_than_the_groups(rank):
    def runs_out(name, case, group):
        def call():
            try:
                case(group, SHORT)
            except AssertionError:
                # A device's stream is released with no result, and the next call says why.
                assert device().type != "cpu"
                until_the_group_fails(group)

        if rank == 0:
            assert raised_by(CallTimeoutError, "waited 0.4 s", call).ranks == (1,)
        meet(f"after short {name}")

    side_by_side(rank, calls(rank), runs_out)
