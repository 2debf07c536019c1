"""A process of Open MPI's mpirun, or of MPICH's mpiexec."""

from __future__ import annotations

import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from .place import LOOPBACK, Place, free_port, number, port_of, rank_within


def find_open_mpi() -> Place | None:
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        return None
    ranks = rank_within("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    local = number("OMPI_COMM_WORLD_LOCAL_RANK"), number("OMPI_COMM_WORLD_LOCAL_SIZE", least=1)
    place = Place("mpirun", *ranks, *local)
    return replace(place, meet=partial(_meet, place, lambda: os.environ.get("PMIX_NAMESPACE", "")))


def find_mpich() -> Place | None:
    # `srun --mpi=pmi2` sets PMI_RANK too, and Slurm's own variables then say more.
    by_srun = "SLURM_STEP_ID" in os.environ and "MPI_LOCALRANKID" not in os.environ
    if "PMI_RANK" not in os.environ or by_srun:
        return None
    ranks = rank_within("PMI_RANK", "PMI_SIZE")
    place = Place("mpiexec", *ranks, number("MPI_LOCALRANKID"), number("MPI_LOCALNRANKS", least=1))
    job = _proxy_process if place.local_size == place.size else str
    return replace(place, meet=partial(_meet, place, job))


def _proxy_process() -> str:
    """MPICH exports no name for a job. On one host, the process behind PMI_FD stands for it."""
    descriptor = number("PMI_FD")
    if descriptor is not None:
        with (
            suppress(OSError),
            socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as pmi,
        ):
            peer = pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
            return str(struct.unpack("3i", peer)[0])
    return ""


def _meet(place: Place, job: Callable[[], str], address: str) -> tuple[str, int]:
    # Open MPI cannot start twice in a rank, so MPI is left to the program wherever possible.
    if address or place.local_size == place.size:
        return address or LOOPBACK, port_of(job())
    return _ask_rank_zero(place)


def _ask_rank_zero(place: Place) -> tuple[str, int]:
    cure = f"or have {place.launcher} export MASTER_ADDR as rank 0's host"
    ours = "mpi4py.MPI" not in sys.modules
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            f"rank {place.rank} needs mpi4py to find rank 0 on another host ({error}); "
            f"pip install mpi4py, {cure}"
        ) from None
    try:
        if MPI.COMM_WORLD.size != place.size:
            raise ValueError(
                f"rank {place.rank} is one of {place.size}, but mpi4py sees "
                f"{MPI.COMM_WORLD.size}; install it for the MPI of this {place.launcher}, {cure}"
            )
        own = (socket.getfqdn(), free_port()) if place.rank == 0 else None
        host, port = MPI.COMM_WORLD.bcast(own)
        return host, port
    finally:
        # The launcher ends the job if a rank that has started MPI exits without ending it.
        if ours:
            MPI.Finalize()
