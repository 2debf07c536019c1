"""Identifies this process's machine, and finds the address on which its peers can reach it."""

from __future__ import annotations

import fcntl
import os
import secrets
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from ..common import nccl_settings, settings

_SIOCGIFFLAGS, _SIOCGIFADDR, _SIOCGIFNETMASK = 0x8913, 0x8915, 0x891B
# A link has at most this many sockets.
_MOST_INTERFACES = 16
_IFF_RUNNING = 0x40
_PROBE_SECONDS = 0.5


# By pid, so that a forked child does not take its parent's name.
_process_names: dict[int, str] = {}


def boot_identity() -> str:
    """A name that is the same for all processes under one running kernel, in any container."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else ""


def machine_identity() -> str:
    """A name that is the same for processes with one hostname under one running kernel."""
    return f"{socket.gethostname()}/{boot_identity()}"


def network_identity() -> str:
    """A name that is the same for processes in one network namespace of one machine.

    Exactly these processes can reach each other over abstract Unix sockets.
    """
    return f"{machine_identity()}/{os.readlink('/proc/self/ns/net')}"


def process_identity() -> str:
    """A name for this process. Containers can repeat a pid, so it is random."""
    return _process_names.setdefault(os.getpid(), secrets.token_hex(8))


def refuses(address: str, port: int, network: str) -> bool:
    """Whether a rank's listener now refuses connections. Any doubt gives False."""
    # Another namespace's loopback address cannot be tested from here.
    if ip_address(address).is_loopback and network != network_identity():
        return False
    try:
        socket.create_connection((address, port), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def interfaces_among(listed: str, usual: str = "") -> list[str]:
    """The interfaces that a list selects, the best first. The list is written as for NCCL.

    The best are those that the list names in full, and then the one whose address is `usual`.
    Loopback counts only if there is no other. Raises ValueError if none is running with an address.
    """
    names = interfaces()
    try:
        selected = [name for name in names if nccl_settings.matches(listed, name, 1)]
    except ValueError:
        selected = []
    if not selected:
        raise ValueError(
            f"{listed!r} is not one of: {', '.join(names)}; nor does it select one, as a list like "
            "eth, =eth0,eth1 or ^docker would"
        )
    in_full = [entry.strip() for entry in listed.removeprefix("=").split(",")]
    ranked = []
    for name in filter(_is_running, selected):
        with suppress(ValueError):
            own = address_of_interface(name)
            ranked.append(((ip_address(own).is_loopback, name not in in_full, own != usual), name))
    if not ranked:
        raise ValueError(f"{listed!r} selects no running interface that has an address")
    ranked.sort(key=lambda entry: entry[0])
    return [ranked[0][1], *(name for (is_loopback, _, _), name in ranked[1:] if not is_loopback)]


def _is_running(name: str) -> bool:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFFLAGS, struct.pack("40s", name.encode()))
    return bool(struct.unpack_from("H", reply, 16)[0] & _IFF_RUNNING)


def chosen_interfaces(usual: str = "") -> list[str]:
    """The interfaces that HETCCL_SOCKET_IFNAME selects, or none if that is unset."""
    if (given := settings.text("SOCKET_IFNAME")) in interfaces():
        return [given]
    return settings.parsed("SOCKET_IFNAME", lambda listed: interfaces_among(listed, usual), [])


def address_of_interface(name: str) -> str:
    return _address_and_prefix(name)[0]


def addresses_of(names: Sequence[str]) -> list[tuple[str, int]]:
    """The interfaces' addresses and prefix lengths, as far as they have the first's IP version."""
    found = list(dict(map(_address_and_prefix, names)).items())
    return [each for each in found if (":" in each[0]) == (":" in found[0][0])][:_MOST_INTERFACES]


def _address_and_prefix(name: str) -> tuple[str, int]:
    """An interface's IPv4 address, or else its first IPv6 address that is not link-local."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        own, mask = (
            fcntl.ioctl(probe, request, struct.pack("40s", name.encode()))[20:24]
            for request in (_SIOCGIFADDR, _SIOCGIFNETMASK)
        )
        return socket.inet_ntoa(own), int.from_bytes(mask, "big").bit_count()
    with suppress(FileNotFoundError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, _, prefix, *_, interface = line.split()
            address = IPv6Address(int(digits, 16))
            if interface == name and not address.is_link_local:
                return str(address), int(prefix, 16)
    raise ValueError(f"{name!r} has no address; name another interface in HETCCL_SOCKET_IFNAME")


def address_towards(host: str) -> str:
    """The local address that routes to `host`. No packet is sent to `host` to find it."""
    with suppress(socket.gaierror):
        routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in sorted(routes, key=lambda r: r[0] != socket.AF_INET):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    # With no route, assume a job on one host. If it has several, `check_addresses` will ask the
    # user to name an interface.
    return "127.0.0.1"
