"""How long a world takes to go on after a kill, and to admit a replacement.

    python bench/regroup.py [--ranks 8] [--rounds 5] [--transport tcp] [--two-hosts]

Each round makes a world of CPU ranks in two domains, and kills its rank 0 during all-reduces.
With --two-hosts, each domain is in a network namespace of its own, which needs root and iproute2.

- "go on" runs from the kill until the last survivor's next all-reduce has ended.
- "join" runs from the start of the replacement's process until its first all-reduce has ended. The
  process is forked with torch already imported; the last line gives the time of that import.

With hetccl, rank 0 also hosts torch's store. Gloo is the peer. It gets an easier task, since its
store, a file, outlives the kill, and its ranks are told the new membership. They destroy the world,
and make it again.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from network import address, network

from hetccl import elastic

_STEP_SECONDS = 0.02
_LIMIT_SECONDS = 60
_NETWORK_NAMESPACE = 0x40000000


class Round(NamedTuple):
    """What the processes of one round share."""

    backend: str
    ranks: int
    transport: str
    # The namespace of each domain, or none.
    hosts: list[str]
    meeting_place: Path
    # A queue to the parent, for the time at which each process ends each phase.
    events: Any


def checked_all_reduce() -> None:
    ranks, places = dist.get_world_size(), torch.arange(1024)
    mine = places * (dist.get_rank() + 1)
    dist.all_reduce(mine)
    if not torch.equal(mine, places * (ranks * (ranks + 1) // 2)):
        sys.exit(f"rank {dist.get_rank()} of {ranks} got a wrong sum")


def first_world(this: Round, number: int, store: dist.Store) -> None:
    if this.backend == "hetccl":
        port = int(store.get("port")) if number else 0
        host = address(0) if this.hosts else "127.0.0.1"
        own = dist.TCPStore(host, port, is_master=not number, wait_for_workers=False)
        store.set("port", str(own.port))
        store = own
    dist.init_process_group(this.backend, store=store, rank=number, world_size=this.ranks)


def gloos_next_world(store: dist.Store, rank: int, ranks: int, name: str) -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(name, store), rank=rank, world_size=ranks
    )


def has_grown(this: Round, number: int, store: dist.Store) -> bool:
    if this.backend == "hetccl":
        return elastic.grow(this.meeting_place)
    is_waiting = torch.tensor(number == 1 and store.check(["waiting"]))
    dist.broadcast(is_waiting, 0)
    if is_waiting:
        gloos_next_world(store, number - 1, this.ranks, "grown")
    return bool(is_waiting)


def live(this: Round, number: int) -> None:
    """One process. The one whose `number` is the world's size is the replacement."""
    domain = int(2 * number >= this.ranks)
    os.environ.update(
        HETCCL_DEVICE="cpu", HETCCL_DOMAIN="ab"[domain], HETCCL_TRANSPORT=this.transport,
        GLOO_SOCKET_IFNAME="rail0" if this.hosts else "lo",
    )  # fmt: skip
    torch.set_num_threads(1)
    # A file, since the parent's network cannot be reached from a namespace.
    store = dist.FileStore(f"{this.meeting_place}.store")
    if this.hosts:
        with open(f"/run/netns/{this.hosts[domain]}") as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), _NETWORK_NAMESPACE):
                sys.exit(f"process {number} cannot enter {namespace.name}")
    if number < this.ranks:
        survive(this, number, store)
        while not has_grown(this, number, store):
            time.sleep(_STEP_SECONDS)
    elif this.backend == "hetccl":
        elastic.join(this.meeting_place)
    else:
        store.set("waiting", "")
        gloos_next_world(store, number - 1, this.ranks, "grown")
    checked_all_reduce()
    this.events.put(time.monotonic())
    # A rank that exits at once would slow down the others' last call.
    time.sleep(_LIMIT_SECONDS)


def survive(this: Round, number: int, store: dist.Store) -> None:
    first_world(this, number, store)
    checked_all_reduce()
    this.events.put(time.monotonic())
    with suppress(RuntimeError):
        while True:
            checked_all_reduce()
    if this.backend == "hetccl":
        elastic.shrink()
    else:
        gloos_next_world(store, number - 1, this.ranks - 1, "shrunk")
    checked_all_reduce()
    this.events.put(time.monotonic())


def play(this: Round, context: Any) -> Iterator[float]:
    """Yields the seconds to go on, and the seconds to join."""

    def last_of(count: int) -> float:
        return max(float(this.events.get(timeout=_LIMIT_SECONDS)) for _ in range(count))

    with ExitStack() as running:

        def start(number: int) -> Any:
            process = context.Process(target=live, args=(this, number))
            process.start()
            running.callback(process.join)
            running.callback(process.kill)
            return process

        victim, *_ = [start(number) for number in range(this.ranks)]
        last_of(this.ranks)
        time.sleep(0.3)
        since = time.monotonic()
        victim.kill()
        yield last_of(this.ranks - 1) - since
        since = time.monotonic()
        start(this.ranks)
        yield last_of(this.ranks) - since


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--transport", default="auto", help="the value of HETCCL_TRANSPORT")
    parser.add_argument("--two-hosts", action="store_true")
    options = parser.parse_args()
    if options.ranks < 2 or options.rounds < 1:
        parser.error("--ranks must be at least 2, and --rounds at least 1")
    context = multiprocessing.get_context("forkserver")
    groups = "hetccl.backends", "hetccl.transports"
    plug_ins = [entry.module for group in groups for entry in entry_points(group=group)]
    context.set_forkserver_preload(["hetccl.elastic", *plug_ins])
    times: dict[str, list[list[float]]] = {"hetccl": [], "gloo": []}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as made:
        hosts = []
        if options.two_hosts:
            two = made.enter_context(network(2))
            two.rails(0)
            hosts = two.names
        for name in (f"{backend} {turn}" for turn in range(options.rounds) for backend in times):
            backend, place = name.split()[0], Path(folder, name)
            this = Round(backend, options.ranks, options.transport, hosts, place, context.Queue())
            times[backend].append(list(play(this, context)))
    print(f"{options.ranks} ranks, seconds: median (worst) of {options.rounds} rounds")
    for backend, rounds in times.items():
        cells = [
            f"{statistics.median(each):.2f} ({max(each):.2f})" for each in zip(*rounds, strict=True)
        ]
        print(f"{backend:8}go on {cells[0]}   join {cells[1]}")
    since = time.monotonic()
    subprocess.run([sys.executable, "-c", "import hetccl.elastic, os; os._exit(0)"], check=True)
    print(f"starting Python and importing torch and hetccl: {time.monotonic() - since:.2f}")


if __name__ == "__main__":
    main()
