"""Survivors go on in a smaller world, and agree on its members whatever else happens."""

import itertools
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.harness import each_with, layout, run, store_of
from support.scenarios import Suite
from support.scenarios.faults import freeze_for, raised_by
from support.scenarios.regrouping import (
    barrier,
    check_world,
    die,
    init_on_rank_0s_store,
    keep_reducing,
    lose,
    results_without,
)

import hetccl
from hetccl import elastic
from hetccl.bootstrap.peer_info import Contact
from hetccl.comm.job import Job
from hetccl.comm.startup import Startup
from hetccl.elastic.agreement import Agreement
from hetccl.elastic.roster import Member, Roster
from hetccl.errors import CallTimeoutError, HetcclError, PeerError

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def shrink_until_it_works():
    """A rank that dies at the very end of `shrink` is noticed by the next call."""
    for _ in range(3):
        elastic.shrink()
        try:
            return dist.barrier()
        except PeerError:
            continue
    raise AssertionError("the world keeps failing")


def die_after(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (original(*arguments), die()))


def offer_to_one_and_die():
    offer = Agreement._offer

    def partly(self, member, roster, *rest):
        if member == roster.members[-1]:
            offer(self, member, roster, *rest)

    Agreement._offer = partly
    Job.__init__ = lambda *_: (time.sleep(0.3), die())


SECOND_DEATHS = {
    "instead of coming": lambda: (time.sleep(0.3), die()),
    "once it has agreed": lambda: die_after(Agreement, "agree"),
    "after offering to one member": offer_to_one_and_die,
    "in the control tree": lambda: die_after(Startup, "_join_tree"),
    "after the start-up": lambda: die_after(Job, "__init__"),
    "after making the group": lambda: die_after(Job, "make_group"),
}


def offers_come_late(launch):
    """Rank 3 never comes, so the leader decides just as the others' patience ends."""
    launch.init()
    barrier(launch, "ready", range(4))
    if launch.rank < 3:
        offer = Agreement._offer
        Agreement._offer = lambda *arguments: (time.sleep(0.5), offer(*arguments))
        elastic.shrink(timeout=timedelta(seconds=2))
        assert dist.group.WORLD.dependents[0].agreement.formed.epoch == 1
        check_world([0, 1, 2], launch.rank)
    barrier(launch, "done", range(4))


@exhaustive
def test_members_wait_for_an_offer_that_is_on_its_way():
    run(offers_come_late, layout("aabb"), init=False)


def second_death(launch, victim, when):
    init_on_rank_0s_store(launch, launch.size)
    lose(launch, 0, range(launch.size))
    if launch.rank == victim:
        SECOND_DEATHS[when]()
    start = time.monotonic()
    shrink_until_it_works()
    # Nothing waited for the timeout.
    assert time.monotonic() - start < launch.timeout / 3
    check_world([rank for rank in range(1, launch.size) if rank != victim], launch.rank)


@pytest.mark.parametrize(
    ("victim", "when"),
    [
        pytest.param(1, "after offering to one member", marks=slow),
        *(
            pytest.param(victim, when, marks=exhaustive)
            for when in SECOND_DEATHS
            for victim in (1, 3)
            if when != "after offering to one member"
        ),
    ],
)
def test_survivors_agree_though_a_second_rank_dies_during_the_call(victim, when):
    results_without({0, victim}, second_death, layout("aabba"), victim, when)


def old_groups(launch):
    init_on_rank_0s_store(launch, 4)
    # The first world's control tree lasts anyway, so the death comes in the second.
    elastic.shrink()
    world, apart = dist.group.WORLD, dist.new_group([1, 2])
    # Ranks 2 and 3 wait, without the dead rank, for a rank that goes to `shrink`.
    waits = {1: dist.barrier, 2: lambda: dist.barrier(apart), 3: lambda: dist.new_group([1, 3])}
    barrier(launch, "ready", range(4))
    if launch.rank == 0:
        die()
    error = raised_by(PeerError, "rank 0 .* died", waits[launch.rank])
    assert error.ranks == (0,)
    elastic.shrink()
    assert dist.group.WORLD is not world
    raised_by(HetcclError, "died", world.allreduce, [torch.ones(1)])
    check_world([1, 2, 3], launch.rank)
    # A group of another c10d backend meets in the new world's default store.
    mine = torch.arange(3) + 10 * launch.rank
    dist.all_reduce(mine, group=dist.new_group(backend="gloo"))
    assert mine.tolist() == [60, 63, 66]
    dist.barrier()


@slow
def test_old_groups_end_and_new_ones_can_be_made():
    results_without({0}, old_groups, layout("aaab", library="gloo"))


def freezes(launch, victim):
    launch.init()
    dist.barrier()
    barrier(launch, "ready", range(3))
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    store = store_of(launch, "thaw")
    if launch.rank == victim:
        store.set("pid", str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)
        raised_by(HetcclError, "gone on without member", elastic.shrink, min_size=1)
        assert not dist.is_initialized()
    else:
        pid = int(store.get("pid"))
        assert raised_by(CallTimeoutError, "waited", keep_reducing, within=15).ranks == (victim,)
        start = time.monotonic()
        elastic.shrink(timeout=timedelta(seconds=40))
        assert time.monotonic() - start < 15, "the frozen rank was waited for a second time"
        dist.group.WORLD.set_timeout(timedelta(seconds=40))
        check_world([rank for rank in range(3) if rank != victim], launch.rank)
        os.kill(pid, signal.SIGCONT)
    barrier(launch, "done", range(3))


@pytest.mark.parametrize("victim", [pytest.param(0, marks=slow), pytest.param(2, marks=exhaustive)])
def test_a_frozen_rank_is_left_out_and_told_so_when_it_wakes(victim):
    run(freezes, layout("aab"), victim, init=False)


def alone(launch, min_size):
    launch.init()
    if launch.rank == 2:
        brief = timedelta(seconds=0.2)
        if min_size == 1:
            elastic.shrink(timeout=brief, min_size=1)
            check_world([2], 2)
        else:
            words = "min_size is 2" if min_size else "pass min_size"
            error = raised_by(
                CallTimeoutError, words, elastic.shrink, timeout=brief, min_size=min_size
            )
            assert error.ranks == (0, 1)
    barrier(launch, "done", range(3))


@pytest.mark.parametrize(
    "min_size",
    [
        pytest.param(None, marks=slow),
        *(pytest.param(n, marks=exhaustive) for n in (1, 2)),
    ],
)
def test_a_minority_goes_on_only_if_min_size_allows_it(min_size):
    run(alone, layout("aab"), min_size, init=False)


def too_few_are_left(launch, min_sizes):
    launch.init()
    lose(launch, 2, range(3))
    if min_size := min_sizes[launch.rank]:
        raised_by(CallTimeoutError, "min_size is 3", elastic.shrink, min_size=min_size, within=20)
    else:
        shrink_until_it_works()
        check_world([0], 0)


@pytest.mark.parametrize(
    "min_sizes", [pytest.param((3, 3), marks=slow), pytest.param((None, 3), marks=exhaustive)]
)
def test_a_min_size_that_cannot_be_reached_raises_at_once(min_sizes):
    results_without({2}, too_few_are_left, layout("aab"), min_sizes)


def loses_one_after_another(launch):
    launch.init()
    for victim in range(launch.size - 1):
        assert lose(launch, victim, range(victim, launch.size)).ranks == (0,)
        elastic.shrink()
        check_world(list(range(victim + 1, launch.size)), launch.rank)


@exhaustive
def test_a_world_shrinks_down_to_one_rank():
    results_without({0, 1, 2}, loses_one_after_another, layout("aabb"))


def leaves_while_another_is_late(rank, seconds):
    if rank == 1:
        return dist.destroy_process_group()
    if rank == 0:
        freeze_for(seconds)
    elastic.shrink()
    check_world([0, 2, 3], rank)
    return hetccl.stats()["domain"]


# In the longer time, a question goes unanswered.
@pytest.mark.parametrize(
    "seconds", [pytest.param(0.1, marks=slow), pytest.param(3, marks=exhaustive)]
)
def test_a_late_rank_is_waited_for_and_each_keeps_its_place_in_the_topology_file(tmp_path, seconds):
    file = tmp_path / "cluster.yaml"
    file.write_text("version: 1\ndomains: {east: {ranks: [0, 1]}, west: {ranks: [2, 3]}}")
    ranks = each_with([{"HETCCL_DEVICE": "cpu"}] * 4, {"HETCCL_TOPOLOGY": str(file)})
    assert run(leaves_while_another_is_late, ranks, seconds) == ["east", None, "west", "west"]


def test_two_sides_of_a_cut_never_both_have_a_quorum():
    for size in range(1, 6):
        doors = [Contact(rank, "", "", "", "", 0, str(rank)) for rank in range(size)]
        roster = Roster(0, tuple(map(Member, range(size), doors)), size, 1.0)
        # A member is on side a or b, or else dead. Capitals name the sides that know of its death.
        for fates in itertools.product(["a", "b", "A", "B", "AB", ""], repeat=size):
            sides = [
                roster.has_quorum(
                    {str(rank) for rank, fate in enumerate(fates) if fate == side},
                    {str(rank) for rank, fate in enumerate(fates) if side.upper() in fate},
                )
                for side in "ab"
            ]
            assert not all(sides), fates
            if set(fates) <= {"a", "b", "AB"} and set(fates) != {"AB"}:
                assert any(sides), fates


def bad_arguments(rank, folder):
    world = dist.group.WORLD
    for words, call in {
        "timeout=5 is not": lambda: elastic.shrink(timeout=5),
        "min_size=0 is neither": lambda: elastic.shrink(min_size=0),
        "min_size=2 is more than": lambda: elastic.shrink(min_size=2),
        "max_size='2' is neither": lambda: elastic.grow(folder / "join", max_size="2"),
        "meeting_place=7 is neither": lambda: elastic.grow(7),
        "meeting_place='' is neither": lambda: elastic.join(""),
        "already has a default group": lambda: elastic.join(folder / "join"),
    }.items():
        raised_by(ValueError, words, call)
    assert dist.group.WORLD is world
    Suite().all_reduce(5)
    dist.destroy_process_group()
    raised_by(ValueError, "shrink needs a hetccl group", elastic.shrink)
    raised_by(ValueError, "is not a file", elastic.join, folder)
    brief = timedelta(seconds=0.01)
    raised_by(CallTimeoutError, "holds no invitation", elastic.join, folder / "join", timeout=brief)


def test_bad_arguments_leave_the_world_as_it_was(tmp_path):
    run(bad_arguments, layout("a"), tmp_path)
