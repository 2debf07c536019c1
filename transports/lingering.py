"""Delays freeing an `ipc` block until the peer that mapped the block has unmapped it.

If the block were freed sooner, a new block could get the same address, and the peer's driver would
refuse to map the new one. Freeing also waits for the device's streams, so it is done only by a
thread that is destroying a group.
"""

from __future__ import annotations

import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple, TypeVar

from hetccl.bootstrap.connection import Connection, own

T = TypeVar("T")

# How long to wait for the peer to unmap. Ranks that destroy a group together need much less.
_UNMAP_WAIT_SECONDS = 0.5


class _Block(NamedTuple):
    """A block whose link has closed, and which has not been freed yet."""

    # One end of a socket pair. The peer closes the other end when it unmaps the block, or dies.
    claim: socket.socket
    memory: ExitStack
    awaited_until: float


_blocks: list[_Block] = []
_lock = threading.RLock()


@contextmanager
def lent(allocation: AbstractContextManager[T], connection: Connection) -> Iterator[T]:
    """Enters `allocation` and yields its block. On exit, leaves the block for `free_unclaimed`.

    Both ends of `connection` call this together. Each end must unmap the other's block before it
    leaves the `with` block.
    """
    memory = ExitStack()
    block = memory.enter_context(allocation)
    claim, theirs = map(own, socket.socketpair())
    memory.enter_context(claim)
    try:
        with theirs:
            connection.send_descriptor(theirs.fileno())
        with own(socket.socket(fileno=connection.receive_descriptor())):
            yield block
    finally:
        with _lock:
            _blocks.append(_Block(claim, memory, time.monotonic() + _UNMAP_WAIT_SECONDS))


def free_unclaimed() -> None:
    """Frees the blocks that their peers have unmapped, and keeps the rest for a later call."""
    with _lock:
        blocks = _blocks.copy()
        _blocks.clear()
    for block in blocks:
        if _is_unclaimed(block):
            block.memory.close()
        else:
            with _lock:
                _blocks.append(block)


def _is_unclaimed(block: _Block) -> bool:
    # In a forked child the socket is closed, and the block belongs to the parent.
    if block.claim.fileno() < 0:
        return False
    poller = select.poll()
    poller.register(block.claim, select.POLLIN)
    return bool(poller.poll(max(0.0, block.awaited_until - time.monotonic()) * 1000))
