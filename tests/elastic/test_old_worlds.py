"""What is left of earlier worlds must not mislead the next."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.harness import layout, run
from support.scenarios import Suite, meet, meshes, poison
from support.scenarios.faults import raised_by
from support.scenarios.regrouping import barrier, check_world

import hetccl
from hetccl import elastic
from hetccl.errors import CallTimeoutError, HetcclError

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@slow
def test_an_old_mesh_raises_and_a_new_one_of_its_shape_is_right(tmp_path):
    run(meshes.ranks_change_places, layout("ab"), tmp_path / "join.json", init=False)


def after_an_old_timeout(launch):
    launch.init()
    old = dist.new_group()
    barrier(launch, "made", range(3))
    if launch.rank < 2:
        old.set_timeout(timedelta(seconds=0.1))
        raised_by(CallTimeoutError, "waited", dist.barrier, old, within=15)
    barrier(launch, "timed out", range(3))
    Suite().all_reduce(5)
    time.sleep(0.5 * (launch.rank == 2))
    try:
        raise KeyError("some other error")
    except KeyError:
        elastic.shrink()
    check_world([0, 1, 2], launch.rank)


@slow
def test_a_rank_that_was_once_late_in_a_subgroup_is_still_waited_for():
    run(after_an_old_timeout, layout("aab"), init=False)


def with_calls_outstanding(rank):
    pair, size = dist.new_group([0, 1]), dist.get_world_size()
    ramp = torch.arange(50_000.0)
    sums = [ramp * (rank + 1), ramp + rank]
    works = [dist.all_reduce(sums[0], async_op=True)]
    works += [dist.all_reduce(sums[1], group=pair, async_op=True)] if rank < 2 else []
    unmatched = dist.irecv(poison(3), (rank + 1) % size)
    meet()
    elastic.shrink()
    for work in works:
        work.wait()
    assert sums[0].equal(6 * ramp) and sums[1].equal(2 * ramp + 1 if rank < 2 else ramp + 2)
    raised_by(HetcclError, "", unmatched.wait)
    stats = hetccl.stats()
    assert stats["calls"] == stats["bytes_sent"] == 0
    assert stats["process"]["calls"] == len(works) and stats["process"]["bytes_sent"] > 100_000
    check_world([0, 1, 2], rank)


@slow
def test_a_healthy_world_finishes_its_calls_and_keeps_their_counts():
    run(with_calls_outstanding, layout("abc"))


def waits_for_a_rank_that_never_comes(launch):
    launch.init()
    Suite().all_reduce(5)
    if launch.rank == 0:
        work = dist.all_reduce(poison(5), async_op=True)
        elastic.shrink(timeout=timedelta(seconds=0.001))
        raised_by(CallTimeoutError, "rank 1", work.wait)
        check_world([0], 0)
    barrier(launch, "done", range(2))


@exhaustive
def test_an_outstanding_call_is_waited_for_only_until_the_timeout_of_shrink():
    run(waits_for_a_rank_that_never_comes, layout("ab"), init=False, timeout=600, limit=40)
