"""Messages between a rank and its proxy. Each is a JSON object, with any file descriptors."""

from __future__ import annotations

import json
import os
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hetccl import _core

Message = dict[str, Any]

# The routes by which a NIC reaches a link's slots. With the last two, the slots are on the device.
HOST, DMA_BUF, POINTER = "host memory", "dma-buf", "peer memory"

# The rank looks for these words in an error, to choose the cure that it adds.
CANNOT_OPEN, OLD_PYVERBS = "cannot open", "this pyverbs cannot register a dma-buf"
# A rail whose test has an error with these words is never tried again.
UNREACHED = "a NIC could not reach the memory"

# The most queue pairs that one link has.
MOST_RAILS = 32

_MOST_BYTES = 1 << 16
_MOST_FDS = 2


class VerbsError(Exception):
    """An RDMA operation has failed. The message gives the cause and, if one is known, the cure."""

    errno: int | None = None


def proxy_command(python: str) -> list[str]:
    return [python, str(Path(__file__).with_name("start.py")), str(Path(_core.__file__).parent)]


def spawn(command: Sequence[str], control: socket.socket) -> subprocess.Popen[bytes]:
    """Starts a process, which takes over `control`. It ends if the calling thread does."""
    with control:
        # A new session keeps Ctrl-C from the process, so that the rank decides what happens.
        return subprocess.Popen(
            [*command, str(control.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[control.fileno()],
            start_new_session=True,
        )


def send(control: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    socket.send_fds(control, [json.dumps(message).encode()], fds)


def receive(control: socket.socket) -> tuple[Message | None, list[int]]:
    """The next message and its file descriptors. The message is None if the other end has gone."""
    try:
        data, fds, _, _ = socket.recv_fds(control, _MOST_BYTES, _MOST_FDS)
    except ConnectionError:
        return None, []
    for fd in fds:
        os.set_inheritable(fd, False)
    return json.loads(data) if data else None, fds
