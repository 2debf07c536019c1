"""The stall and the bandwidth of an `rdma` link that loses one of its two rails, and gets it back.

Run it as: scripts/softroce-run python bench/rdma_failover.py

Each rail is a veth cable with a Soft-RoCE device at each end. The cables are slowed, so that they
limit the bandwidth and the emulator does not. Rank 1 checks every value that it receives.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import subprocess
import tempfile
import time
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event
from pathlib import Path

import torch
import torch.distributed as dist

MESSAGE_BYTES = 1 << 20
# For each fault of rail 1: the command that begins it, and the one that ends it.
FAULTS = {
    "port down": ("ip link set cable1{end} down", "ip link set cable1{end} up"),
    "silent loss": (
        "tc qdisc add dev cable1{end} parent 1:1 netem loss 100%",
        "tc qdisc replace dev cable1{end} parent 1:1 pfifo limit 10000",
    ),
}


def at_both_ends(*commands: str) -> None:
    for command, end in itertools.product(commands, range(2)):
        subprocess.run(command.format(end=end, host=end + 1).split(), check=True)


def lay_cable(rail: int, megabits: int) -> None:
    pair = f"ip link add cable{rail}0 mtu 4200 type veth peer name cable{rail}1 mtu 4200"
    subprocess.run(pair.split(), check=True)
    for end in range(2):
        Path(f"/proc/sys/net/ipv4/conf/cable{rail}{end}/accept_local").write_text("1")
    cable = f"cable{rail}{{end}}"
    at_both_ends(
        f"ip address add 198.18.{rail}.{{host}}/24 dev {cable}",
        f"tc qdisc add dev {cable} root handle 1: tbf rate {megabits}mbit burst 128k limit 32m",
        f"ip link set {cable} up",
        f"rdma link add rank{{end}}_{rail} type rxe netdev {cable}",
    )


def rank_main(rank: int, store: str, stop: Event, arrivals: Connection) -> None:
    os.environ.update(
        HETCCL_DEVICE="cpu",
        HETCCL_DOMAIN=str(rank),
        HETCCL_TRANSPORT="rdma",
        HETCCL_IB_HCA=f"rank{rank}",
        HETCCL_IB_PYTHON="/usr/bin/python3",
        HETCCL_SOCKET_IFNAME="lo",
        HETCCL_HOST_MEMORY="40M",
    )
    torch.set_num_threads(1)
    dist.init_process_group("hetccl", f"file://{store}", rank=rank, world_size=2)
    positions = torch.arange(MESSAGE_BYTES // 8)
    for number in itertools.count(1):
        tensor = torch.zeros_like(positions) if rank or stop.is_set() else positions + number
        dist.broadcast(tensor, 0)
        if not tensor[0]:
            break
        if rank:
            assert torch.equal(tensor, positions + number)
            arrivals.send(time.monotonic())
    dist.destroy_process_group()


def watch(arrivals: Connection, seconds: float) -> list[float]:
    """The times at which messages arrive, from now until that many seconds have passed."""
    end, times = time.monotonic() + seconds, list[float]()
    while not times or times[-1] < end:
        if not arrivals.poll(300):
            raise TimeoutError("no message has arrived for five minutes")
        times.append(arrivals.recv())
    return times


def megabytes_a_second(times: list[float]) -> float:
    return (len(times) - 1) * MESSAGE_BYTES / (times[-1] - times[0]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=32, help="the rate of each cable")
    parser.add_argument("--seconds", type=float, default=10, help="the length of each timing")
    flags = parser.parse_args()
    for rail in range(2):
        lay_cable(rail, flags.megabits)
    context = multiprocessing.get_context("fork")
    stop, (arrivals, theirs) = context.Event(), context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(
                target=rank_main, args=(rank, f"{folder}/store", stop, theirs), daemon=True
            )
            for rank in range(2)
        ]
        for process in ranks:
            process.start()
        theirs.close()
        arrivals.recv()
        watch(arrivals, flags.seconds / 2)
        times = watch(arrivals, flags.seconds)
        both = megabytes_a_second(times)
        print(f"Both rails carry {both:.2f} MB/s, of the cables' {flags.megabits / 4:g}.")
        print(f"{'':22} {'longest gap, s':>15} {'then MB/s':>10} {'of the rails left':>18}")
        for fault, commands in FAULTS.items():
            for command, name, share in zip(commands, (fault, "  and back"), (0.5, 1), strict=True):
                at_both_ends(command)
                moving = [times[-1], *watch(arrivals, flags.seconds)]
                gap = max(later - earlier for earlier, later in itertools.pairwise(moving))
                rate = megabytes_a_second(times := watch(arrivals, flags.seconds))
                print(f"{name:22} {gap:15.2f} {rate:10.2f} {rate / both / share:18.0%}", flush=True)
        stop.set()
        for process in ranks:
            process.join()
            assert process.exitcode == 0


if __name__ == "__main__":
    main()
