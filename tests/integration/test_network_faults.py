"""Two hosts whose network flaps, loses a rail, or lets connections through only one way."""

import ctypes
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.harness import layout, run
from support.namespaces import command, two_hosts
from support.scenarios import Suite, eventually, meet, poison
from support.scenarios.faults import die_with_unread_messages, raised_by, survivors_of
from support.scenarios.resets import break_connections, hang_up

from hetccl.errors import PeerError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nft"), reason="needs nft")]

STORE, COUNT = "192.0.2.1", 1_000_003


@pytest.fixture
def hosts():
    with two_hosts("rail0") as made:
        yield made


def firewall(*rules):
    """Replaces this host's rules for incoming packets."""
    command("nft flush ruleset")
    command("nft add table inet wall")
    command("nft add chain inet wall in { type filter hook input priority 0 ; }")
    for rule in rules:
        command(f"nft add rule inet wall in {rule}")


def flap_at_first_use(launch, hosts):
    hosts.enter_once_running(launch.rank)
    firewall("iif != lo iifname != rail0 meta l4proto tcp reject with tcp reset")
    hosts.init(launch, STORE)
    meet()
    if launch.rank == 0:
        time.sleep(0.2)
        command("ip link set rail0 down")
        threading.Timer(3, command, ["ip link set rail0 up"]).start()
    else:
        time.sleep(0.5)
    start = time.monotonic()
    Suite().all_reduce(COUNT)
    assert time.monotonic() - start > 2


@pytest.mark.parametrize("interfaces", [pytest.param("", marks=pytest.mark.exhaustive), "rail"])
def test_a_flap_at_a_links_first_use_only_delays_the_call(hosts, interfaces):
    # This rail always refuses, which must not be taken for a death while the other is down.
    hosts.wire("rail1", "198.51.100.1/24", "198.51.100.2/24")
    run(flap_at_first_use, layout("ab", socket_ifname=interfaces), hosts, init=False)


def received(rail):
    [line] = [
        line for line in Path("/proc/thread-self/net/dev").read_text().splitlines() if rail in line
    ]
    return int(line.split()[1])


def rails_in_use(suite):
    before = {rail: received(rail) for rail in ("rail0", "rail1")}
    suite.all_reduce(COUNT)
    return [rail for rail in before if received(rail) - before[rail] > COUNT]


def repairs(kind):
    links = dist.group.WORLD.communicator.links.existing().values()
    return sum(link.repairs.counts[kind] for link in links)


def until_all(condition, suite):
    while True:
        suite.all_reduce(COUNT)
        holds = torch.tensor([int(bool(condition()))])
        dist.all_reduce(holds, dist.ReduceOp.MIN)
        if holds:
            return


def each_rail_fails_and_returns(launch, hosts):
    hosts.enter_once_running(launch.rank)
    hosts.init(launch, STORE)
    suite = Suite()
    suite.all_reduce(COUNT)
    assert rails_in_use(suite) == ["rail0", "rail1"]
    faults = {
        "rail0": (lambda: firewall("iif rail0 drop"), firewall),
        "rail1": (
            lambda: command("ip link set rail1 down"),
            lambda: command("ip link set rail1 up"),
        ),
    }
    for rail, (fail, repair) in faults.items():
        moves, returns = repairs("failovers"), repairs("failbacks")
        if launch.rank == 0:
            threading.Timer(0.02, fail).start()
        until_all(lambda moves=moves: repairs("failovers") > moves, suite)
        # Sends and receives make new links while the rail is down.
        suite.everything(COUNT // 4)
        assert rails_in_use(suite) == [other for other in faults if other != rail]
        if launch.rank == 0:
            repair()
        until_all(lambda: len(rails_in_use(suite)) == 2, suite)
        assert repairs("failbacks") > returns


def test_a_link_leaves_a_failed_rail_in_mid_call_and_takes_it_back(hosts):
    hosts.wire("rail1", "198.51.100.1/24", "198.51.100.2/24")
    run(each_rail_fails_and_returns, layout("ab", socket_ifname="rail"), hosts, init=False)


def behind_a_firewall(launch, hosts, closed, action):
    hosts.enter(launch.rank)
    if launch.rank == closed:
        firewall(f"iif rail0 tcp dport != 29500 tcp flags == syn {action}")
    hosts.init(launch, STORE)
    suite = Suite()
    suite.everything(20_003)
    meet()
    if launch.rank == 1 - closed:
        time.sleep(0.2)
        command("ss -Kt dport != :29500 sport != :29500")
    if launch.rank == closed:
        # Meanwhile the others' dials are refused, and this rank makes none.
        ctypes.PyDLL(None).sleep(2)
    suite.everything(20_003)
    Suite(dist.new_group()).all_reduce(COUNT)
    meet("before the kill")
    if launch.rank == closed:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    return raised_by(PeerError, "died", dist.all_reduce, poison(COUNT)).ranks


@pytest.mark.parametrize(
    ("closed", "action"),
    [
        (1, "reject with tcp reset"),
        (0, "reject"),
        pytest.param(1, "drop", marks=pytest.mark.exhaustive),
    ],
)
def test_a_host_that_accepts_no_connections_joins_heals_and_dies(hosts, closed, action):
    ranks = layout("abc")
    results = survivors_of(closed, behind_a_firewall, ranks, hosts, closed, action, init=False)
    assert results == [None if rank == closed else (closed,) for rank in range(3)]


def dies_unread(launch, hosts, victim, action, mishap):
    hosts.enter(launch.rank)
    if launch.rank == victim and action:
        firewall(f"iif rail0 tcp dport != 29500 tcp flags == syn {action}")
    hosts.init(launch, STORE)
    tree = dist.group.WORLD.job._services.control.tree
    assert eventually(lambda: tree._tripwires._connections)
    if launch.rank == victim and mishap == "a closed tripwire":
        break_connections([tree._tripwires._connections[0].line], hang_up)
        # Meanwhile this rank mends nothing, and the tripwire takes it for dead.
        ctypes.PyDLL(None).sleep(2)
    Suite().all_reduce(COUNT)
    meet("before the kill")
    time.sleep(0.2)
    if launch.rank == victim:
        die_with_unread_messages()
    time.sleep(0.3)
    # The control tree's connection gets unread bytes too.
    tree.tell_neighbours("no group", (0, ""))
    if mishap == "lost packets":
        # TCP repeats a close that was lost, but not a reset.
        threading.Timer(0.4, firewall, ["iif rail0 drop"]).start()
        threading.Timer(1, firewall).start()
    return raised_by(PeerError, "died", dist.all_reduce, poison(COUNT)).ranks


@pytest.mark.parametrize(
    ("victim", "action", "mishap"),
    [(0, "drop", ""), (1, "reject with tcp reset", "a closed tripwire"), (1, "", "lost packets")],
)
def test_a_death_that_resets_the_connections_is_seen(hosts, victim, action, mishap):
    results = survivors_of(
        victim, dies_unread, layout("ab"), hosts, victim, action, mishap, init=False
    )
    assert results[1 - victim] == (victim,)
