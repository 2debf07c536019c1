"""New processes join a running world."""

import logging
import stat
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from support.harness import layout, on_doubles, run, store_of
from support.scenarios.faults import raised_by
from support.scenarios.regrouping import (
    check_world,
    die,
    grow_to,
    init_on_rank_0s_store,
    is_replaced,
    results_without,
)

from hetccl import elastic
from hetccl.comm.job import Job
from hetccl.errors import CallTimeoutError, PeerError

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def test_the_stores_host_is_killed_and_replaced(tmp_path):
    place = tmp_path / "new folder" / "join.json"
    results = results_without({0}, is_replaced, layout("aabc"), place)
    assert results == [{"a": [0], "b": [1], "c": [2]}] * 3
    assert [path.name for path in place.parent.iterdir()] == [place.name]
    assert stat.S_IMODE(place.stat().st_mode) == 0o600


@slow
def test_a_gpu_is_replaced_by_another_vendors(tmp_path):
    ranks = on_doubles(layout("nnnaa"), "cuda:0 cuda:1 cuda:2 rocm:0 rocm:1")
    results = results_without({0}, is_replaced, ranks, tmp_path / "join.json")
    assert results == [{"n": [0, 1], "a": [2, 3]}] * 4


def until_rank_0_hears_of(count, place):
    """Calls `grow` with no room, until `count` newcomers are waiting at rank 0's door."""
    world, waiting = dist.group.WORLD, [0]
    while waiting[0] < count:
        assert not elastic.grow(place, max_size=world.size())
        time.sleep(0.02)
        waiting = [len(world.dependents[0].agreement.newcomers())]
        dist.broadcast_object_list(waiting)
    assert dist.group.WORLD is world


def with_a_spare(launch):
    place = store_of(launch, "meeting")
    if launch.rank < 2:
        init_on_rank_0s_store(launch, 2)
        until_rank_0_hears_of(2, place)
        assert elastic.grow(place, max_size=3)
    else:
        elastic.join(place)
    me = elastic.members()[dist.get_rank()]
    if me < 3:
        check_world([0, 1, 2], me)
        grow_to(4, place)
    check_world([0, 1, 2, 3], me)
    assert dist.group.WORLD.communicator.health.timeout == launch.timeout
    return me


@exhaustive
def test_a_spare_waits_at_a_store_until_there_is_room():
    assert sorted(run(with_a_spare, layout("abab"), init=False)) == [0, 1, 2, 3]


def grow_until_refused(place, refused):
    has_ended = [False]
    while not has_ended[0]:
        elastic.grow(place)
        time.sleep(0.05)
        has_ended = [refused.check(["2"])]
        dist.broadcast_object_list(has_ended)


def unwelcome(launch, place, kind, words):
    refused = store_of(launch, "refused")
    if launch.rank == 2:
        while not place.exists():
            time.sleep(0.02)
        timeout = timedelta(seconds=1.5 if kind is CallTimeoutError else 60)
        raised_by(kind, words, elastic.join, place, timeout=timeout, within=60)
        assert not dist.is_initialized()
        return refused.set("2", "")
    init_on_rank_0s_store(launch, 2)
    grow_until_refused(place, refused)
    return check_world([0, 1], launch.rank)


@pytest.mark.parametrize(
    ("setting", "kind", "words"),
    [
        pytest.param({"HETCCL_WIRE_DTYPE": "bf16"}, ValueError, "WIRE_DTYPE", marks=slow),
        pytest.param({"HETCCL_DEVICE": "abacus"}, ValueError, "abacus", marks=exhaustive),
        pytest.param({"HETCCL_THREADS": "many"}, ValueError, "many", marks=exhaustive),
        pytest.param(
            {"HETCCL_SECRET": "other"}, CallTimeoutError, "same HETCCL_SECRET", marks=exhaustive
        ),
    ],
)
def test_a_newcomer_with_a_wrong_setting_is_refused_and_the_world_goes_on(
    tmp_path, setting, kind, words
):
    ranks = layout("abc", secret="shared")
    ranks[2] |= setting
    run(unwelcome, ranks, tmp_path / "join.json", kind, words, init=False)


def beside_a_bad_newcomer(launch, place):
    refused = store_of(launch, "refused")
    if launch.rank == 2:
        raised_by(ValueError, "WIRE_DTYPE", elastic.join, place, within=60)
        return refused.set("2", "")
    if launch.rank == 1:
        elastic.join(place)
    else:
        init_on_rank_0s_store(launch, 1)
        until_rank_0_hears_of(2, place)
        grow_to(2, place)
    grow_until_refused(place, refused)
    return check_world([0, 1], launch.rank)


@exhaustive
def test_one_newcomers_wrong_setting_does_not_keep_another_out(tmp_path):
    ranks = layout("abc")
    ranks[2]["HETCCL_WIRE_DTYPE"] = "bf16"
    run(beside_a_bad_newcomer, ranks, tmp_path / "join.json", init=False)


def dies_while_growing(launch, place, victim):
    if launch.rank == victim:
        start = Job.__init__
        # The newcomer dies in its first start-up, and a member in its second.
        starts = iter([start] * (victim < 3) + [lambda *_: die()])
        Job.__init__ = lambda *arguments, **options: next(starts)(*arguments, **options)
    if launch.rank == 3:
        elastic.join(place)
    else:
        init_on_rank_0s_store(launch, 3)
        while not elastic.grow(place):
            time.sleep(0.02)
        # If the leader died before its offer went out, the newcomer is still waiting.
        grow_to(3, place)
    alive, numbers = [rank for rank in range(4) if rank != victim], elastic.members()
    # In that case it takes the dead leader's number.
    assert numbers == alive or (victim, numbers) == (0, [1, 2, 0])
    check_world(numbers, numbers[alive.index(launch.rank)])


@exhaustive
@pytest.mark.parametrize("victim", [0, 1, 3])
def test_a_death_during_growth_costs_only_that_process(tmp_path, victim):
    results_without({victim}, dies_while_growing, layout("aabb"), tmp_path / "join.json", victim)


def ends_early(rank, place, destroys):
    assert not elastic.grow(place)
    if rank == 0:
        return dist.destroy_process_group() if destroys else None
    return raised_by(PeerError, "rank 0 on .* left the group after 1 coll", dist.barrier).ranks


@pytest.mark.parametrize("destroys", [True, pytest.param(False, marks=exhaustive)])
def test_a_rank_that_has_invited_others_still_leaves_in_good_order(tmp_path, destroys):
    assert run(ends_early, layout("ab"), tmp_path / "join.json", destroys) == [None, (0,)]


def posts_over_a_users_file(rank, file):
    warnings = []
    logging.getLogger("hetccl").addFilter(lambda record: warnings.append(record.getMessage()))
    assert not elastic.grow(file)
    assert not elastic.grow(file)
    dist.destroy_process_group()
    raised_by(ValueError, "something other than", elastic.join, file)
    return [warning for warning in warnings if "join" in warning]


def test_a_file_that_is_no_invitation_is_left_alone(tmp_path):
    file = tmp_path / "config.json"
    file.write_text('{"layers": 2}')
    [[warning]] = run(posts_over_a_users_file, layout("a"), file)
    assert "no process can join" in warning
    assert file.read_text() == '{"layers": 2}'
