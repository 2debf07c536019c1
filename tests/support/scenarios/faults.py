"""Scenarios in which ranks die or disagree, shared by the tests on CPUs and on the GPU."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from hetccl.transports import lingering
from torch.distributed import ReduceOp

from hetccl.errors import MismatchError, PeerError
from support.harness import outcomes
from support.scenarios import Suite, device, meet, poison

# The promise is 2 s. Tests share their cores with each other.
PROMPTLY = 5


def raised_by(kind, pattern, function, *arguments, within=PROMPTLY, **options):
    start = time.monotonic()
    with pytest.raises(kind, match=pattern) as caught:
        function(*arguments, **options)
    assert time.monotonic() - start < within
    return caught.value


def survivors_of(victim, function, ranks, *arguments, **options):
    results, codes = outcomes(function, ranks, *arguments, limit=60, **options)
    assert codes == [-signal.SIGKILL if rank == victim else 0 for rank in range(len(ranks))]
    traces = [result.trace for result in results if hasattr(result, "trace")]
    assert not traces, "\n".join(traces)
    return results


def freeze_for(seconds):
    waker = subprocess.Popen(["sh", "-c", f"sleep {seconds}; kill -CONT {os.getpid()}"])
    os.kill(os.getpid(), signal.SIGSTOP)
    waker.wait()


def die_with_unread_messages():
    """Freezes, and is killed a second later. Its sockets that have unread bytes are then reset."""
    subprocess.Popen(["sh", "-c", f"sleep 1; kill -KILL {os.getpid()}"])
    os.kill(os.getpid(), signal.SIGSTOP)


def signal_later(seconds, number):
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()


def until_the_group_fails(group=None):
    """Raises the group's error once it has failed.

    Makes no collective, which could itself fail it.
    """
    while True:
        time.sleep(0.02)
        (group or dist.group.WORLD).communicator.health.check()


def all_to_all(group, sends, receives):
    output = poison(sum(receives))
    dist.all_to_all_single(output, poison(sum(sends)), receives, sends, group)


def disagreements(size):
    """Calls on which the last rank differs from the others, keyed by the words of the error."""

    def uneven(sent, expected):
        # Between the last rank and rank 0.
        def call(group, odd):
            sends = [sent if odd else 3, *[3] * (size - 1)]
            receives = [*[3] * (size - 1), expected if dist.get_rank() == 0 else 3]
            all_to_all(group, sends, receives)

        return call

    def reducing(**odd_options):
        def call(group, odd):
            options = {"count": 8, "dtype": torch.float32, "op": ReduceOp.SUM}
            options |= odd_options if odd else {}
            dist.all_reduce(poison(options["count"], options["dtype"]), options["op"], group)

        return call

    def another_collective(group, odd):
        (dist.broadcast if odd else dist.reduce)(poison(8), 0, group=group)

    def both_roots(group, odd):
        dist.broadcast(poison(8), size - 1 if odd else 0, group)

    return {
        r"reduce\(.* but rank \d called broadcast\(": another_collective,
        "count=8,.* but .*count=50000,": reducing(count=50_000),
        "count=8,.* but .*count=0,": reducing(count=0),
        "dtype=float32.* but .*dtype=int32": reducing(dtype=torch.int32),
        "op=sum.* but .*op=max": reducing(op=ReduceOp.MAX),
        f"root=0.* but .*root={size - 1}": both_roots,
        "sends 4 elements to rank 0 .* expects 5": uneven(4, 5),
        "sends 0 elements to rank 0 .* expects 5": uneven(0, 5),
        "sends 4 elements to rank 0 .* expects 0": uneven(4, 0),
    }


def every_disagreement(rank):
    size = dist.get_world_size()
    cases = disagreements(size)
    groups = [dist.new_group() for _ in cases]
    for (pattern, call), group in zip(cases.items(), groups, strict=True):
        # The group can fail while a slow rank is still in this call.
        with suppress(MismatchError):
            # Enough of them for a host library's ranks to expect another, and not compare it.
            for _ in range(3):
                Suite(group).all_reduce(8)

        def disagree(call=call, group=group):
            call(group, odd=rank == size - 1)
            until_the_group_fails(group)

        assert size - 1 in raised_by(MismatchError, pattern, disagree).ranks
        dist.destroy_process_group(group)
    Suite().all_reduce(9)


def killed(rank, victim, when):
    """Kills the rank `victim`. Returns how many seconds after the kill this rank raised."""
    Suite().all_reduce(300_000)
    moment = torch.tensor(time.monotonic() + 0.3, dtype=torch.float64)
    dist.broadcast(moment, 0)
    meet()
    if rank == victim:
        if when == "with a forked worker" and not os.fork():
            time.sleep(PROMPTLY)
            os._exit(0)
        signal_later(moment.item() - time.monotonic(), signal.SIGKILL)
        time.sleep(9 * (when == "idle"))

    def calls():
        while True:
            dist.all_reduce(tensor := poison(300_000))
            tensor.cpu()

    error = raised_by(PeerError, f"rank {victim} on .* died", calls)
    delay = time.monotonic() - moment.item()
    assert error.ranks == (victim,)
    raised_by(PeerError, f"rank {victim} on .* died", dist.barrier, within=1)
    assert torch.ones(3, device=device()).sum().item() == 3
    return delay


def destroys_ahead_of_its_peer(rank):
    """Rank 0 destroys a group and uses the next, while rank 1 still maps the first group's memory.

    If rank 0 freed that memory at once, the next group's would get the same address.
    """
    groups = [dist.new_group() for _ in range(3)]
    for first, second in pairwise(groups):
        Suite(first).all_reduce(99_999)
        if rank == 0:
            links = len(first.communicator.links.existing())
            dist.destroy_process_group(first)
            assert len(lingering._blocks) == links > 0
        Suite(second).all_reduce(99_999)
        if rank == 1:
            dist.destroy_process_group(first)
        dist.barrier(second)
