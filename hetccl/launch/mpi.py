"""Finds the place of a process that Open MPI's mpirun or MPICH's mpiexec started."""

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
    # `srun --mpi=pmi2` also sets PMI_RANK, but Slurm's own variables then give more information.
    by_srun = "SLURM_STEP_ID" in os.environ and "MPI_LOCALRANKID" not in os.environ
    if "PMI_RANK" not in os.environ or by_srun:
        return None
    ranks = rank_within("PMI_RANK", "PMI_SIZE")
    place = Place("mpiexec", *ranks, number("MPI_LOCALRANKID"), number("MPI_LOCALNRANKS", least=1))
    job = _pmi_server_pid if place.local_size == place.size else str
    return replace(place, meet=partial(_meet, place, job))


def _pmi_server_pid() -> str:
    """A name for an MPICH job on one host: the id of the process at the other end of PMI_FD.

    MPICH itself exports no name for a job.
    """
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
    """The address and port of rank 0's store.

    `job` returns a name that all the job's ranks share.
    """
    # Open MPI cannot be initialised twice in one rank, and the user's program may need it. So use
    # MPI only when rank 0's host cannot be found otherwise.
    if address or place.local_size == place.size:
        return address or LOOPBACK, port_of(job())
    return _ask_rank_zero(place)


def _ask_rank_zero(place: Place) -> tuple[str, int]:
    """Has rank 0 broadcast its host and a free port through mpi4py."""
    cure = f"or have {place.launcher} export MASTER_ADDR as rank 0's host"
    we_start_mpi = "mpi4py.MPI" not in sys.modules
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
        # The launcher kills the job if a rank that initialised MPI exits without finalising it.
        if we_start_mpi:
            MPI.Finalize()
