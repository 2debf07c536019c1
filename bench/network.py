"""Simulated hosts (network namespaces) with shaped links between them. Needs root and iproute2."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

GIGABIT = 1e9


def command(line: str) -> None:
    subprocess.run(line.split(), check=True, capture_output=True)


def address(host: int, rail: int = 0) -> str:
    return f"192.0.2.{16 * rail + host + 1}"


class Network:
    """A set of hosts, each a network namespace. Hosts are numbered by their place in `names`."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def wire(
        self,
        hosts: tuple[int, int],
        interfaces: tuple[str, str],
        addresses: Sequence[str],
        rate: float = 0,
        burst: str = "256kb",
    ) -> None:
        """Joins two hosts by a veth pair with an MTU of 9000, shaped by tbf to `rate` bits/s."""
        one, other = (self.names[host] for host in hosts)
        command(
            f"ip -n {one} link add {interfaces[0]} type veth peer {interfaces[1]} netns {other}"
        )
        for name, interface, own in zip((one, other), interfaces, addresses, strict=True):
            command(f"ip -n {name} address add {own} dev {interface} {'nodad' * (':' in own)}")
            command(f"ip -n {name} link set {interface} mtu 9000 up")
            if rate:
                shape = f"tbf rate {rate:.0f}bit burst {burst} latency 50ms"
                command(f"tc -n {name} qdisc add dev {interface} root {shape}")

    def mesh(self, rates: Mapping[tuple[int, int], float], burst: str = "256kb") -> None:
        """Joins each pair in `rates`. Host h has `address(h)`, and reaches host k by `to{k}`."""
        for (one, other), rate in rates.items():
            ends = [f"{address(a)} peer {address(b)}" for a, b in ((one, other), (other, one))]
            self.wire((one, other), (f"to{other}", f"to{one}"), ends, rate, burst)

    def rails(self, *rates: float) -> None:
        """Joins hosts 0 and 1 by one link for each rate, on interfaces `rail0`, `rail1`, etc."""
        for rail, rate in enumerate(rates):
            ends = [f"{address(host, rail)}/28" for host in (0, 1)]
            self.wire((0, 1), (f"rail{rail}",) * 2, ends, rate)

    def launch(
        self, arguments: Sequence[str], ranks: Sequence[tuple[int, Mapping[str, str]]]
    ) -> int:
        """Runs Python for each (host, environment) in `ranks`. Returns the worst exit status."""
        shared = {
            **os.environ, "WORLD_SIZE": str(len(ranks)), "MASTER_ADDR": address(ranks[0][0]),
            "MASTER_PORT": "29500", "OMP_NUM_THREADS": "1", "HETCCL_DEVICE": "cpu",
        }  # fmt: skip
        with ExitStack() as running:
            processes = []
            for rank, (host, settings) in enumerate(ranks):
                inside = ["ip", "netns", "exec", self.names[host], sys.executable, *arguments]
                environment = {**shared, "RANK": str(rank), **settings}
                processes.append(subprocess.Popen(inside, env=environment))
                running.callback(processes[-1].kill)
            return max(abs(process.wait()) for process in processes)


@contextmanager
def network(hosts: int) -> Iterator[Network]:
    names = [f"hetccl-{os.getpid()}-{host}" for host in range(hosts)]
    with ExitStack() as made:
        for name in names:
            command(f"ip netns add {name}")
            made.callback(command, f"ip netns delete {name}")
            command(f"ip -n {name} link set lo up")
        yield Network(names)
