"""The least time that each link needs for an all-reduce on two ranks, with no library at all.

    python bench/link_limits.py MIB

Such an all-reduce must move the tensor's size in each direction. This times just that: plain copies
for `ipc` and `shm`, and loopback sockets for `tcp`. It adds nothing, so no all-reduce can match it.
"""

from __future__ import annotations

import os
import socket
import statistics
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

Move = Callable[[], object]
# As many as a `tcp` link has on this host.
SOCKETS = min(4, max(1, len(os.sched_getaffinity(0)) // 4))


def at_once(moves: list[Move]) -> Move:
    pool = ThreadPoolExecutor(len(moves))
    return lambda: list(pool.map(lambda move: move(), moves))


def host_copies(nbytes: int) -> Move:
    def buffer() -> torch.Tensor:
        return torch.ones(nbytes, dtype=torch.uint8)

    return at_once([partial(buffer().copy_, buffer()) for _ in range(2)])


def gpu_copies(nbytes: int, other_end: str) -> Move:
    def buffer(device: str) -> torch.Tensor:
        return torch.ones(nbytes, dtype=torch.uint8, device=device, pin_memory=device == "cpu")

    ends = [(buffer("cuda"), buffer(other_end))[::way] for way in (1, -1)]
    streams = [torch.cuda.Stream() for _ in ends]

    def move() -> None:
        for stream, (target, source) in zip(streams, ends, strict=True):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    return move


def loopback(nbytes: int) -> Move:
    moves: list[Move] = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        for _ in range(2 * SOCKETS):
            sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
            share = nbytes // SOCKETS
            moves.append(partial(sender.sendall, b"x" * share))
            moves.append(partial(receiver.recv_into, bytearray(share), share, socket.MSG_WAITALL))
    return at_once(moves)


def main() -> None:
    nbytes = int(sys.argv[1]) << 20
    torch.set_num_threads(1)
    links = {"shm, CPU + CPU": host_copies(nbytes), "tcp": loopback(nbytes)}
    if torch.cuda.is_available():
        links["ipc, one card"] = gpu_copies(nbytes, "cuda")
        links["shm, CUDA + CPU"] = gpu_copies(nbytes, "cpu")
    for name, move in links.items():
        seconds = statistics.median(timeit.repeat(move, number=1, repeat=11))
        print(f"{name}: {seconds * 1e3:.2f} ms, {nbytes / seconds / 1e9:.1f} GB/s each way")


if __name__ == "__main__":
    main()
