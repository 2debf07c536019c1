"""What every launcher tells a process, and the parts that reading it has in common."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Callable
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
# Below the kernel's ephemeral ports, and below torch's default.
_PORTS = range(20000, 29400)


@dataclass(frozen=True)
class Place:
    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    # The address and port of rank 0's store, given MASTER_ADDR or "". May wait for the other ranks.
    meet: Callable[[str], tuple[str, int]] | None = None


def number(name: str, least: int = 0, most: int = 2**31 - 1) -> int | None:
    """The variable's value, or None if it is unset or empty."""
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdecimal() and least <= int(text) <= most):
        raise ValueError(
            f"{name}={text!r} is not a whole number from {least} to {most}; correct it or unset it"
        )
    return int(text)


def rank_within(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = number(rank_name), number(size_name, least=1)
    if rank is None or size is None:
        missing = rank_name if rank is None else size_name
        raise ValueError(f"{missing} is not set; set both {rank_name} and {size_name}, or neither")
    if rank >= size:
        raise ValueError(f"{rank_name}={rank} is not below {size_name}={size}; ranks count from 0")
    return rank, size


def port_of(job: str) -> int:
    """One that a job's ranks agree on without talking, and that another job is unlikely to have."""
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
