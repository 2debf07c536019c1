"""Several hosts, containers, and awkward networks."""

import os
import resource
import shutil
import subprocess
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from support import scenarios
from support.harness import SMALL_BUFFERS, each_with, layout, outcomes, run
from support.namespaces import command, contain, two_hosts
from support.scenarios import Suite, poison
from support.scenarios.faults import raised_by

import hetccl
from hetccl.errors import CallTimeoutError, HetcclError, PeerError

FIRST = "192.0.2.1"


@pytest.fixture
def hosts():
    with two_hosts("wire") as made:
        yield made


def on_two_hosts(launch, hosts, master):
    hosts.init(launch, master)
    return scenarios.every_collective(launch.rank, counts=(1, 40_003))


@pytest.mark.slow
@pytest.mark.parametrize("version", [pytest.param("IPv4", marks=pytest.mark.exhaustive), "IPv6"])
def test_ranks_find_their_libraries_and_links_with_no_setting(version):
    addresses = {"IPv4": f"{FIRST}/24 192.0.2.2/24", "IPv6": "2001:db8::1/64 2001:db8::2/64"}
    with two_hosts() as hosts:
        hosts.wire("wire", *addresses[version].split())
        master = FIRST if version == "IPv4" else "[2001:db8::1]"
        ranks = each_with(layout("aab"), SMALL_BUFFERS)
        results = run(on_two_hosts, ranks, hosts, master, init=False)
    scenarios.assert_bit_identical(results)
    stats = results[0][1]
    assert stats["links"] == {1: "tcp", 2: "shm"}
    assert stats["domains"]["a"]["library"] == "gloo"


def listening(launch, hosts):
    hosts.init(launch, FIRST)
    Suite().all_reduce(99)
    table = subprocess.check_output(["ss", "-Hltn"], text=True)
    dist.barrier()
    places = [line.split()[3].rpartition(":") for line in table.splitlines()]
    return {address for address, _, port in places if port != "29500"}


@pytest.mark.parametrize(("interface", "network"), [("", "192.0.2"), ("fast", "198.51.100")])
def test_of_several_interfaces_only_the_chosen_one_listens(hosts, interface, network):
    hosts.wire("docker0", "172.17.0.1/16", "172.17.0.1/16")
    hosts.wire("fast", "198.51.100.1/24", "198.51.100.2/24")
    found = run(listening, layout("aa", socket_ifname=interface), hosts, init=False)
    assert found == [{f"{network}.1"}, {f"{network}.2"}]


def refused_at_start_up(launch, hosts, kind, words):
    raised_by(kind, words, hosts.init, launch, FIRST)


@pytest.mark.parametrize(
    "addresses", ["203.0.113.1/32 198.51.100.2/32", "172.17.0.1/16 172.17.0.1/16"]
)
@pytest.mark.slow
def test_an_interface_that_does_not_join_the_hosts_is_named(hosts, addresses):
    hosts.wire("docker0", *addresses.split())
    words = f"cannot reach rank 0 .* at {addresses.partition('/')[0]} .* HETCCL_SOCKET_IFNAME"
    ranks = layout("ab", socket_ifname="docker0")
    run(refused_at_start_up, ranks, hosts, PeerError, words, init=False)


def named_as_debian_does(launch, hosts, folder, spread, cured):
    """Each host's own name is at 127.0.1.1, and the store is found by name."""
    host = launch.rank % 2 * spread
    names = folder / f"hosts-{launch.rank}"
    names.write_text(f"127.0.1.1 node{host}\n" + f"{FIRST} node0\n" * host)
    contain(f"node{host}", names)
    hosts.names[1] = hosts.names[host]
    if spread and not cured:
        words = "rank 0 on node0 would listen on 127.0.0.1, .* set HETCCL_SOCKET_IFNAME there"
        return str(raised_by(ValueError, words, hosts.init, launch, "node0"))
    hosts.init(launch, "node0")
    Suite().all_reduce(99)


@pytest.mark.parametrize(("spread", "interface"), [(False, ""), (True, ""), (True, "wire")])
def test_a_hostname_at_127_0_1_1_works_or_gives_the_cure(hosts, tmp_path, spread, interface):
    ranks = layout("aa", library="gloo")
    ranks[0]["HETCCL_SOCKET_IFNAME"] = interface
    run(named_as_debian_does, ranks, hosts, tmp_path, spread, bool(interface), init=False)


def in_a_container(launch, hosts, network):
    contain("pod" if network == "shared" else f"container{launch.rank}")
    if network == "shared":
        hosts.names[1] = hosts.names[0]
    hosts.init(launch, FIRST)
    Suite().all_reduce(3_000_000)
    assert os.listdir("/dev/shm") == []
    return hetccl.stats()["links"][1 - launch.rank]


@pytest.mark.parametrize(("network", "transport"), [("shared", "shm"), ("own", "tcp")])
def test_containers_with_a_small_dev_shm(hosts, network, transport):
    assert run(in_a_container, layout("ab"), hosts, network, init=False) == [transport] * 2


def cut_off(launch, hosts):
    hosts.init(launch, FIRST)
    Suite().all_reduce(300_000)
    dist.group.WORLD.set_timeout(timedelta(seconds=1.5))
    dist.barrier()
    time.sleep(0.3)
    if launch.rank == 0:
        command("nft add table inet cut")
        command("nft add chain inet cut in { type filter hook input priority 0 ; }")
        command("nft add chain inet cut out { type filter hook output priority 0 ; }")
        command("nft add rule inet cut in iif wire drop")
        command("nft add rule inet cut out oif wire drop")
    far = (0, 2) if launch.rank == 1 else (1,)
    words = rf"Missing: rank {far[0]} on \S+ does not answer, .* cut off.* number \d, "
    error = raised_by(CallTimeoutError, words, dist.all_reduce, poison(300_000), within=9)
    assert error.ranks == far


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
@pytest.mark.parametrize("domains", ["aba", "aaa"])
def test_each_side_of_a_cut_link_names_the_other(hosts, domains):
    run(cut_off, layout(domains), hosts, init=False, limit=25)


def with_few_descriptors(launch, spare):
    store = dist.TCPStore("127.0.0.1", launch.port)
    if launch.rank == 1:
        held = [os.dup(0) for _ in range(64)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (held[-1] + 1 + spare,) * 2)
    dist.init_process_group("hetccl", store=store, rank=launch.rank, world_size=launch.size)
    for group in (None, dist.new_group()):
        Suite(group).everything(50_000)
    dist.barrier()


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"transport": "tcp"}, marks=pytest.mark.slow, id="tcp"),
        pytest.param({"library": "gloo"}, marks=pytest.mark.exhaustive, id="gloo"),
    ],
)
def test_a_low_descriptor_limit_works_or_gives_the_cure(settings):
    worked = []
    for spare in (0, 2, 4, 5, 6, 7, 8, 10, 13, 17, 22, 100):
        ranks = layout("aab", **settings)
        results, codes = outcomes(with_few_descriptors, ranks, spare, init=False, limit=20)
        assert codes == [0, 0, 0], spare
        worked.append(not any(results))
        for raised in () if worked[-1] else results:
            assert isinstance(raised.error, HetcclError), f"{spare}: {raised.trace}"
            assert "rank 1" in str(raised.error), f"{spare}: {raised.trace}"
            assert "ulimit -n" in str(raised.error), f"{spare}: {raised.trace}"
    assert (worked[0], worked[-1]) == (False, True)
