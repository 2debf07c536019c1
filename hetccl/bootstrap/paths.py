"""The paths by which TCP can reach a peer, and what a socket shows of a path's state."""

from __future__ import annotations

import errno
import fcntl
import os
import select
import socket
import struct
import sys
import termios
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from ipaddress import ip_interface
from typing import NamedTuple

from .connection import own
from .peer_info import Contact, Interface
from .reach import Rail

# How long a path has to itself before the next is tried beside it.
_HEAD_START_SECONDS = 0.2
_POLL_MILLISECONDS = 20
# TCP makes its second try after about 0.6 s of silence.
_TRIES_OF_A_STALL = 2


class Path(NamedTuple):
    """A local address from which to dial, or "" for any, and where the peer listens."""

    source: str
    address: str
    port: int

    @property
    def rail(self) -> Rail:
        """The two addresses, which all ranks of the two hosts share."""
        return self.source, self.address

    def __str__(self) -> str:
        return f"{self.source} to {self.address}" if self.source else self.address


def paths_between(me: Contact, peer: Contact) -> list[Path]:
    """One path for each rail between two ranks. The peer gets the same rails in the same order.

    Interfaces in one subnet are paired. If the two ranks share no subnet, their interfaces are
    paired in the order of their addresses. A side with fewer interfaces uses some twice.
    """
    if len(me.interfaces) < 2 and len(peer.interfaces) < 2:
        return [Path("", peer.address, peer.port)]
    sides = [
        sorted(each.interfaces or [Interface(each.address, each.port)], key=_address_order)
        for each in (me, peer)
    ]
    # Some interfaces, such as docker0, have the same address on every host.
    repeated = {each.address for each in sides[0]} & {each.address for each in sides[1]}
    mine, theirs = ([each for each in side if each.address not in repeated] for side in sides)
    subnets = {each.subnet for each in mine} & {each.subnet for each in theirs}
    groups = [
        [[each for each in side if each.subnet == subnet] for side in (mine, theirs)]
        for subnet in sorted(subnets)
    ]
    pairs = [
        (ours[index % len(ours)], others[index % len(others)])
        for ours, others in groups or [[mine, theirs]]
        for index in range(max(len(ours), len(others)) if ours and others else 0)
    ]
    if len(pairs) > 1:
        return [Path(own_end.address, far.address, far.port) for own_end, far in pairs]
    only = pairs[0][1] if pairs else Interface(peer.address, peer.port)
    return [Path("", only.address, only.port)]


def _address_order(interface: Interface) -> int:
    return int(ip_interface(interface.address))


def start_connecting(path: Path) -> socket.socket:
    """A non-blocking socket that is connecting along `path`. It is writable once that has ended."""
    with ExitStack() as on_error:
        family = socket.AF_INET6 if ":" in path.address else socket.AF_INET
        sock = on_error.enter_context(own(socket.socket(family)))
        sock.setblocking(False)
        if path.source:
            sock.bind((path.source, 0))
        with suppress(BlockingIOError):
            sock.connect((path.address, path.port))
        on_error.pop_all()
    return sock


def connect(
    paths: Sequence[Path], seconds: float, check: Callable[[], None], worked: Collection[Rail] = ()
) -> tuple[socket.socket, Path]:
    """Connects along the first of `paths` that answers, and calls `check` while it waits.

    If none does, it raises ConnectionRefusedError if all refused, or one that has `worked` did.
    Another path may always have been behind a firewall.
    """
    untried, errors = list(paths), dict[Path, OSError]()
    trying: dict[int, tuple[socket.socket, Path]] = {}
    poller, next_start = select.poll(), time.monotonic()
    deadline = next_start + seconds + _HEAD_START_SECONDS * (len(paths) - 1)
    try:
        while (untried or trying) and (now := time.monotonic()) < deadline:
            if untried and (now > next_start or not trying):
                path, next_start = untried.pop(0), now + _HEAD_START_SECONDS
                try:
                    sock = start_connecting(path)
                except OSError as error:
                    errors[path] = error
                    continue
                trying[sock.fileno()] = sock, path
                poller.register(sock, select.POLLOUT)
            if not (ready := poller.poll(_POLL_MILLISECONDS)):
                check()
            for fd, _ in ready:
                poller.unregister(fd)
                sock, path = trying.pop(fd)
                if not (code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return sock, path
                sock.close()
                errors[path] = OSError(code, os.strerror(code))
    finally:
        for sock, _ in trying.values():
            sock.close()

    def weight(path: Path) -> int:
        code = errors[path].errno
        if code == errno.ECONNREFUSED:
            return 1 if path.rail in worked else -1
        return 2 * (code == errno.EMFILE)

    errors = {path: errors.get(path) or TimeoutError("timed out") for path in paths}
    raise errors[max(paths, key=weight)]


def abort(sock: socket.socket) -> None:
    """Closes with a reset. An orderly close would send old bytes, and look like an exit."""
    with sock, suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def is_connected(sock: socket.socket) -> bool:
    with suppress(OSError):
        return bool(sock.getpeername())
    return False


def is_stalled(sock: socket.socket) -> bool:
    """Whether the peer's kernel has stopped answering. A peer that only reads slowly has not."""
    _, _, retransmits, probes = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
    return max(retransmits, probes) >= _TRIES_OF_A_STALL


def has_delivered(sock: socket.socket) -> bool:
    """Whether the peer's kernel has all that was written to the socket."""
    queued = int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    # A socket that has been reset takes no bytes, and so has none queued.
    return not queued and is_connected(sock)


def listens_locally(peer: Contact) -> bool:
    """Whether a rank of this network namespace still listens. No firewall can hide that."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(f"\0{peer.local_name}") != errno.ECONNREFUSED
