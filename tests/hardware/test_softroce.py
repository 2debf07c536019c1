"""The `rdma` transport on a real verbs stack: Soft-RoCE, in the guest of scripts/test-rdma."""

import ctypes
import gc
import logging
import os
import re
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hetccl.transports.rdma import ports
from hetccl.transports.rdma.client import ProxyProcess
from hetccl.transports.rdma.options import Options
from hetccl.transports.rdma.probe import order_for
from support import scenarios
from support.harness import layout, on_doubles, outcomes, run
from support.scenarios import (
    Suite,
    in_place,
    plans,
    rdma_scenarios,
    transport_suite,
)
from support.scenarios.rail_faults import through_an_outage
from support.scenarios.rdma_scenarios import with_warnings

from hetccl.errors import HetcclError

pytestmark = pytest.mark.skipif(
    "SOFTROCE_GUEST" not in os.environ, reason="needs Soft-RoCE: scripts/test-rdma"
)

PATIENCE = {"timeout": 240, "limit": 300}
PR_CAPBSET_DROP, CAP_IPC_LOCK = 24, 14


def ranks_of(domains, **settings):
    # Trying a Python that has no pyverbs takes seconds here, so only one test searches.
    usual = {"transport": "rdma", "ib_python": "/usr/bin/python3"}
    return layout(domains, **{**usual, "host_memory": "1M", "device_memory": "1M", **settings})


@pytest.fixture(autouse=True)
def patience_with_rails(monkeypatch):
    """An emulator on a busy host can stand still for longer than a rail is given to answer."""
    monkeypatch.setattr("hetccl.transports.rdma.handshake._GRACE_SECONDS", 10.0)
    monkeypatch.setattr("hetccl.transports.rdma.sharing.TICK_SECONDS", 0.3)


def shell(*commands):
    for command in commands:
        subprocess.run(command.split(), check=True)


@pytest.fixture
def second_nic():
    shell(
        "ip link add roce1 mtu 4200 type dummy",
        "ip address add 198.51.100.1/24 dev roce1",
        "ip address add 2001:db8::1/64 dev roce1 nodad",
        "ip link set roce1 up",
        "rdma link add rxe1 type rxe netdev roce1",
    )
    yield
    shell("rdma link delete rxe1", "ip link delete roce1")


def packets_sent(nic):
    counters = Path(f"/sys/class/infiniband/{nic}/ports/1/hw_counters")
    (counters / "lifespan").write_text("0")
    return int((counters / "sent_pkts").read_text())


@pytest.mark.parametrize("case", transport_suite.CASES, ids=lambda case: case.__name__)
def test_conformance(case):
    transport_suite.check(case, ranks_of("ab", host_memory="2M"), "rdma", **PATIENCE)


def test_every_collective_on_two_domains_of_two():
    ranks = ranks_of("aabb", ib_sl="3", ib_tc="106", host_memory="256K")
    results = run(scenarios.every_collective, ranks, (5003,), [torch.bfloat16], **PATIENCE)
    scenarios.assert_bit_identical(results)
    assert results[0][1]["links"] == {1: "shm", 2: "rdma", 3: "rdma"}


def test_registered_memory_is_sent_and_received_in_place(second_nic):
    """Slots of 1 MiB or more give each of the two NICs a stripe."""
    ranks, count = ranks_of("ab", host_memory="64M"), 2 * in_place.LONG
    assert run(in_place.every_verb, ranks, False, count, **PATIENCE) == [in_place.BETWEEN_TWO] * 2


def kv_beside_collectives(rank, folder):
    from support.scenarios import caches

    tokens = caches.prompt(200)
    with caches.connect(folder) as connector, ThreadPoolExecutor() as threads:
        paths = () if rank else ("prefill", "decode")
        served = threads.submit(lambda: [caches.serve(connector, tokens, path=p) for p in paths])
        for _ in range(5):
            Suite().all_reduce(20_000)
        assert served.result() == [[0], [192]] * (not rank)
        dist.barrier()
        if rank:
            assert caches.accept_all(connector) == [200, 200]


@pytest.mark.exhaustive
def test_kv_on_a_bulk_class(tmp_path):
    ranks = ranks_of("ab", ib_bulk_sl="2", ib_bulk_tc="32", host_memory="16M")
    run(kv_beside_collectives, ranks, tmp_path, **PATIENCE)


@pytest.mark.exhaustive
def test_ddp_with_a_forked_dataloader():
    # Importing it in each rank would take minutes.
    import torch._dynamo  # noqa: F401

    run(rdma_scenarios.trains_with_forked_workers, ranks_of("ab"), **PATIENCE)


def test_a_link_stripes_over_two_nics(second_nic):
    def one_long_message(rank):
        Suite().broadcast(1 << 19, root=0)

    before = [packets_sent(nic) for nic in ("rxe0", "rxe1")]
    run(one_long_message, ranks_of("ab", host_memory="256M"), **PATIENCE)
    # Half of 2 MiB each, in packets of 4 KiB.
    for nic, earlier in zip(("rxe0", "rxe1"), before, strict=True):
        assert packets_sent(nic) - earlier >= 256


def test_two_rails_that_nothing_joins(second_nic, monkeypatch):
    # Four proxies start at once, which under emulation can take minutes.
    monkeypatch.setattr("hetccl.transports.rdma.client._REPLY_SECONDS", PATIENCE["timeout"])
    ranks = ranks_of("aabb", transport="auto", host_memory="256K")
    ranks = [{**own, "HETCCL_IB_HCA": f"rxe{rank % 2}"} for rank, own in enumerate(ranks)]
    scenario = plans.every_collective_on_rails, (3, 5003)
    plans.assert_on_rails(run(plans.on_hosts_of, ranks, 2, *scenario, init=False, **PATIENCE))


@pytest.mark.exhaustive
def test_a_link_stripes_over_four_queue_pairs_of_one_nic():
    def path(rank):
        Suite().broadcast(1 << 19, root=0)
        return next(iter(dist.group.WORLD.communicator.links.existing().values())).details

    ranks = ranks_of("ab", host_memory="256M", ib_qps_per_connection="4")
    for details in run(path, ranks, **PATIENCE):
        assert details.endswith("on 4 queue pairs")


@pytest.mark.exhaustive
def test_ipv6(second_nic):
    shell("ip address delete 198.51.100.1/24 dev roce1")

    def path(rank):
        Suite().all_reduce(10_001)
        return next(iter(dist.group.WORLD.communicator.links.existing().values())).details

    for details in run(path, ranks_of("ab", ib_hca="=rxe1:1", ib_python=""), **PATIENCE):
        assert details.count("rxe1:1 (GID 2001:db8::1)") == 2


def test_a_killed_peer(tmp_path):
    killed = rdma_scenarios.killed_with_a_forked_child
    results, codes = outcomes(killed, ranks_of("ab"), tmp_path, 10, **PATIENCE)
    assert results == ["raised", None], results
    assert codes == [0, -signal.SIGKILL]


def test_a_killed_proxy():
    run(rdma_scenarios.loses_its_proxy, ranks_of("ab"), 10, **PATIENCE)


def test_an_idle_proxy_sleeps():
    assert run(rdma_scenarios.wake_ups_when_idle, ranks_of("ab"), **PATIENCE) == [0, 0]


def test_a_low_memlock_limit_names_the_bytes_that_suffice():
    def limited(launch, limit):
        # Root is exempt, unless its proxy starts without this capability.
        assert ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_IPC_LOCK) == 0
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
        launch.init()
        # A short call's slots would fit the limit.
        Suite().all_reduce(20_000)

    ranks = ranks_of("ab", host_memory="16M")
    for raised in outcomes(limited, ranks, 1 << 20, init=False, **PATIENCE)[0]:
        assert isinstance(raised.error, HetcclError), raised.trace
        needed = re.search(
            r"at least (\d+) bytes .* limit is 1048576.*ulimit -l", str(raised.error)
        )
        assert needed, raised.trace
    run(limited, ranks, int(needed[1]), init=False, **PATIENCE)


def test_a_port_that_is_down(second_nic):
    shell("ip link set roce1 down")
    for raised in outcomes(print, ranks_of("ab", ib_hca="^rxe0"), **PATIENCE)[0]:
        assert "port rxe1:1 is DOWN; check the cable" in str(raised.error)


@contextmanager
def undone(command, undo):
    shell(command)
    yield
    shell(undo)


def test_a_link_leaves_a_port_that_loses_its_address_and_takes_it_back(second_nic):
    change = "ip address {} 198.51.100.1/24 dev roce1".format
    outage, ranks = partial(undone, change("delete"), change("add")), ranks_of("ab")
    for _, _, lines in run(through_an_outage, ranks, outage, 10_001, 120, **PATIENCE):
        assert re.search(r"lost a rail, and uses 1 of its 2 .* rxe1:1", lines[0])
        assert re.search(r"taken back the rail from rxe1:1 .* uses 2 of its 2", lines[-1])


def test_a_link_goes_over_tcp_while_its_only_port_is_down(second_nic):
    outage = partial(undone, "ip link set roce1 down", "ip link set roce1 up")
    ranks, scenario = ranks_of("ab", transport="auto", ib_hca="rxe1"), (outage, 10_001, 120)
    results = run(plans.on_hosts_of, ranks, 1, through_an_outage, *scenario, init=False, **PATIENCE)
    for (_, _, lines), _, _ in results:
        assert "goes over TCP" in lines[0] and "uses 1 of its 1" in lines[-1]


def test_retry_exceeded_names_the_peer_and_both_gids(second_nic):
    """Nothing joins the two NICs."""
    ranks = ranks_of("ab", ib_timeout="12")
    ranks = [{**own, "HETCCL_IB_HCA": f"rxe{rank}"} for rank, own in enumerate(ranks)]
    ends = [r"rxe0:1 \(GID ::ffff:192.0.2.1\)", r"rxe1:1 \(GID ::ffff:198.51.100.1\)"]
    cause = "retry exceeded from ({0} to {1} of rank 1|{1} to {0} of rank 0)".format(*ends)
    for raised in outcomes(with_warnings, ranks, init=False, **PATIENCE)[0]:
        assert re.search(cause, str(raised.error)), raised.trace


def test_a_link_outlasts_unanswered_arp_requests():
    """A cable joins two NICs, which answer no ARP request until the kernel has given one up."""
    ends = "cable1", "cable2"
    shell("ip link add cable1 mtu 4200 type veth peer name cable2 mtu 4200")

    def configure(name, value):
        for end in ends:
            Path(f"/proc/sys/net/ipv4/conf/{end}/{name}").write_text(value)

    def answer_after_a_failure():
        deadline = time.monotonic() + 120
        while "FAILED" not in subprocess.check_output(["ip", "neigh"], text=True):
            assert time.monotonic() < deadline, "no ARP request was lost"
            time.sleep(0.1)
        configure("arp_ignore", "0")

    try:
        configure("accept_local", "1")
        configure("arp_ignore", "8")
        for number, end in enumerate(ends, 1):
            shell(
                f"ip address add 203.0.113.{number}/24 dev {end}",
                f"ip link set {end} up",
                f"rdma link add rxe{number} type rxe netdev {end}",
            )
        ranks = [{**own, "HETCCL_IB_HCA": f"rxe{r + 1}"} for r, own in enumerate(ranks_of("ab"))]

        def through_the_loss(rank):
            with ThreadPoolExecutor() as threads:
                answering = threads.submit(answer_after_a_failure if rank == 0 else int)
                Suite().all_reduce(1000)
                answering.result()

        for _, stats, warnings in run(
            with_warnings, ranks, through_the_loss, init=False, **PATIENCE
        ):
            assert (set(stats["links"].values()), warnings) == ({"rdma"}, [])
    finally:
        shell("ip link delete cable1")


def test_the_proxy_polls_a_real_queue_natively():
    def trial(launch):
        options = Options.from_environment()
        (port,) = ports.find_ports("", options)
        with closing(ProxyProcess(options.python)) as proxy:
            return proxy.request("try", port=order_for(port, *port.gids[port.best_fabric], options))

    (found,) = run(trial, ranks_of("a", ib_hca="rxe0"), init=False, **PATIENCE)
    assert found["polls_natively"] and found["longest_write"] >= 8 << 20


def test_device_memory_is_registered_by_pointer_from_a_thread():
    """Soft-RoCE has no dma-buf. The device is a double, whose memory it can register."""

    def with_a_fork(rank):
        handlers = list(logging.root.handlers)
        Suite().everything(10_003)
        assert rdma_scenarios.proxies() == []
        assert logging.root.handlers == handlers
        if not (child := os.fork()):
            sys.modules.clear()
            gc.collect()
            os._exit(0)
        os.waitpid(child, 0)
        Suite().everything(10_003)

    ranks = on_doubles(ranks_of("ab", require_direct="1"), "cuda:0 cuda:1")
    for _, stats, warnings in run(with_warnings, ranks, with_a_fork, init=False, **PATIENCE):
        assert set(stats["links"].values()) == {"rdma"}
        assert stats["host_staged_bytes"] == 0
        (warning,) = warnings
        assert re.search("as a thread, .* by dma-buf: .*not supported", warning)
