"""All-reduce on 2+2 CPU ranks across shaped links. Needs root, and iproute2.

    python bench/shaped.py border       two hosts and one link, in two orders of the ranks
    python bench/shaped.py pipelining   four hosts, whose links make the stages equally long
    python bench/shaped.py moe          `hetccl bench moe` on two hosts and one link

Hosts are network namespaces, joined by veth pairs with an MTU of 9000 and tbf at each end. The
contenders take turns in the same processes, and every result is checked.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from contest import checked_all_reduce, hetccl_group
from network import GIGABIT, Network, network

from hetccl.cli.bench.turns import in_turns, seconds_of, show

ROUNDS = 5
MOE = "-m", "hetccl", "bench", "moe", "--layout", "2+2", "--tokens", "256", "--fp8"
HOSTS = {
    "border": [[0, 0, 1, 1], [0, 1, 0, 1]],
    "pipelining": [[0, 1, 2, 3]],
    "moe": [[0, 0, 1, 1]],
}
# The rates between hosts. A link with a rate of 0 carries only control messages, and is not shaped.
BORDER = {(0, 1): GIGABIT}
SQUARE = {
    (0, 1): GIGABIT, (2, 3): GIGABIT, (0, 2): GIGABIT / 2, (1, 3): GIGABIT / 2,
    (0, 3): 0.0, (1, 2): 0.0,
}  # fmt: skip


def launch(made: Network, hosts: list[int], what: str) -> None:
    def settings(host: int) -> dict[str, str]:
        interface = f"to{int(not host)}"
        return {
            "HOST": str(host),
            "GLOO_SOCKET_IFNAME": interface,
            "HETCCL_SOCKET_IFNAME": interface,
        }

    if made.launch(
        MOE if what == "moe" else [__file__, what], [(host, settings(host)) for host in hosts]
    ):
        sys.exit("a rank failed")


def sent() -> int:
    """The bytes that this host's interface has sent, including headers and acknowledgements."""
    interface = os.environ["HETCCL_SOCKET_IFNAME"]
    return int(Path(f"/sys/class/net/{interface}/statistics/tx_bytes").read_text())


def border(host: int) -> None:
    nbytes, domain = 32 << 20, "ab"[host]
    groups = {
        "hetccl": hetccl_group(domain=domain),
        "hetccl, flat": hetccl_group(domain=str(dist.get_rank())),
        "hetccl, bf16": hetccl_group(domain=domain, wire_dtype="bf16"),
        "gloo": dist.group.WORLD,
    }
    calls = {
        name: checked_all_reduce(group, nbytes, tolerance=2**-7 if "bf16" in name else 1e-6)
        for name, group in groups.items()
    }
    for name, seconds in timed(calls).items():
        before = sent()
        dist.barrier()
        calls[name]()
        dist.barrier()
        # With two domains, the tensor's bytes must cross once in each direction.
        show(
            f"{name:14}{seconds * 1e3:7.1f} ms, {nbytes * 8 / seconds / GIGABIT:4.0%} of line "
            f"rate, {(sent() - before) / nbytes:.3f} x the lower bound"
        )


def pipelining(host: int) -> None:
    nbytes = 16 << 20
    settings = {"domain": "ab"[host // 2], "library": "builtin", "host_memory": "64G"}

    def call(members: list[list[int]] | None, size: int) -> Callable[[], object]:
        return checked_all_reduce(hetccl_group(members, **settings), size)

    with (
        mock.patch("hetccl.planner.sizing._PIPELINE_DEPTH", 1),
        mock.patch("hetccl.transports.tcp._BYTES_A_SOCKET", nbytes),
    ):
        calls = {"in one chunk": call(None, nbytes)}
    calls["pipelined"] = call(None, nbytes)
    calls["at home only"] = call([[0, 1], [2, 3]], nbytes)
    calls["border only"] = call([[0, 2], [1, 3]], nbytes // 2)
    times = timed(calls)
    for name, seconds in times.items():
        show(f"{name:14}{seconds * 1e3:7.1f} ms")
    hidden = times["in one chunk"] - times["pipelined"]
    shorter = min(times["at home only"], times["border only"])
    show(f"pipelining hides {hidden / shorter:.0%} of the shorter stage")


def timed(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    return in_turns({name: partial(seconds_of, call) for name, call in calls.items()}, ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("border", "pipelining", "moe"))
    flags = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        (border if flags.what == "border" else pipelining)(int(os.environ["HOST"]))
        dist.destroy_process_group()
        return
    with network(4) as made:
        made.mesh(SQUARE if flags.what == "pipelining" else BORDER)
        for hosts in HOSTS[flags.what]:
            print(f"# the ranks' hosts: {hosts}", flush=True)
            launch(made, hosts, flags.what)


if __name__ == "__main__":
    main()
