"""What a rank and its proxy say to each other: one JSON object a packet, with descriptors."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

# Where a link's slots are, and so how a NIC gets to them.
HOST, DMA_BUF, POINTER = "host memory", "dma-buf", "peer memory"

MOST_RAILS = 8

_MOST_BYTES = 1 << 16
_MOST_FDS = 2


class VerbsError(Exception):
    """Names a cause and its cure."""


def send(control: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    socket.send_fds(control, [json.dumps(message).encode()], fds)


def receive(control: socket.socket) -> tuple[Message | None, list[int]]:
    """No message means that the other end has gone."""
    try:
        data, fds, _, _ = socket.recv_fds(control, _MOST_BYTES, _MOST_FDS)
    except ConnectionError:
        return None, []
    for fd in fds:
        os.set_inheritable(fd, False)
    return json.loads(data) if data else None, fds
