"""Finding this process's rank under torchrun or mpirun, and starting local ranks without either."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_MPI_RANK = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")
# How long the other ranks get to report a failure before they are ended.
_GRACE_SECONDS = 10.0


def local_rank() -> int | None:
    return next((int(os.environ[name]) for name in _LOCAL_RANK if name in os.environ), None)


def under_launcher() -> bool:
    return any(name in os.environ for name in ("RANK", *_MPI_RANK))


def rank_and_size() -> tuple[int, int]:
    if "RANK" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    world = _mpi().COMM_WORLD
    return world.rank, world.size


def init_world() -> None:
    """Makes hetccl's default group from whichever launcher started this process."""
    import torch.distributed as dist

    if "RANK" in os.environ:
        return dist.init_process_group("hetccl")
    world = _mpi().COMM_WORLD
    one_host = world.Split_type(_mpi().COMM_TYPE_SHARED).size == world.size
    if world.rank == 0:
        host = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if one_host else socket.getfqdn())
        store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        world.bcast((host, store.port))
    else:
        store = dist.TCPStore(*world.bcast(None))
    dist.init_process_group("hetccl", store=store, rank=world.rank, world_size=world.size)


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except ImportError:
        raise ValueError("running under mpirun needs mpi4py; pip install mpi4py") from None
    return MPI


def run_local_ranks(arguments: Sequence[str], settings: Sequence[Mapping[str, str]]) -> int:
    """Runs Python with `arguments` once for each entry of `settings`. Returns an exit status."""
    from torch.distributed import TCPStore

    # Held here, as torchrun's agent holds it, so that no rank has to find a free port.
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    threads = max(1, len(os.sched_getaffinity(0)) // len(settings))
    shared = {
        "OMP_NUM_THREADS": str(threads),
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(len(settings)),
    }
    ranks: list[subprocess.Popen[bytes]] = []
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for rank, own in enumerate(settings):
            environment = {**shared, **own, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            ranks.append(subprocess.Popen([sys.executable, *arguments], env=environment))
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.05)
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
            time.sleep(0.05)
        return int(any(codes))
    finally:
        for process in ranks:
            process.kill()
            process.wait()
