"""torch 2.14's `reconfigure`. Under an older torch, the tests make its options themselves."""

import json
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist
from support.harness import layout, run, store_of
from support.scenarios import Suite
from support.scenarios.faults import raised_by
from support.scenarios.regrouping import barrier, lose, results_without

from hetccl import elastic
from hetccl.c10d import creation
from hetccl.errors import CallTimeoutError

IS_TORCHS = hasattr(dist, "_reconfigure")


def init_alone(launch):
    """Makes a world that is yet to be configured, and returns every process's handle."""
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    if IS_TORCHS:
        dist.init_process_group("hetccl", enable_reconfigure=True, **alone)
        assert dist._supports_reconfigure()
        handle = dist._get_reconfigure_handle()
    else:
        create = creation.create_group

        def with_the_flag(request, *rest):
            fields = {name: getattr(request, name) for name in dir(request) if name[0] != "_"}
            return create(SimpleNamespace(**fields, enable_reconfigure=True), *rest)

        with mock.patch.object(creation, "create_group", with_the_flag):
            dist.init_process_group("hetccl", **alone)
        handle = dist.group.WORLD.get_reconfigure_handle()
    handles = store_of(launch, "handles")
    handles.set(str(launch.rank), handle)
    return [handles.get(str(rank)).decode() for rank in range(launch.size)]


def reconfigure(uuid, handles, timeout=None):
    if IS_TORCHS:
        return dist._reconfigure(uuid, handles, timeout=timeout).wait()
    options = SimpleNamespace(uuid=uuid, handles=handles, timeout=timeout)
    return dist.group.WORLD.reconfigure(options).wait()


def changes_in_place(launch):
    handles, me = init_alone(launch), launch.rank
    world = dist.group.WORLD
    raised_by(ValueError, "no members until", dist.barrier)
    for uuid, processes in enumerate([[0, 1, 2], [2, 1], [3, 1, 2]]):
        if me in processes:
            reconfigure(uuid, [handles[process] for process in processes])
            assert (dist.get_rank(), dist.get_world_size()) == (processes.index(me), len(processes))
            Suite().everything(301)
            Suite(dist.new_group()).all_reduce(9)
            if uuid == 0:
                lose(launch, 0, processes)
    reconfigure(7, set(handles[1:]))
    assert dist.get_rank() == sorted(handles[1:]).index(handles[me])
    Suite().everything(11)
    assert dist.group.WORLD is world
    dist.destroy_process_group()


@pytest.mark.slow
def test_the_world_loses_and_gains_ranks_in_place():
    results_without({0}, changes_in_place, layout("aabb"))


def given_bad_handles(launch):
    mine, theirs = init_alone(launch)[:: 1 - 2 * launch.rank]
    if launch.rank == 0:
        reconfigure(1, [mine])
        for words, (uuid, handles) in {
            "uuid=1 before": (1, [mine]),
            "one handle twice": (2, [mine, mine]),
            "that of this process": (2, [theirs]),
            "not one of hetccl": (2, [mine, json.dumps({"door": {"port": 1}, "secret": ""})]),
        }.items():
            raised_by(ValueError, words, reconfigure, uuid, handles)
        raised_by(ValueError, "use dist._reconfigure", elastic.shrink)
        Suite().all_reduce(5)
        brief = timedelta(seconds=0.1)
        raised_by(CallTimeoutError, r"ranks \[1\] did not", reconfigure, 2, [mine, theirs], brief)
        reconfigure(3, [mine])
        Suite().all_reduce(5)
    barrier(launch, "done", range(2))


def test_bad_handles_change_nothing_and_a_failed_attempt_can_be_followed_by_another():
    run(given_bad_handles, layout("ab"), init=False)
