"""An `rdma` link loses rails and takes them back, on the verbs double. Every value is checked."""

import os
import platform
import re
import signal
import threading
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from hetccl.backends.cuda import CudaBackend
from hetccl.transports.rdma import handshake, sharing
from support.doubles import nvrtc
from support.doubles.nics import UNUSED_GID, outage, with_nics
from support.harness import each_with, layout, on_doubles, outcomes, run, running_late
from support.scenarios import (
    Suite,
    device,
    in_place,
    meet,
    raises_within,
    reduce_until_it_raises,
    registered,
    same,
    values,
)
from support.scenarios.caches import BulkTraffic
from support.scenarios.rail_faults import links, listen, repairs, repeat, through_an_outage
from support.scenarios.rdma_scenarios import pose_as_own_host
from support.scenarios.resets import breaking_connections
from test_rdma import forced
from test_rdma_in_place import ROOMY

from hetccl._core import RING_SLOTS
from hetccl.errors import CallTimeoutError, PeerError

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def hurried(launch, function, *arguments):
    """Runs a scenario with the proxies' clocks five times as fast, and returns its result."""
    sharing.TICK_SECONDS, handshake._GRACE_SECONDS = 0.02, 1.0
    # The CUDA double poses as a Hopper, which needs no flush unless its host is an Arm.
    platform.machine = lambda: "aarch64"
    pose_as_own_host(launch)
    launch.init()
    return function(launch.rank, *arguments)


def heal(function, ranks, *arguments, **options):
    return run(hurried, ranks, function, *arguments, init=False, **options)


def two_hosts(folder, rails, devices="cpu cpu", settings=(), **behaviour):
    ranks = each_with(on_doubles(layout("ab", **dict(settings)), devices), ROOMY)
    return with_nics(running_late(ranks), folder, counts=[rails, rails], **behaviour)


def stripes_after_an_outage(rank, folder, fault):
    """Also returns how many queue pairs carry this rank's stripes once the rail has returned."""
    found = through_an_outage(rank, partial(outage, folder, fault, "mlx5_0"))
    meet("the rail has returned")
    (log := Path(folder, f"sysfs{rank}/stripes")).write_text("")
    Suite().all_reduce(3_000_001)
    meet("the stripes have gone")
    return *found, len(set(log.read_text().split()))


@pytest.mark.parametrize(
    "fault",
    [pytest.param("late", marks=slow), pytest.param("silent", marks=exhaustive)],
)
def test_a_link_leaves_a_rail_and_takes_it_back(fault, tmp_path):
    for _, counts, lines, pairs in heal(
        stripes_after_an_outage, two_hosts(tmp_path, 2), tmp_path, fault
    ):
        assert counts["failovers"] == counts["failbacks"] == len(lines) / 2 and pairs == 2
        rail = r"from mlx5_0:1 \(GID ::ffff:192.0.2.\d+\) to mlx5_0:1 \(GID .*\) of rank"
        assert re.search(
            f"link to rank . on .* lost a rail, and uses 1 of its 2 .*{rail}", lines[0]
        )
        assert re.search(f"has taken back the rail {rail} .* uses 2 of its 2", lines[-1])


def reuses_a_tensor(rank, folder, fault):
    """A broadcast lands in a tensor in spite of the fault, and rank 1 then overwrites that.

    Returns the failovers of each link.
    """
    Suite().all_reduce(1)
    tensor = registered.registered(values(rank, 2 * in_place.LONG).to(device()))
    dist.broadcast(tensor, 0)
    tensor.cpu()
    meet()
    with nullcontext() if rank else outage(folder, fault, "mlx5_0"):
        meet("the outage begins")
        for salt in range(1, 6):
            dist.broadcast(tensor.copy_(values(rank, len(tensor), salt=salt)), 0)
            same(tensor, values(0, len(tensor), salt=salt))
        tensor.fill_(-1).cpu()
        repeat(
            partial(time.sleep, 0.02), lambda: all(k.repairs.counts["failovers"] for k in links())
        )
    # A write that the network has held back comes now.
    time.sleep(0.2)
    same(tensor, torch.full((len(tensor),), -1.0))
    meet("the tensor has been looked at")
    return [link.repairs.counts["failovers"] for link in links()]


@pytest.mark.parametrize("fault", [pytest.param("silent", marks=slow), "unacknowledged"])
def test_no_write_lands_late_or_twice_and_an_idle_link_moves_too(fault, tmp_path):
    for failovers in heal(reuses_a_tensor, two_hosts(tmp_path, 2), tmp_path, fault):
        assert len(failovers) == 2 and all(failovers)


@contextmanager
def broadcasts_in_an_outage(rank, folder, fault):
    """Gives the first rail a fault, and yields a function that makes and checks a broadcast."""
    broadcast = partial(Suite().broadcast, 1000, root=0)
    broadcast()
    meet()
    with nullcontext() if rank else outage(folder, fault, "mlx5_0"):
        meet("the outage begins")
        yield broadcast
        meet("the outage ends")


def sends_through(rank, folder, fault):
    with broadcasts_in_an_outage(rank, folder, fault) as broadcast:
        repeat(broadcast, lambda: repairs()["failovers"])
        # Twice round the ring, which stalls if a credit has not been made good.
        for _ in range(2 * RING_SLOTS):
            broadcast()
    return repairs()["failovers"]


@slow
def test_a_message_that_was_acknowledged_is_kept_though_its_flush_fails(tmp_path):
    ranks = two_hosts(tmp_path, 2, "cpu cuda:0", needs_flush=True)
    assert all(heal(sends_through, ranks, tmp_path, "unflushed"))


@slow
def test_a_credit_that_is_acknowledged_and_lost_costs_only_its_rail(tmp_path):
    assert all(heal(sends_through, two_hosts(tmp_path, 2), tmp_path, "swallowed-empty"))


def sends_until_it_raises(rank, folder, fault):
    with broadcasts_in_an_outage(rank, folder, fault) as broadcast:
        for _ in range(2000):
            broadcast()


@slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("swallowed", "acknowledged a message, and then lost it"), ("denied", "reach the memory")],
)
def test_a_fault_that_no_other_rail_can_mend_fails_the_group(fault, cause, tmp_path):
    ranks = two_hosts(tmp_path, 2)
    for raised in outcomes(hurried, ranks, sends_until_it_raises, tmp_path, fault, init=False)[0]:
        assert isinstance(raised.error, PeerError) and cause in str(raised.error), raised.trace


def goes_on_for_a_while(rank):
    suite, end = Suite(), time.monotonic() + 1
    repeat(lambda: suite.all_reduce(1000), lambda: time.monotonic() > end)
    return repairs()


@slow
def test_a_rail_that_cannot_reach_the_slots_is_never_taken(tmp_path):
    with outage(tmp_path, "denied", "mlx5_1"):
        assert heal(goes_on_for_a_while, two_hosts(tmp_path, 2)) == [{}, {}]


@contextmanager
def port_down(folder):
    """Rank 0's only port goes down, and returns with its GID at another index."""
    port = Path(folder, "sysfs0/class/infiniband/mlx5_0/ports/1")
    (port / "state").write_text("1: DOWN\n")
    with outage(folder, "silent", "mlx5_0"):
        (port / "gids/1").write_text((port / "gids/0").read_text())
        (port / "gid_attrs/types/1").write_text("RoCE v2\n")
        (port / "gids/0").write_text(UNUSED_GID)
        yield
    (port / "state").write_text("4: ACTIVE\n")


@slow
def test_a_link_with_no_rail_goes_over_tcp_until_its_port_returns(tmp_path):
    results = heal(through_an_outage, two_hosts(tmp_path, 1), partial(port_down, tmp_path))
    for (_, _, lines), cause in zip(results, ("is down", "at its other end"), strict=True):
        assert re.search(f"goes over TCP until a rail returns: .*{cause}", lines[0])
        assert "uses 1 of its 1" in lines[-1]


def in_place_over_tcp(rank, folder):
    """The link for long messages is made during the outage."""
    Suite().all_reduce(1)
    meet()
    with nullcontext() if rank else outage(folder, "lost", "mlx5_0"):
        meet("the outage begins")
        used = in_place.every_verb(rank)
        assert repairs()["failovers"] and not repairs()["failbacks"]
        meet("the outage ends")
    repeat(lambda: Suite().all_reduce(100_003), lambda: repairs()["failbacks"])
    return used


@slow
def test_messages_are_lent_and_land_over_tcp(tmp_path):
    used = heal(in_place_over_tcp, two_hosts(tmp_path, 1), tmp_path)
    assert used == [in_place.BETWEEN_TWO] * 2


def waits_for_a_rail(rank, folder):
    """The only rail is down for a second, and later for longer than the timeout."""
    CudaBackend.export_ipc = Mock(side_effect=RuntimeError("no IPC"))
    suite, lines = Suite(), listen()
    suite.all_reduce(100_003)
    meet()

    def lose_the_rail():
        with outage(folder, "lost", "mlx5_0"):
            has_begun.set()
            time.sleep(1)

    if rank == 0:
        has_begun = threading.Event()
        threading.Thread(target=lose_the_rail).start()
        has_begun.wait()
    meet("the rail is down")
    suite.all_reduce(100_003)
    assert not Path(folder, "outage-mlx5_0").exists()
    dist.group.WORLD.communicator.health.set_timeout(0.5)
    meet("the rail is back")
    Path(folder, "cut").touch()
    with pytest.raises(CallTimeoutError):
        reduce_until_it_raises(100_003)
    return next(line for line in lines if "has lost a rail" in line)


@slow
@pytest.mark.parametrize(
    ("devices", "settings", "why"),
    [
        ("cpu cpu", {"transport": "rdma"}, "has HETCCL_TRANSPORT=rdma"),
        ("cpu cuda:0", {}, "no other process can map rank 1's slots .*no IPC"),
    ],
)
def test_a_link_that_may_not_use_tcp_waits_for_a_rail(devices, settings, why, tmp_path):
    ranks = with_nics(on_doubles(layout("ab", **settings), devices), tmp_path)
    for line in heal(waits_for_a_rail, ranks, tmp_path):
        assert re.search(f"waits for a rail until the timeout, and avoids TCP .*{why}", line)


def begins_without_a_rail(rank, folder, fault):
    suite = Suite()
    with nullcontext() if rank else outage(folder, fault, "mlx5_1"):
        meet()
        suite.all_reduce(3_000_001)
        before = set(Path(folder, f"sysfs{rank}/stripes").read_text().split())
        meet("the outage ends")
    repeat(lambda: suite.all_reduce(3_000_001), lambda: repairs()["failbacks"])
    suite.all_reduce(3_000_001)
    return len(before), len(set(Path(folder, f"sysfs{rank}/stripes").read_text().split()))


@slow
@pytest.mark.parametrize("fault", ["lost", "refused"])
def test_a_rail_that_was_down_when_the_link_was_made_is_taken_later(fault, tmp_path):
    assert heal(begins_without_a_rail, two_hosts(tmp_path, 2), tmp_path, fault) == [(1, 2)] * 2


def first_call_in_a_flap(rank, folder):
    with nullcontext() if rank else port_down(folder):
        meet()
        call = threading.Thread(target=lambda: done.append(Suite().all_reduce(1000)))
        done = []
        call.start()
        time.sleep(0.5)
        assert not done
        meet("the flap ends")
    call.join()
    return len(done)


@slow
def test_a_link_is_made_though_its_only_port_flaps_just_then(tmp_path):
    assert run(first_call_in_a_flap, with_nics(forced("ab"), tmp_path), tmp_path) == [1, 1]


def dies_without_a_rail(rank, folder):
    Suite().all_reduce(1000)
    meet()
    Path(folder, "cut").touch()
    repeat(lambda: Suite().all_reduce(1000), lambda: repairs()["failovers"])
    if rank == 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    raises_within(2.2, PeerError, "rank 1 on .* died", reduce_until_it_raises)
    return "raised"


@slow
def test_a_death_is_raised_while_a_link_has_no_rail(tmp_path):
    ranks = two_hosts(tmp_path, 1)
    results, codes = outcomes(hurried, ranks, dies_without_a_rail, tmp_path, init=False)
    assert (results, codes) == (["raised", None], [0, -signal.SIGKILL])


def slower_than_the_patience(rank, folder):
    Suite().broadcast(100_003, root=0)
    meet()
    return repairs()


@exhaustive
def test_a_rail_that_is_only_very_slow_still_delivers(tmp_path):
    """Each write takes three times as long as the proxy first waits for one."""
    ranks = two_hosts(tmp_path, 1, settings={"transport": "rdma"}, lag=0.9)
    for counts in heal(slower_than_the_patience, ranks, tmp_path):
        assert counts["failovers"] >= 1


def among_mishaps(rank, folder, least):
    """Makes calls of every kind, beside bulk transfers, until there have been `least` faults."""
    suite, bulk = Suite(), BulkTraffic()
    in_place.slots_used_by = lambda call, name: call()

    def calls():
        transfer = bulk.start(2401)
        suite.all_reduce(1_000_003, dtype=torch.int32)
        transfer.result()
        in_place.every_verb(rank)
        suite.everything(1001)

    calls()
    meet()
    (log := Path(folder, "mishaps")).touch()

    def has_had_all():
        has_each = all(repairs()[kind] for kind in ("reconnects", "failovers", "failbacks"))
        return has_each and len(log.read_text().split()) >= least

    # The lifelines are reset too, in the middle of checks and of messages over TCP.
    with breaking_connections(rank, every=0.3):
        repeat(calls, has_had_all, seconds=40 + least)
    return repairs()


def survives_mishaps(folder, rails, devices, seed, least):
    chance = {"mishaps": 0.02, "seed": seed, "needs_flush": True}
    ranks = two_hosts(folder, rails, devices, **chance)
    print(heal(among_mishaps, ranks, folder, least, limit=90 + least))


@slow
@pytest.mark.parametrize(
    "devices", ["cpu cpu", pytest.param("cuda:0 cuda:1", marks=nvrtc.needs_compiler)]
)
def test_every_value_is_right_among_random_faults(devices, tmp_path):
    survives_mishaps(tmp_path, 3, devices, seed=0, least=8)


@exhaustive
@nvrtc.needs_compiler
@pytest.mark.parametrize("rails", [1, 2, 4])
@pytest.mark.parametrize("devices", ["cpu cpu", "cuda:0 cpu", "cuda:0 cuda:1"])
def test_every_value_is_right_among_many_random_faults(devices, rails, tmp_path):
    survives_mishaps(tmp_path, rails, devices, seed=rails, least=120)
