"""Linux namespaces that make one machine look like several hosts, or like a container."""

import contextlib
import ctypes
import socket
import subprocess
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from network import command, network

from hetccl.bootstrap import address

NEW_MOUNTS, NEW_HOSTNAME, NEW_IPC, NEW_NETWORK = 0x20000, 0x4000000, 0x8000000, 0x40000000
_libc = ctypes.CDLL(None)


class Hosts:
    """Two network namespaces. Even ranks are on the first, and odd ones on the second."""

    def __init__(self, made):
        self.network, self.names = made, list(made.names)

    def wire(self, interface, *addresses):
        self.network.wire((0, 1), (interface, interface), addresses)

    def enter(self, rank):
        with open(f"/run/netns/{self.names[rank % 2]}") as namespace:
            assert _libc.setns(namespace.fileno(), NEW_NETWORK) == 0

    def enter_once_running(self, rank):
        """The kernel takes up to a second to mark a new interface as running."""
        self.enter(rank)
        while not all(map(address._is_running, address.interfaces())):
            time.sleep(0.05)

    def init(self, launch, master):
        self.enter(launch.rank)
        dist.init_process_group(
            "hetccl", f"tcp://{master}:29500", timedelta(seconds=launch.timeout),
            rank=launch.rank, world_size=launch.size,
        )  # fmt: skip


@contextlib.contextmanager
def two_hosts(interface=None):
    """With an `interface`, a wire of that name joins them, at 192.0.2.1 and 192.0.2.2."""
    with contextlib.ExitStack() as held:
        try:
            made = held.enter_context(network(2))
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and root to make network namespaces")
        hosts = Hosts(made)
        if interface:
            hosts.wire(interface, "192.0.2.1/24", "192.0.2.2/24")
        yield hosts


def contain(hostname, hosts_file=None):
    """Gives this process its own hostname, and a /dev/shm far smaller than Docker's."""
    assert _libc.unshare(NEW_MOUNTS | NEW_HOSTNAME | NEW_IPC) == 0
    command("mount --make-rprivate /")
    command("mount -t tmpfs -o size=64k shm /dev/shm")
    socket.sethostname(hostname)
    if hosts_file:
        subprocess.run(["mount", "--bind", hosts_file, "/etc/hosts"], check=True)
