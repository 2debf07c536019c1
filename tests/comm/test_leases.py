"""Groups that take their buffers from the process's pool, and pass them on."""

import operator
import os
import signal
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.doubles.nics import with_nics
from support.harness import (
    at_both_paces,
    layout,
    on_doubles,
    run,
    running_late,
)
from support.scenarios import Suite, device, eventually, leases, meet, poison, same, synchronize
from support.scenarios.faults import freeze_for, raised_by, survivors_of
from support.scenarios.leases import Started, reserved, slot_of

import hetccl
from hetccl.comm.leases import Leases
from hetccl.comm.offers import Offer, decided, merged
from hetccl.device.memory import HostMemory
from hetccl.errors import CallTimeoutError, HetcclError, PeerError
from hetccl.link.budget import Bytes, Sizes, budget, first_sizes
from hetccl.planner.topology import Lane

LONG = 200_003
slow = pytest.mark.slow


def cpus(domains, **settings):
    """Ranks with so little memory that only two groups can have the best slots."""
    return layout(domains, host_memory="4M", device_memory="4M", **settings)


def gpus(pace):
    return pace(on_doubles(cpus("ab"), "cuda:0 cuda:1"))


def held():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), reserved()


def makes_groups(rank, count):
    before, backend = held(), dist.group.WORLD.communicator.backend
    with (
        mock.patch.object(HostMemory, "__init__", side_effect=AssertionError("a page is mapped")),
        mock.patch.object(backend, "stream", side_effect=AssertionError("a stream is made")),
    ):
        groups = [dist.new_group() for _ in range(count)]
    assert eventually(lambda: all(map(operator.le, held(), before))), (before, held())
    meet()
    Suite(groups[-1]).all_reduce(LONG)
    assert reserved() > 0


@pytest.mark.parametrize("count", [20, pytest.param(1000, marks=slow)])
def test_unused_groups_hold_nothing(count):
    run(makes_groups, gpus(list), count)


def barriers(rank):
    for group in [dist.new_group() for _ in range(1000)]:
        dist.barrier(group)
    assert reserved() < 72 << 20


@pytest.mark.exhaustive
def test_a_thousand_groups_that_each_made_a_barrier_leave_most_of_the_pool():
    run(barriers, layout("ab"))


@pytest.mark.parametrize(
    "ranks", [cpus("ab"), pytest.param(cpus("abc", transport="tcp"), marks=slow)]
)
def test_a_late_group_gets_the_slots_of_the_first(ranks):
    for slots in run(leases.every_group_gets_the_first_ones_slots, ranks, 30_011):
        assert slots == slots[:1] * 20


@slow
@at_both_paces
def test_a_lease_moves_between_a_devices_groups(pace):
    for slots in run(leases.every_group_gets_the_first_ones_slots, gpus(pace), LONG):
        assert slots == slots[:1] * 20


def test_async_calls_in_opposite_orders():
    run(leases.in_opposite_orders, cpus("abb"), 30_011)


@slow
@pytest.mark.parametrize(
    ("ranks", "threads"),
    [
        pytest.param(cpus("aab"), 1, marks=pytest.mark.exhaustive),
        (gpus(list), 3),
        (gpus(running_late), 1),
    ],
    ids=["ranks-drift-apart", "threads", "late-device"],
)
def test_random_calls_stay_right_and_within_the_limits(ranks, threads):
    for stats in run(leases.at_random, ranks, 7, LONG, threads):
        assert 0 < max(stats["reserved_host_bytes"], stats["reserved_device_bytes"]) <= 4 << 20


def outgrows_a_small_lease(rank):
    groups = [dist.new_group() for _ in range(3)]
    # Rank 1 is late, so the first two groups are busy when the third asks.
    if rank == 1:
        meet("asked")
    calls = [Started(group, 20_000, salt) for salt, group in enumerate(groups)]
    full, small = slot_of(groups[0]), slot_of(groups[2])
    assert small <= full / 4
    if rank == 0:
        meet("asked")
    for call in calls:
        call.check()
    meet("idle")
    # Rank 0 gets the full lease while rank 1 has yet to make earlier calls on the small one.
    if rank == 1:
        meet("ahead")
    calls = [Started(groups[2], count, count) for count in (9, 3 * small, 70 * small)]
    assert slot_of(groups[2]) == full
    if rank == 0:
        meet("ahead")
    for call in calls:
        call.check()
    # Once the lease has gone again, both ranks must ask for the next one at the same call.
    for turn, group in enumerate([*groups[:2], dist.new_group(), dist.new_group(), groups[2]]):
        meet(f"turn {turn}")
        assert group is not groups[2] or slot_of(group) == small
        Suite(group).all_reduce(70 * small)
    assert slot_of(groups[2]) == full


@slow
def test_a_group_that_found_its_siblings_busy_gets_a_full_lease_later():
    run(outgrows_a_small_lease, cpus("ab"))


def calls_in_turns(rank, count, turns):
    groups = [dist.new_group() for _ in range(count)]
    for turn, group in enumerate(groups * turns):
        Suite(group).all_reduce(9_000)
        meet(f"turn {turn}")
    with mock.patch.object(Leases, "_from_sibling", side_effect=AssertionError("a lease moves")):
        for group in groups * 2:
            Suite(group).all_reduce(9_000)
        meet()


@pytest.mark.parametrize(("groups", "turns"), [(2, 1), (5, 4)])
def test_groups_that_take_turns_stop_moving_leases(groups, turns):
    run(calls_in_turns, cpus("ab"), groups, turns)


def old_group_fails(rank):
    old, *others = [dist.new_group() for _ in range(3)]
    for group in (old, *others):
        Suite(group).all_reduce(LONG)
        meet(group.group_name)
    assert not old.communicator.links.existing()
    old.abort()
    meet("aborted")
    Suite(others[1]).all_reduce(LONG)
    meet("used")
    # The new group fails when the link that it took over does.
    if rank == 0:
        hetccl._core.guard_fail(others[1].communicator.health.guard)
        meet("noticed")
    else:
        while not others[1].communicator.health.failed:
            time.sleep(0.01)
        meet("noticed")
    Suite(others[0]).all_reduce(LONG)


def test_a_link_that_has_moved_fails_with_its_new_group_only():
    run(old_group_fails, cpus("ab"), limit=30)


def hub(rank):
    pairs = {(peer, copy): dist.new_group([0, peer]) for peer in range(1, 4) for copy in range(4)}
    mine = [group for (peer, _), group in pairs.items() if rank in (0, peer)]
    for call in [Started(group, 30_011, 0) for group in mine]:
        call.check()
    return reserved()


def test_a_hub_with_many_pair_groups():
    assert 0 < run(hub, cpus("abcd"))[0] <= 4 << 20


def runs_out(rank):
    """Rank 0 has room for a few of the smallest leases, and rank 1 leaves them all busy."""
    groups = [dist.new_group() for _ in range(8)]
    if rank == 1:
        meet("ran out")
        error = raised_by(HetcclError, "HETCCL_HOST_MEMORY=32768", dist.barrier, groups[-1])
        assert error.ranks == (0,)
        Started(groups[0], 5, 0).check()
        meet()
        return Suite(groups[-1]).all_reduce(5)
    first = Started(groups[0], 5, 0)
    for group in groups[1:4]:
        Started(group, 5, 0)
    words = r"rank 0 on \S+: hetccl needs .* HETCCL_HOST_MEMORY=32768; raise it"
    raised_by(HetcclError, words, dist.barrier, groups[-1])
    meet("ran out")
    first.check()
    # With room again, the group that was refused goes on.
    for group in groups[1:4]:
        group.abort()
        dist.destroy_process_group(group)
    meet()
    Suite(groups[-1]).all_reduce(5)


def test_a_pool_that_has_run_out_names_the_setting_on_every_rank():
    ranks = layout("ab")
    ranks[0]["HETCCL_HOST_MEMORY"] = "32K"
    run(runs_out, ranks, limit=30)


def is_refused_while_a_peer_is_behind(rank):
    """Rank 0 gets a lease for its second call before rank 1 has made the first, refused, one."""
    group = dist.new_group()
    if rank == 1:
        meet("ahead")
    everything = Bytes(host=budget.limit.host * (rank == 0))
    budget.reserve(everything)
    refused = partial(dist.all_reduce, poison(5), group=group)
    assert raised_by(HetcclError, "HETCCL_HOST_MEMORY=", refused).ranks == (0,)
    budget.release(everything)
    second = Started(group, 5, 0)
    if rank == 0:
        meet("ahead")
    second.check()


def test_a_member_that_is_behind_is_refused_the_same_call():
    run(is_refused_while_a_peer_is_behind, layout("ab"), limit=30)


def offers_tiny_leases(times):
    """Has this rank's next offers be too small for a reduce-scatter of float64.

    Real leases are so small, for their groups, only from several hundred ranks.
    """
    real, left = Leases._offer, iter(range(times))

    def offer(self, needs, idle):
        if next(left, None) is None:
            return real(self, needs, idle)
        budget.reserve(needs.cost(tiny := Sizes(1024, 24)))
        return Offer(*tiny, *first_sizes(needs, budget.limit), {})

    Leases._offer = offer


def does_not_fit(rank, async_op):
    offers_tiny_leases(100 * (rank == 1))
    suite = Suite(async_op=async_op)
    earlier = Started(dist.group.WORLD, 5, 0)
    for _ in range(2):
        kept, whole = suite.data(2 * 7, torch.float64)[1], suite.data(3 * 7, torch.float64)[1]
        before = kept.clone()
        with pytest.raises(ValueError, match=r"reduce_scatter\(.* does not fit .*HETCCL_HOST_MEM"):
            suite.call(dist.reduce_scatter_tensor, kept[::2], whole)
        same(kept, before.cpu())
    earlier.check()
    suite.all_reduce(1000)
    suite.call(dist.barrier)
    if device().index is not None:
        synchronize()
    assert dist.group.WORLD.communicator.state()["waiting_in"] is None


@pytest.mark.parametrize(
    ("ranks", "async_op"),
    [
        (layout("aab"), False),
        pytest.param(
            running_late(on_doubles(layout("aab"), "cuda:0 cuda:1 cpu")), True, marks=slow
        ),
    ],
)
def test_a_call_that_fits_no_lease_raises_and_leaves_the_group_usable(ranks, async_op):
    run(does_not_fit, ranks, async_op, limit=30)


def outgrows_a_tiny_lease(rank):
    offers_tiny_leases(rank == 1)
    suite = Suite()
    suite.all_reduce(5)
    assert dist.group.WORLD.communicator._leases.held(Lane.SHORT).sizes.scratch == 24
    for _ in range(2):
        suite.reduce_scatter(7, dtype=torch.float64)
        suite.all_reduce(5)


@slow
def test_a_call_that_does_not_fit_a_small_lease_gets_a_full_one():
    run(outgrows_a_tiny_lease, layout("aab"), limit=30)


def stops_in_a_round(rank, how, step):
    """Rank 1, which is rank 5's parent in the round's tree, stops as it reaches `step`."""
    groups = [dist.new_group() for _ in range(3)]
    for group in groups[:2]:
        Suite(group).all_reduce(9_000)
    groups[2].set_timeout(timedelta(seconds=1.5))
    if rank == 1:
        step = getattr(Leases, name := step)

        def stop(*given):
            freeze_for(5) if how == "freezes" else os.kill(os.getpid(), signal.SIGKILL)
            return step(*given)

        setattr(Leases, name, stop)
    meet()
    if rank == 1:
        return time.sleep(6)
    kind, words = (CallTimeoutError, "does not answer") if how == "freezes" else (PeerError, "died")
    call = dist.all_reduce, poison(LONG), dist.ReduceOp.SUM, groups[2]
    assert raised_by(kind, rf"rank 1 on \S+ {words}", *call).ranks == (1,)


@pytest.mark.parametrize(
    ("domains", "step"), [("ab", "_offer"), pytest.param("aaabbb", "_give_up", marks=slow)]
)
def test_a_member_that_dies_in_a_round_is_named(domains, step):
    survivors_of(1, stops_in_a_round, cpus(domains), "dies", step)


@slow
def test_a_member_that_freezes_in_a_round_is_named():
    run(stops_in_a_round, cpus("aaabbb"), "freezes", "_give_up")


def over_rdma(rank):
    Suite().all_reduce(LONG)
    return hetccl.stats()


@slow
def test_a_direct_link_is_charged_for_no_host_memory(tmp_path):
    for stats in run(
        over_rdma, with_nics(on_doubles(layout("ab", transport="rdma"), "cuda:0 cuda:1"), tmp_path)
    ):
        assert stats["reserved_host_bytes"] == 0 < stats["reserved_device_bytes"]


def test_only_a_sibling_that_is_idle_everywhere_after_the_same_call_gives_up_its_lease():
    one = Offer(1024, 0, 8192, 0, {"older": 3, "busy": 1, "newer": 7})
    other = Offer(2048, 0, 8192, 0, {"newer": 7, "older": 4})
    both = Offer(**merged(one._asdict(), other._asdict()))
    assert decided(both, lambda slot: 2.0, has_small=False, keeps_losing=False)[:3] == (
        "newer",
        7,
        1024,
    )
