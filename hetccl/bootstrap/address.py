"""Where this process is, and the address on which its peers can reach it."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

_SIOCGIFADDR = 0x8915
_PROBE_SECONDS = 0.5


def machine_identity() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()}/{boot.read_text().strip() if boot.exists() else ''}"


def network_identity() -> str:
    """Abstract Unix sockets reach exactly the processes of one network namespace."""
    return f"{machine_identity()}/{os.readlink('/proc/self/ns/net')}"


def has_gone(address: str, port: int, network: str) -> bool:
    """Whether a rank that was listening there no longer is."""
    if ip_address(address).is_loopback and network != network_identity():
        return False
    try:
        socket.create_connection((address, port), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def address_of_interface(name: str) -> str:
    if name not in (names := interfaces()):
        raise ValueError(f"HETCCL_SOCKET_IFNAME={name!r} is not one of: {', '.join(names)}")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        request = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
        return socket.inet_ntoa(request[20:24])
    with suppress(FileNotFoundError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, *_, interface = line.split()
            address = IPv6Address(int(digits, 16))
            if interface == name and not address.is_link_local:
                return str(address)
    raise ValueError(f"HETCCL_SOCKET_IFNAME={name!r} has no address; name another interface")


def address_towards(host: str) -> str:
    """The local address that routes to `host`. Connecting a datagram socket sends nothing."""
    with suppress(socket.gaierror):
        routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in sorted(routes, key=lambda r: r[0] != socket.AF_INET):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    # Right for one host. Ranks on several are told to name an interface.
    return "127.0.0.1"
