"""Hosts and containers, as Linux namespaces."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
from datetime import timedelta

import pytest
import torch.distributed as dist

NEW_MOUNTS, NEW_HOSTNAME, NEW_IPC, NEW_NETWORK = 0x20000, 0x4000000, 0x8000000, 0x40000000
_libc = ctypes.CDLL(None)


def command(line):
    subprocess.run(line.split(), check=True, capture_output=True)


class Hosts:
    """Two network namespaces. Even ranks are on the first, and odd ones on the second."""

    def __init__(self):
        self.names = [f"hetccl-test-{os.getpid()}-{index}" for index in range(2)]

    def wire(self, interface, *addresses):
        one, other = self.names
        command(f"ip -n {one} link add {interface} type veth peer {interface} netns {other}")
        for name, address in zip(self.names, addresses, strict=True):
            at_once = "nodad" if ":" in address else ""
            command(f"ip -n {name} address add {address} dev {interface} {at_once}")
            command(f"ip -n {name} link set {interface} up")

    def enter(self, rank):
        with open(f"/run/netns/{self.names[rank % 2]}") as namespace:
            assert _libc.setns(namespace.fileno(), NEW_NETWORK) == 0

    def init(self, launch, master):
        self.enter(launch.rank)
        dist.init_process_group(
            "hetccl", f"tcp://{master}:29500", timedelta(seconds=launch.timeout),
            rank=launch.rank, world_size=launch.size,
        )  # fmt: skip


@contextlib.contextmanager
def two_hosts():
    hosts = Hosts()
    if not shutil.which("ip") or subprocess.call(["ip", "netns", "add", hosts.names[0]]):
        pytest.skip("needs iproute2, and root to make network namespaces")
    try:
        command(f"ip netns add {hosts.names[1]}")
        for name in hosts.names:
            command(f"ip -n {name} link set lo up")
        yield hosts
    finally:
        for name in hosts.names:
            subprocess.call(["ip", "netns", "delete", name])


def contain(hostname, hosts_file=None):
    """Gives this process its own name, and a /dev/shm far smaller than Docker's."""
    assert _libc.unshare(NEW_MOUNTS | NEW_HOSTNAME | NEW_IPC) == 0
    command("mount --make-rprivate /")
    command("mount -t tmpfs -o size=64k shm /dev/shm")
    socket.sethostname(hostname)
    if hosts_file:
        subprocess.run(["mount", "--bind", hosts_file, "/etc/hosts"], check=True)
