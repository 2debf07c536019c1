"""Ranks that die, at any moment; and the survivors going on."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from support import CHECKOUT
from support.harness import layout, outcomes, run
from support.scenarios import Suite, faults, meet, poison
from support.scenarios.faults import raised_by, signal_later, survivors_of

from hetccl.c10d.gathering import gather_json
from hetccl.errors import CallTimeoutError, PeerError


@pytest.mark.parametrize(
    ("settings", "victim", "when"),
    [
        ({"transport": "shm"}, 0, "with a forked worker"),
        ({"transport": "tcp"}, 5, "in a call"),
        pytest.param({"library": "gloo"}, 1, "idle", marks=pytest.mark.slow),
    ],
)
def test_every_survivor_names_a_dead_rank(settings, victim, when):
    survivors_of(victim, faults.killed, layout("aaabbb", **settings), victim, when)


def killed_at_start_up(launch, victim, late):
    """The victim dies while all wait for the late rank, which is then told too."""
    if launch.rank == victim:
        signal_later(0.7, signal.SIGKILL)
    time.sleep(1.5 * (launch.rank == late))
    error = raised_by(PeerError, f"rank {victim} on .* died", launch.init)
    assert error.ranks == (victim,)


@pytest.mark.parametrize(
    ("victim", "late"),
    [(0, 2), pytest.param(2, 1, marks=pytest.mark.slow), (5, 1)],
    ids=["root", "leaf", "orphan"],
)
def test_a_death_at_start_up(victim, late):
    survivors_of(victim, killed_at_start_up, layout("aaabbb"), victim, late, init=False)


def never_starts(launch):
    if launch.rank != 1:
        error = raised_by(CallTimeoutError, r"ranks \[1\] did not join .* 1 s", launch.init)
        assert error.ranks == (1,)
        return "raised"


def test_a_rank_that_never_starts_is_named_at_the_timeout():
    assert outcomes(never_starts, layout("aab"), init=False, timeout=1)[0] == [
        "raised",
        None,
        "raised",
    ]


def the_stores_host_dies(launch, when):
    ports = dist.TCPStore("127.0.0.1", launch.port)
    if launch.rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ports.set("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(ports.get("port")))

    def live():
        size = launch.size + (when == "at start-up")
        dist.init_process_group("hetccl", store=store, rank=launch.rank, world_size=size)
        time.sleep(9 * (launch.rank == 0))
        (dist.new_group if when == "making a group" else dist.barrier)()

    if launch.rank == 0:
        signal_later(1, signal.SIGKILL)
    raised_by(PeerError, "rank 0 on .* died", live)


@pytest.mark.parametrize("when", ["at start-up", "making a group", "in a call"])
def test_the_stores_host_dies(when):
    survivors_of(0, the_stores_host_dies, layout("aab"), when, init=False)


def goes_on(launch):
    launch.init()
    meet()
    if launch.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    error = raised_by(PeerError, "rank 1", dist.barrier)
    rest = [rank for rank in range(launch.size) if rank not in error.ranks]
    Suite(dist.new_group(rest, timedelta(seconds=30))).everything(99)
    dist.destroy_process_group()
    launch.rank, launch.size = rest.index(launch.rank), len(rest)
    launch.init()
    Suite().everything(99)


def test_survivors_form_a_subgroup_and_then_a_smaller_world():
    survivors_of(1, goes_on, layout("aaab", library="gloo"), init=False)


@pytest.mark.slow
def test_the_example_survives_a_death():
    example = CHECKOUT / "examples" / "survive.py"
    output = subprocess.check_output([sys.executable, example], text=True, timeout=120)
    assert output.count("rank 0 on") == 3
    assert output.count("ended step 10 among [1, 2, 3], at 2.0") == 3


def killed_with_its_only_neighbour(rank):
    pair = dist.new_group([0, 5])
    pids = gather_json(os.getpid())
    meet()
    time.sleep(0.3)
    if rank == 0:
        os.kill(pids[1], signal.SIGKILL)
        os.kill(pids[5], signal.SIGKILL)
        raised_by(PeerError, "rank 5 on .* died", dist.recv, poison(1), None, pair)
        return "raised"
    time.sleep(1)


def test_a_death_that_no_living_neighbour_sees():
    assert outcomes(killed_with_its_only_neighbour, layout("aaabbb"), limit=20)[0][0] == "raised"


def leaves_while_the_tree_heals(rank):
    group = dist.group.WORLD
    # As many as a thousand ranks with six groups each would leave behind.
    for index in range(6000 * (rank == 0)):
        notice = {"type": "left", "group": "other", "rank": 99 + index, "last": ["x" * 300]}
        group.job._services.control.announce(notice)
    dist.barrier()
    time.sleep({1: 1.5, 5: 1.53}.get(rank, 3.5))
    if rank in (0, 3):
        dist.send(poison(1), 0) if rank else dist.recv(poison(1), 3)


@pytest.mark.slow
def test_a_clean_exit_is_never_taken_for_a_death():
    run(leaves_while_the_tree_heals, layout("aaabbb"))
