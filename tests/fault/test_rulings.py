"""Survivors blame the same ranks, when several ranks are lost at once."""

import os
import signal
import time

import pytest
import torch.distributed as dist
from support.harness import layout
from support.namespaces import two_hosts
from support.scenarios import Suite
from support.scenarios.faults import raised_by
from support.scenarios.regrouping import die, keep_reducing, results_without

from hetccl.c10d.gathering import gather_json
from hetccl.errors import PeerError
from hetccl.fault import rulings, tree

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def meet(folder, name, rank, ranks):
    """A barrier that needs no network."""
    store = dist.FileStore(str(folder / name))
    store.set(str(rank), "")
    store.wait([str(each) for each in ranks])


def tell_the_root_slowly():
    """Makes rank 1, which is the parent of ranks 5 and 6, hear of their loss long before rank 0."""
    send = tree._Neighbour.send

    def slowly(neighbour, message):
        time.sleep(0.5 * (neighbour.rank == 0 and "notice" in message))
        send(neighbour, message)

    tree._Neighbour.send = slowly


def lost_at_once(launch, folder, victims, how, hosts=None):
    # A busy machine must not make a rank give up on the root.
    rulings.PATIENCE_SECONDS = 20
    hosts.init(launch, "192.0.2.1") if hosts else launch.init()
    if launch.rank == 1:
        tell_the_root_slowly()
    meet(folder, "ready", launch.rank, range(launch.size))
    rest = [rank for rank in range(launch.size) if rank not in victims]
    if launch.rank in victims:
        time.sleep(0.15 * (launch.rank < 5))
        return die() if how == "killed" else dist.group.WORLD.abort()
    error = raised_by(PeerError, "died|aborted", keep_reducing, within=15)
    assert raised_by(PeerError, "died|aborted", dist.barrier).ranks == error.ranks
    assert all(f"rank {rank} on" in str(error) for rank in error.ranks)
    meet(folder, "raised", launch.rank, rest)
    return error.ranks


@pytest.mark.parametrize(
    ("victims", "how"),
    [
        pytest.param({0, 5}, "killed", marks=slow, id="the root and a leaf"),
        pytest.param({2, 5}, "killed", marks=exhaustive, id="two leaves"),
        pytest.param({0, 1}, "killed", marks=exhaustive, id="the root and its heir"),
        pytest.param({2, 5}, "aborts", marks=slow, id="two aborts"),
    ],
)
def test_survivors_blame_the_same_ranks(tmp_path, victims, how):
    dead = victims if how == "killed" else ()
    results = results_without(dead, lost_at_once, layout("aaabbbb"), tmp_path, victims, how)
    (blamed,) = set(results) - {None}
    assert blamed and set(blamed) <= victims


@exhaustive
def test_survivors_blame_the_same_ranks_when_a_whole_host_is_killed(tmp_path):
    victims = {0, 2, 4, 6}
    with two_hosts("wire0") as hosts:
        arguments = tmp_path, victims, "killed", hosts
        (blamed,) = set(results_without(victims, lost_at_once, layout("ab" * 4), *arguments))
    assert blamed and set(blamed) <= victims


def under_a_frozen_root(launch, folder):
    launch.init()
    pids, pair = gather_json(os.getpid()), dist.new_group([1, 5])
    meet(folder, "ready", launch.rank, range(6))
    if launch.rank == 1:
        os.kill(pids[0], signal.SIGSTOP)
        os.kill(pids[5], signal.SIGKILL)
        try:
            assert raised_by(PeerError, "died", Suite(pair).all_reduce, 9).ranks == (5,)
        finally:
            os.kill(pids[0], signal.SIGCONT)
    meet(folder, "raised", launch.rank, range(5))
    time.sleep(30 * (launch.rank == 5))


@exhaustive
def test_a_death_is_raised_though_the_root_is_frozen(tmp_path):
    results_without({5}, under_a_frozen_root, layout("aaabbb"), tmp_path)


def test_a_docket_rules_once_on_each_loss_in_the_order_of_the_news():
    docket = rulings.Docket()
    failed = {"type": "failed", "group": "g", "error": "PeerError", "cause": "x", "ranks": [3]}
    for notice in (
        {"type": "died", "rank": 7},
        failed,
        {**failed, "ranks": [4]},
        {**failed, "group": "h", "error": "MismatchError"},
        {**failed, "group": "i"},
        {"type": "died", "rank": 2},
        {"type": "died", "rank": 9},
        {"type": "exited", "rank": 1},
        {"type": "deaths ruled", "ranks": [9]},
        {**failed, "type": "failure ruled", "group": "i"},
    ):
        docket.note(notice)
    assert docket.due(is_root=True) < docket.due(is_root=False) < time.monotonic() + 1
    deaths = {"type": "deaths ruled", "ranks": [2, 7]}
    assert docket.rule() == [deaths, {**failed, "type": "failure ruled"}]
    assert docket.rule() == [] and docket.due(is_root=True) == float("inf")
