"""Finds the place of a process that Slurm's srun started."""

from __future__ import annotations

import os
from functools import partial

from ..common import hostlist
from .place import LOOPBACK, Place, number, port_of, rank_within

# Slurm numbers its special steps, such as salloc's shell, from this value up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_MOST_NODES = 1 << 20


def find() -> Place | None:
    # Require a step: a batch script also has SLURM_PROCID and SLURM_NTASKS, but runs only once.
    step = os.environ.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP or _typed_in_a_shell():
        return None
    # In a heterogeneous step, these two variables count over all of its components.
    rank, size = rank_within("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    neighbours = os.environ.get("SLURM_GTIDS")
    local_size = len(neighbours.split(",")) if neighbours else None
    return Place("srun", rank, size, number("SLURM_LOCALID"), local_size, partial(_meet, rank))


def _typed_in_a_shell() -> bool:
    """Whether the command was typed under `srun --pty bash`, so that no other task runs it."""
    if "SLURM_PTY_PORT" not in os.environ or number("SLURM_TASK_PID") == os.getpid():
        return False
    # The tasks of an srun typed in that shell inherit SLURM_PTY_PORT, but not the terminal.
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _meet(rank: int, address: str) -> tuple[str, int]:
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ['SLURM_STEP_ID']}"
    return address or _first_node(rank), port_of(step)


def _first_node(rank: int) -> str:
    """The host of rank 0, as every rank can work it out from Slurm's variables."""
    nodes = _nodes("SLURM_STEP_NODELIST")
    if len(nodes) == 1:
        return LOOPBACK
    # A heterogeneous step lists its nodes by name, but numbers its ranks by component.
    in_step = set(nodes)
    first = next(node for node in (*_nodes_by_component(), *nodes) if node in in_step)
    here = os.environ.get("SLURMD_NODENAME", first)
    if rank == 0 and here != first:
        raise ValueError(
            f"rank 0 runs on {here}, but Slurm's variables lead the other ranks to {first}; "
            f"export MASTER_ADDR={here} before srun"
        )
    return first


def _nodes_by_component() -> list[str]:
    nodes: list[str] = []
    for component in range(number("SLURM_HET_SIZE") or 0):
        # An srun that makes its own allocation may set only the older name, with PACK.
        names = [f"SLURM_JOB_NODELIST_{kind}_GROUP_{component}" for kind in ("HET", "PACK")]
        nodes += next((_nodes(name) for name in names if name in os.environ), [])
    return nodes


def _nodes(variable: str) -> list[str]:
    text = os.environ.get(variable, "")
    try:
        return hostlist.expand(text, _MOST_NODES)
    except ValueError:
        raise ValueError(
            f"{variable}={text!r} is not a list of nodes; export MASTER_ADDR as rank 0's host"
        ) from None
