"""A process's place in its job, and helpers for reading it from a launcher's variables."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Callable
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
# The ports for a store: below the kernel's ephemeral range, and below torch's default of 29500.
_PORTS = range(20000, 29400)


@dataclass(frozen=True)
class Place:
    """What a launcher tells a process: its rank in the job and on its host, and both sizes."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    # Takes MASTER_ADDR, or "" if that is unset, and returns the address and port of rank 0's store.
    # It may wait for the other ranks.
    meet: Callable[[str], tuple[str, int]] | None = None


def number(name: str, least: int = 0, most: int = 2**31 - 1) -> int | None:
    """An environment variable as a whole number, or None if it is unset or empty."""
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdecimal() and least <= int(text) <= most):
        raise ValueError(
            f"{name}={text!r} is not a whole number from {least} to {most}; correct it or unset it"
        )
    return int(text)


def rank_within(rank_name: str, size_name: str) -> tuple[int, int]:
    """Reads a rank and a size from the two named variables, and checks that they agree."""
    rank, size = number(rank_name), number(size_name, least=1)
    if rank is None or size is None:
        missing = rank_name if rank is None else size_name
        raise ValueError(f"{missing} is not set; set both {rank_name} and {size_name}, or neither")
    if rank >= size:
        raise ValueError(f"{rank_name}={rank} is not below {size_name}={size}; ranks count from 0")
    return rank, size


def port_of(job: str) -> int:
    """A port derived from the job's name.

    The job's ranks all get the same port without talking, and another job is unlikely to get it.
    """
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
