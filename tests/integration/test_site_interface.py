"""NCCL_SOCKET_IFNAME is the default interface, but never costs a job its connections."""

import logging
import re
import subprocess

import pytest
import torch.distributed as dist
from support.harness import SMALL_BUFFERS, each_with, layout, run
from support.namespaces import command, contain, two_hosts
from support.scenarios import Suite

from hetccl.bootstrap import address
from hetccl.discovery import site_interface

pytestmark = pytest.mark.slow

STORE = "192.0.2.1"


@pytest.fixture
def hosts():
    with two_hosts("eth0") as made:
        yield made


def choices(launch, hosts, lists):
    hosts.enter_once_running(0)
    command("ip link set ib2 down")

    def choose(listed):
        try:
            return address.interfaces_among(listed, usual="203.0.113.1")[0]
        except ValueError as error:
            return str(error)

    return {listed: choose(listed) for listed in lists}


def test_interfaces_are_listed_as_for_nccl(hosts):
    for name, network in [("ib2", "198.18.0"), ("ib10", "198.51.100"), ("ib1", "198.19.0")]:
        hosts.wire(name, f"{network}.1/24", f"{network}.2/24")
    hosts.wire("store0", "203.0.113.1/24", "203.0.113.2/24")
    wanted = {
        "ib": "ib10", "ib1": "ib1", "ib1,": "ib1", "=ib1,nope": "ib1", " =nope , ib1": "ib1",
        "ib,eth": "eth0", "^docker": "store0", "^=store0,eth0": "ib10", "lo,ib": "ib10",
        "^eth,ib,store": "lo",
    }  # fmt: skip
    refused = {"=ib": "is not one of", "eth0 ib1": "is not one of", "=ib2": "no running"}
    (found,) = run(choices, layout("a"), hosts, [*wanted, *refused], init=False)
    assert {listed: found[listed] for listed in wanted} == wanted
    assert all(words in found[listed] for listed, words in refused.items())


def networks_used(launch, hosts, master=STORE):
    """The network that carries the job's data between the hosts, and the warnings."""
    site_interface._DIAL_SECONDS = 1.0
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("hetccl").addHandler(handler)
    hosts.enter_once_running(launch.rank)
    hosts.init(launch, master)
    Suite().all_reduce(300_000)
    table = subprocess.check_output(["ss", "-HtniO"], text=True)
    dist.barrier()
    carried = re.findall(r"(\d+\.\d+\.\d+)\.\d+:\d+ .*bytes_acked:\d{6,}", table)
    return set(carried), warnings


def with_nccls(name, ranks):
    return each_with(ranks, {**SMALL_BUFFERS, "NCCL_SOCKET_IFNAME": name})


@pytest.mark.parametrize(("own", "network"), [("", "198.51.100"), ("^ib,lo", "192.0.2")])
def test_nccls_interface_carries_the_data_unless_hetccl_has_its_own(hosts, own, network):
    hosts.wire("ib0", "198.51.100.1/24", "198.51.100.2/24")
    ranks = with_nccls("ib", layout("aab", socket_ifname=own))
    assert run(networks_used, ranks, hosts, init=False) == [({network}, [])] * 3


@pytest.mark.parametrize(
    ("name", "addresses", "words"),
    [
        ("ib0", "198.51.100.1/24 203.0.113.2/24", "cannot reach .*unreachable"),
        ("ib0", "198.51.100.1/24 198.51.100.1/24", "cannot reach .*refused"),
        ("ib0", "198.51.100.1/24 198.51.100.2/24", "cannot reach .*timed out"),
        ("lo", "", "loopback"),
        ("bond0", "", "is not one of"),
    ],
)
def test_an_interface_that_does_not_join_the_hosts_is_passed_over(hosts, name, addresses, words):
    for host, own in zip(hosts.names, addresses.split(), strict=False):
        # Each host's cable leads nowhere.
        for line in ("link add ib0 type veth peer name loose", f"address add {own} dev ib0"):
            command(f"ip -n {host} {line}")
        for interface in ("ib0", "loose"):
            command(f"ip -n {host} link set {interface} up")
    for used, [warning] in run(networks_used, with_nccls(name, layout("ab")), hosts, init=False):
        assert used == {"192.0.2"} and re.search(f"NCCL_SOCKET_IFNAME='{name}' .*{words}", warning)


def named_as_debian_does(launch, hosts, folder):
    names = folder / f"hosts-{launch.rank}"
    names.write_text(f"127.0.1.1 node{launch.rank}\n" + f"{STORE} node0\n" * launch.rank)
    contain(f"node{launch.rank}", names)
    return networks_used(launch, hosts, "node0")


def test_it_cures_a_hostname_at_127_0_1_1(hosts, tmp_path):
    ranks = with_nccls("eth0", layout("ab"))
    assert run(named_as_debian_does, ranks, hosts, tmp_path, init=False) == [({"192.0.2"}, [])] * 2
