"""Scenarios in which NCCL would block the host: while it connects, and when a peer never comes."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

import hetccl
from hetccl.errors import CallTimeoutError
from support.scenarios import Suite, meet, poison, raises_within, synchronize

_PATIENCE_SECONDS = 10


class _AheadOfTheOtherDomain(Suite):
    """Domain b makes each call only once the async calls of domain a have returned."""

    calls = 0

    def call(self, function, *arguments, **options):
        self.calls += 1
        store, stats = dist.distributed_c10d._get_default_store(), hetccl.stats()
        keys = [f"returned/{self.calls}/{rank}" for rank in stats["domains"]["a"]["ranks"]]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while stats["domain"] == "b" and not store.check(keys):
            assert time.monotonic() < deadline, f"{function.__name__} blocks the host in domain a"
            time.sleep(0.01)
        work = function(*arguments, **options, async_op=True)
        store.set(f"returned/{self.calls}/{dist.get_rank()}", "")
        work.wait()


def first_uses_return_at_once(rank, counts):
    Suite().all_reduce(1)
    suite = _AheadOfTheOtherDomain()
    for count in counts:
        suite.broadcast(count, root=dist.get_world_size() - 1)
        suite.all_gather(count)
        suite.reduce_scatter(count)
        suite.all_reduce(count)
        suite.all_to_all(count)


def times_out_inside_the_library(rank, verb):
    """Rank 0 calls until the library blocks it, since rank 1 makes no call."""
    Suite().all_reduce(1000)
    group = dist.new_group()
    Suite(group).all_reduce(1000)
    meet()
    if rank == 0:
        group.set_timeout(timedelta(seconds=1))
        tensor, output = poison(1000), poison(1000)

        def call_for_ever():
            while True:
                if verb == "all_reduce":
                    dist.all_reduce(tensor, group=group)
                else:
                    dist.all_to_all_single(output, tensor, group=group)

        raises_within(8, CallTimeoutError, "Missing: rank 1", call_for_ever)
        # Each of NCCL's queued kernels spins for a while before it looks for the abort. That takes
        # far longer if the peer's next call is spinning on the same card.
        synchronize()
    meet("raised")
    dist.destroy_process_group(group)
    # The abort has left the device and the other communicators usable.
    Suite().all_reduce(1000, dtype=torch.int32)
