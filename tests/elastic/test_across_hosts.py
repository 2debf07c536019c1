"""Shrinking and growing between hosts, which are network namespaces."""

import math
import socket
import struct
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from network import command
from support.harness import layout, run
from support.namespaces import two_hosts
from support.scenarios import Suite
from support.scenarios.faults import raised_by
from support.scenarios.regrouping import (
    check_world,
    die,
    grow_to,
    keep_reducing,
    results_without,
)
from support.scenarios.resets import break_connections, breaking_connections, own_lines

from hetccl import elastic
from hetccl.bootstrap import redial
from hetccl.bootstrap.mender import Mender
from hetccl.errors import CallTimeoutError, HetcclError, PeerError
from hetccl.fault.tree import _Neighbour

STORE = "192.0.2.1"


@pytest.fixture
def hosts():
    with two_hosts("wire0") as made:
        yield made


def meet(folder, name, launch, count):
    """A barrier that needs no network."""
    store = dist.FileStore(str(folder / name))
    store.set(str(launch.rank), "")
    store.wait([str(rank) for rank in range(count)])


def replaced_on_another_host(launch, hosts, folder):
    if launch.rank == 4:
        hosts.enter(launch.rank)
        elastic.join(folder / "join.json")
    else:
        launch.size = 4
        hosts.init(launch, STORE)
        meet(folder, "ready", launch, 4)
        if launch.rank == 0:
            die()
        raised_by(PeerError, "rank 0 on .* died", keep_reducing)
        elastic.shrink()
        check_world([1, 2, 3], launch.rank)
        grow_to(4, folder / "join.json")
    check_world([1, 2, 3, 0], launch.rank % 4)


@pytest.mark.slow
def test_the_stores_host_is_replaced_over_tcp(hosts, tmp_path):
    results_without({0}, replaced_on_another_host, layout("aabab"), hosts, tmp_path)


def dies_with_resets(launch, hosts, folder):
    """Rank 3 is on the other host, has no neighbour but rank 0, and can never prove its death."""
    redial.REFUSAL_SECONDS = math.inf
    hosts.init(launch, STORE)
    dist.barrier()
    meet(folder, "ready", launch, 4)
    if launch.rank == 0:
        # A process that dies with unread bytes resets its connections, and does not close them.
        linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
        break_connections(own_lines(), lambda sock: sock.setsockopt(*linger))
        die()
    raised_by(PeerError, "rank 0 on .* died", keep_reducing)
    elastic.shrink()
    check_world([1, 2, 3], launch.rank)


@pytest.mark.slow
def test_a_rank_that_only_sees_a_reset_is_told_of_the_death(hosts, tmp_path):
    results_without({0}, dies_with_resets, layout("abcd"), hosts, tmp_path)


def replaced_among_resets(launch, hosts, folder):
    menders, start = [], Mender.start
    Mender.start = lambda mender: (menders.append(mender), start(mender))

    def every_line():
        return [line for mender in menders for line in list(mender._lines.values())]

    with breaking_connections(launch.rank, 0.1, every_line) as broken:
        replaced_on_another_host(launch, hosts, folder)
    return sum(broken)


@pytest.mark.exhaustive
def test_a_rank_is_replaced_while_connections_are_reset(hosts, tmp_path):
    assert sum(results_without({0}, replaced_among_resets, layout("aabab"), hosts, tmp_path)) > 20


def cut_in_two(launch, hosts, folder):
    """Ranks 0 and 2 are on one side, and rank 1 on the other."""
    hosts.init(launch, STORE)
    dist.barrier()
    meet(folder, "ready", launch, 3)
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    if launch.rank == 1:
        command("ip link set wire0 down")
    meet(folder, "cut", launch, 3)
    raised_by(CallTimeoutError, "waited", keep_reducing, within=20)
    patience = timedelta(seconds=4)
    if launch.rank == 1:
        raised_by(HetcclError, "pass min_size", elastic.shrink, timeout=patience, within=30)
    else:
        elastic.shrink(timeout=patience)
        dist.group.WORLD.set_timeout(timedelta(seconds=60))
        check_world([0, 2], launch.rank)
    meet(folder, "shrunk", launch, 3)
    if launch.rank == 1:
        command("ip link set wire0 up")
        elastic.join(folder / "join.json")
    grow_to(3, folder / "join.json")
    check_world([0, 2, 1], launch.rank)


@pytest.mark.exhaustive
def test_only_the_larger_side_of_a_cut_goes_on_and_the_other_joins_later(hosts, tmp_path):
    run(cut_in_two, layout("aba"), hosts, tmp_path, init=False)


def cut_off_in_a_later_world(launch, hosts, folder):
    """When the cut ends, rank 1 finds that the others' listeners of that world have closed."""
    hosts.init(launch, STORE)
    elastic.shrink()
    dist.barrier()
    world = dist.group.WORLD
    meet(folder, "ready", launch, 3)
    if launch.rank == 1:
        command("ip link set wire0 down")
    meet(folder, "cut", launch, 3)
    if launch.rank != 1:
        # The kernel would go on trying to deliver the goodbyes for minutes. A long cut loses them.
        neighbours, send = world.job._services.control.tree._neighbours, _Neighbour.send
        cut_off = [each for each in neighbours if each.rank == 1]
        _Neighbour.send = lambda to, message: to in cut_off or send(to, message)
        # Rank 2 comes in time, but while rank 0 is waiting for rank 1's answer.
        time.sleep(0.2 * launch.rank)
        elastic.shrink(timeout=timedelta(seconds=1.5))
        while world.job.door.listener.mender._thread.is_alive():
            time.sleep(0.05)
    meet(folder, "shrunk", launch, 3)
    if launch.rank == 1:
        command("ip link set wire0 up")
        raised_by(PeerError, "died|lost", keep_reducing, within=30)
        while world.job.dead_ranks() != {0, 2}:
            time.sleep(0.05)
        raised_by(HetcclError, "gone on without member 1", elastic.shrink, within=30)
    meet(folder, "done", launch, 3)


@pytest.mark.exhaustive
def test_a_rank_that_was_cut_off_does_not_go_on_alone_after_the_cut(hosts, tmp_path):
    run(cut_off_in_a_later_world, layout("aba"), hosts, tmp_path, init=False, limit=50)


def without_the_stores_interface(launch, hosts, folder):
    hosts.init(launch, STORE)
    meet(folder, "ready", launch, 3)
    if launch.rank == 1:
        command("ip link delete wire0")
    meet(folder, "cut", launch, 3)
    Suite(dist.new_group()).everything(301)
    dist.barrier()


@pytest.mark.slow
def test_groups_are_made_after_the_stores_interface_is_lost(hosts, tmp_path):
    hosts.wire("data0", "198.51.100.1/24", "198.51.100.2/24")
    ranks = layout("aab", socket_ifname="data0")
    run(without_the_stores_interface, ranks, hosts, tmp_path, init=False, timeout=20)
