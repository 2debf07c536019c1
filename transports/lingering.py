"""Device memory that a peer has mapped, and that must stay until the peer lets go.

Freed sooner, its address could go to a new block, which the peer's driver would refuse to map.
Freeing waits for the device's streams, so only a thread that is destroying a group does it.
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

# Ranks that destroy a group together are well within this of each other.
_UNMAP_WAIT_SECONDS = 0.5


class _Block(NamedTuple):
    # The peer holds the other end.
    claim: socket.socket
    memory: ExitStack
    awaited_until: float


_blocks: list[_Block] = []
_lock = threading.RLock()


@contextmanager
def lent(allocation: AbstractContextManager[T], connection: Connection) -> Iterator[T]:
    """Both ends of `wire` lend a block. Each must unmap the other's before it leaves this."""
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
    # A forked child has closed the socket, and the block is not its to free.
    if block.claim.fileno() < 0:
        return False
    poller = select.poll()
    poller.register(block.claim, select.POLLIN)
    return bool(poller.poll(max(0.0, block.awaited_until - time.monotonic()) * 1000))
