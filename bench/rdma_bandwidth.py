"""One-way bandwidth of hetccl's `rdma` link, compared with ib_write_bw's on the same NIC.

Both ends are on this host. With no NIC: scripts/softroce-run python bench/rdma_bandwidth.py
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import socket
import statistics
import subprocess
import tempfile
import time
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

import hetccl
import hetccl.c10d.process_group
from hetccl.common.settings import parse_bytes


def rank_main(rank: int, store: str, nic: str, orders: Connection) -> None:
    os.environ.update(
        HETCCL_DEVICE="cpu",
        HETCCL_DOMAIN=str(rank),
        HETCCL_TRANSPORT="rdma",
        HETCCL_IB_HCA=f"={nic}",
        HETCCL_SOCKET_IFNAME="lo",
    )
    torch.set_num_threads(1)
    dist.init_process_group("hetccl", f"file://{store}", rank=rank, world_size=2)
    while order := orders.recv():
        nbytes, repeats = order
        wanted = torch.arange(nbytes // 4, dtype=torch.int32)
        tensor = wanted * (1 - rank)
        dist.broadcast(torch.zeros_like(wanted), 0)
        dist.barrier()
        start = time.monotonic()
        for _ in range(repeats):
            dist.broadcast(tensor, 0)
        end = time.monotonic()
        dist.barrier()
        assert torch.equal(tensor, wanted)
        assert hetccl.stats()["links"] == {1 - rank: "rdma"}
        orders.send((start, end))
    dist.destroy_process_group()


def perftest(nic: str, gid_index: int, nbytes: int, repeats: int) -> float:
    """The bytes per second that perftest's ib_write_bw reaches at its default queue depth."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"ib_write_bw -F -d {nic} -x {gid_index} -p {port} -s {nbytes} -n {repeats}".split()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                client = subprocess.run([*command, "127.0.0.1"], capture_output=True, text=True)
                for line in client.stdout.splitlines():
                    if line.split()[:1] == [str(nbytes)]:
                        return float(line.split()[3]) * (1 << 20)
        finally:
            server.kill()
    raise RuntimeError(f"{' '.join(command)} gave no result")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nic", default="rxe0")
    parser.add_argument("--gid-index", type=int, default=1, help="for ib_write_bw")
    parser.add_argument("--sizes", type=parse_bytes, nargs="+", default=[1 << 20, 4 << 20, 8 << 20])
    parser.add_argument("--total", type=parse_bytes, default="128M", help="bytes in each timing")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe() for _ in range(2)]
        ranks = [
            context.Process(
                target=rank_main, args=(rank, f"{folder}/store", flags.nic, theirs), daemon=True
            )
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for process, (_, theirs) in zip(ranks, pipes, strict=True):
            process.start()
            theirs.close()

        def ours(nbytes: int, repeats: int) -> float:
            for orders, _ in pipes:
                orders.send((nbytes, repeats))
            (start, _), (_, end) = (orders.recv() for orders, _ in pipes)
            return float(nbytes * repeats / (end - start))

        print(f"{'bytes':>10} {'hetccl MB/s':>12} {'ib_write_bw MB/s':>17} {'ratio':>6}")
        for nbytes in flags.sizes:
            repeats = max(flags.total // nbytes, 5)
            rounds = [
                (ours(nbytes, repeats), perftest(flags.nic, flags.gid_index, nbytes, repeats))
                for _ in range(flags.rounds)
            ]
            mine, peers = (statistics.median(side) / 1e6 for side in zip(*rounds, strict=True))
            print(f"{nbytes:10} {mine:12.1f} {peers:17.1f} {mine / peers:6.2f}", flush=True)
        for orders, _ in pipes:
            orders.send(None)
        for process in ranks:
            process.join()


if __name__ == "__main__":
    main()
