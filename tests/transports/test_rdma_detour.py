"""An `rdma` link that has no rail left goes on over TCP, also with slots in device memory."""

import logging
import os
import random
import re
import signal
import socket
import threading
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
import torch.distributed as dist
from hetccl.backends.cuda import CudaBackend
from hetccl.transports.rdma import carrier, client
from support.doubles import needs_vendor, nvrtc
from support.doubles.nics import outage, with_nics
from support.harness import layout, on_doubles, outcomes, run, running_late
from support.scenarios import (
    Suite,
    device,
    in_place,
    meet,
    rail_faults,
    raises_within,
    reduce_until_it_raises,
    same,
    synchronize,
    values,
)
from support.scenarios.rail_faults import copiers, links, listen, repairs, repeat
from support.scenarios.rdma_scenarios import has_ended, on_own_hosts, proxies
from support.scenarios.resets import break_connections, own_lines
from test_rdma_healing import heal, hurried, two_hosts

from hetccl.errors import PeerError

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@nvrtc.needs_compiler
@pytest.mark.parametrize(
    "devices",
    [
        pytest.param("cuda:1 cpu", marks=slow),
        pytest.param("rocm:2 cuda:1", marks=[exhaustive, needs_vendor("hip")]),
    ],
)
def test_slots_in_device_memory_go_over_tcp(devices, tmp_path):
    """A device has one hardware queue, in which a copy by the rank would be stuck."""
    ranks = running_late(on_doubles(layout("ab", ib_route="dma-buf"), devices), queues=1)
    scenario = rail_faults.device_memory_over_tcp, tmp_path, synchronize, 0.02
    run(on_own_hosts, with_nics(ranks, tmp_path), *scenario, init=False)


def loses_its_copier(rank, folder):
    """Rank 0's copier is killed among calls. The next one ends once the rail is back."""
    suite, lines = Suite(), listen()

    def call():
        suite.everything(300_001)

    call()
    meet()
    with nullcontext() if rank else outage(folder, "lost", "mlx5_0"):
        meet("the outage begins")
        call()
        if rank == 0:
            (first,) = copiers()
            threading.Timer(0.1, os.kill, (first, signal.SIGKILL)).start()
        repeat(call, lambda: any("has failed (it has died)" in line for line in lines), 60)
        call()
        meet("the outage ends")
    assert rank or copiers() not in ([], [first])
    repeat(call, lambda: not copiers(), 60)


@exhaustive
@nvrtc.needs_compiler
def test_a_copier_that_dies_is_replaced(tmp_path):
    heal(loses_its_copier, two_hosts(tmp_path, 1, "cuda:0 cpu"), tmp_path, limit=180)


def cannot_copy(rank, folder):
    """Rank 0's copier cannot map the slots. The rail returns once that has been warned of."""
    CudaBackend.handle = lambda backend, block: b"not a handle"
    suite, lines = Suite(), listen()
    suite.all_reduce(100_003)
    meet()
    held, warning = ExitStack(), "copies rank 0's device memory has failed .* HETCCL_IB_ROUTE=host"

    def end_the_outage():
        with held:
            while not any(re.search(warning, line) for line in lines):
                time.sleep(0.02)

    if rank == 1:
        held.enter_context(outage(folder, "lost", "mlx5_0"))
        threading.Thread(target=end_the_outage, daemon=True).start()
    meet("the outage begins")
    suite.all_reduce(100_003)
    assert not Path(folder, "outage-mlx5_0").exists()


@exhaustive
def test_a_link_whose_copier_fails_warns_and_waits_for_a_rail(tmp_path):
    heal(cannot_copy, two_hosts(tmp_path, 1, "cuda:0 cpu"), tmp_path)


def dies_on_the_detour(rank, folder):
    Suite().all_reduce(1000)
    meet()
    Path(folder, "cut").touch()
    meet("the rail is down")
    Suite().all_reduce(1000)
    meet("a call has gone over TCP")
    if rank == 1:
        Path(folder, "copier").write_text(str(*copiers()))
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    raises_within(2.2, PeerError, "rank 1 on .* died", reduce_until_it_raises)
    own = copiers()
    dist.destroy_process_group()
    return [has_ended(pid) for pid in (*own, Path(folder, "copier").read_text())]


@exhaustive
def test_no_copier_outlives_a_killed_rank_or_a_destroyed_group(tmp_path):
    ranks = two_hosts(tmp_path, 1, "cuda:0 cuda:1")
    results, codes = outcomes(hurried, ranks, dies_on_the_detour, tmp_path, init=False)
    assert (results, codes) == ([[True, True], None], [0, -signal.SIGKILL])


def leaves_as_the_rail_fails(rank, folder):
    """Groups are destroyed just after their last sends, before and after their links have moved."""
    Suite().all_reduce(1)
    groups = [dist.new_group() for _ in range(3)]
    for group in groups:
        Suite(group).ring(11)
    meet()
    Path(folder, "cut").touch()
    for salt, group in enumerate(groups):
        wanted = values(0, 1001, salt=salt)
        if rank == 0:
            dist.send(wanted.to(device()), 1, group)
        else:
            time.sleep(0.1 * salt)
            dist.recv(got := wanted.to(device()) * 0, 0, group)
            same(got, wanted)
        dist.destroy_process_group(group)
    Suite().all_reduce(1)
    dist.destroy_process_group()
    assert not proxies()


@pytest.mark.parametrize(
    "devices", [pytest.param("cpu cpu", marks=slow), pytest.param("cuda:0 cpu", marks=exhaustive)]
)
def test_a_group_that_is_destroyed_without_a_rail_delivers_its_last_sends(devices, tmp_path):
    heal(leaves_as_the_rail_fails, two_hosts(tmp_path, 1, devices), tmp_path)


def with_a_stuck_log(rank, folder):
    """Rank 0 takes no news from its proxy, as when a thread holds the GIL."""
    start, is_over = client.ProxyProcess._start, threading.Event()

    def with_little_room(proxy, control):
        control.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        start(proxy, control)

    client.ProxyProcess._start = with_little_room
    suites = [Suite(dist.new_group()) for _ in range(5)]
    for suite in suites:
        suite.ring(11)
    meet()
    if rank == 0:
        logging.getLogger("hetccl").addFilter(lambda record: is_over.wait())
    Path(folder, "cut").touch()
    for suite in suites:
        suite.ring(11)
    is_over.set()
    every = [k for each in suites for k in each.group.communicator.links.existing().values()]
    repeat(lambda: time.sleep(0.02), lambda: all(k.repairs.counts["failovers"] for k in every))


@slow
def test_links_move_though_their_rank_takes_no_news(tmp_path):
    heal(with_a_stuck_log, two_hosts(tmp_path, 1), tmp_path, timeout=20)


def cannot_resume(rank):
    Suite().all_reduce(1000)
    meet()
    if rank == 0:
        resume = carrier.ProxyCarrier.resume
        carrier.ProxyCarrier.resume = lambda self, sock, _: resume(self, sock, 1 << 40)
        (link,) = links()
        break_connections([line for line in own_lines() if line.repairs is link.repairs])
    raises_within(30, PeerError, "rank 0 .* its lifeline cannot go on", reduce_until_it_raises)


@slow
def test_a_lifeline_that_cannot_go_on_is_not_taken_for_a_death(tmp_path):
    heal(cannot_resume, two_hosts(tmp_path, 1))


def among_flaps(rank, folder, seed, least):
    """Each rail comes and goes by itself, while groups are made, used and destroyed."""
    in_place.slots_used_by = lambda call, name: call()
    is_over, flaps = threading.Event(), []

    def flap(nic):
        dice = random.Random(f"{seed} {nic}")
        while not is_over.wait(dice.choice((0.01, 0.1, 0.3, 1))):
            with outage(folder, dice.choice(("lost", "late", "unacknowledged", "silent")), nic):
                is_over.wait(dice.choice((0.01, 0.1, 0.5, 2)))
            flaps.append(nic)

    def calls():
        group = dist.new_group()
        for suite in (world, Suite(group, async_op=True)):
            suite.everything(1001)
            suite.all_reduce(600_001)
            suite.ring(600_001)
        in_place.every_verb(rank)
        assert {link.transport for link in group.communicator.links.existing().values()} == {"rdma"}
        dist.destroy_process_group(group)

    (world := Suite()).all_reduce(1)
    meet()
    threads = [threading.Thread(target=flap, args=(f"mlx5_{k}",)) for k in range(2 * (not rank))]
    for thread in threads:
        thread.start()
    try:
        repeat(calls, lambda: rank or len(flaps) >= least, seconds=150)
    finally:
        is_over.set()
    return repairs()


@exhaustive
@nvrtc.needs_compiler
@pytest.mark.parametrize(("devices", "seed"), [("cpu cpu", 0), ("cuda:0 cpu", 1)])
def test_every_value_is_right_while_both_rails_flap(devices, seed, tmp_path):
    ranks = two_hosts(tmp_path, 2, devices, needs_flush=True)
    for counts in heal(among_flaps, ranks, tmp_path, seed, 80, limit=240):
        print(counts)
        assert counts["failovers"] and counts["failbacks"]
