"""Two hosts, as network namespaces joined by a veth pair."""

import ctypes
import os
import shutil
import subprocess

import pytest
import scenarios
import torch.distributed as dist
from harness import SMALL_BUFFERS, each_with, layout, run

CLONE_NEWNET = 0x40000000
ADDRESSES = ("192.0.2.1", "192.0.2.2")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"hetccl-test-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.call(["ip", "netns", "add", names[0]]):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.call(["ip", "netns", "delete", name])


def on_two_hosts(launch, hosts):
    with open(f"/run/netns/{hosts[launch.rank % 2]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    where = f"tcp://{ADDRESSES[0]}:29500"
    dist.init_process_group("hetccl", where, rank=launch.rank, world_size=launch.size)
    return scenarios.every_collective(launch.rank, counts=(1, 40_003))


def test_ranks_find_their_libraries_and_links_with_no_setting(hosts):
    results = run(on_two_hosts, each_with(layout("aab"), SMALL_BUFFERS), hosts, init=False)
    scenarios.assert_bit_identical(results)
    stats = results[0][1]
    assert stats["links"] == {1: "tcp", 2: "shm"}
    assert stats["domains"]["a"]["library"] == "gloo"
