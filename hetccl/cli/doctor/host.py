"""`hetccl doctor` without a launcher: checks this host's devices, network, limits and settings."""

from __future__ import annotations

import os
import platform
import re
import resource
import socket
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import torch

from ...bootstrap import address
from ...cluster.description import Description
from ...cluster.units import spell_bytes
from ...common import settings
from ...common.constants import VERSION
from ...device import registry
from ...device.contract import Backend
from ...discovery.site_interface import named_address
from ...link import selection
from ...link.budget import DEFAULT_LIMIT
from ...link.contract import Remark
from ..terminal import say

PCI_DEVICES = Path("/sys/bus/pci/devices")
_FEWEST_DESCRIPTORS = 4096
_SECRET = re.compile("SECRET|TOKEN|PASSW|CREDENTIAL|AUTH|_KEY|APIKEY", re.IGNORECASE)


def examine_host() -> int:
    say(
        f"hetccl {VERSION} on {socket.gethostname()}: torch {torch.__version__}, Python "
        f"{platform.python_version()}, {platform.machine()}, {len(os.sched_getaffinity(0))} cores"
    )
    sections = remarks_by_section()
    for title, remarks in sections.items():
        if remarks:
            say("", title, *(f"  {'PROBLEM: ' * bad}{text}" for text, bad in remarks))
    problems = sum(remark.is_problem for remarks in sections.values() for remark in remarks)
    say("", f"{problems or 'No'} problem{'s' * (problems != 1)} found.")
    return int(problems > 0)


def remarks_by_section(backend: Backend | None = None) -> dict[str, list[Remark]]:
    """What there is to say about this host. Without a `backend`, it opens the one of rank 0."""
    sections = {"Devices": list(_devices()), "Interfaces": list(_interfaces())}
    try:
        if backend is None:
            _, backend = registry.open_backend(settings.text("DEVICE").lower(), 0, None)
            sections["Devices"].append(Remark(f"rank 0 would use {backend.device}"))
        for name, transport in selection.transports().items():
            sections[name.upper()] = transport.examine(backend)
    except (ValueError, RuntimeError) as error:
        sections["Devices"].append(Remark(str(error), True))
    return sections | {"Limits": list(_limits()), "Settings": list(_settings())}


def shown_variables(*prefixes: str) -> dict[str, str]:
    """The environment variables whose names have one of `prefixes`, without any secret's value."""
    known = settings.names(selection.transport_settings())

    def shown(name: str) -> str:
        # A setting that hetccl does not know may be HETCCL_SECRET with a typing mistake.
        is_hidden = _SECRET.search(name) or (name.startswith("HETCCL_") and name not in known)
        return "(hidden)" if is_hidden else os.environ[name]

    return {name: shown(name) for name in sorted(os.environ) if name.startswith(prefixes)}


def _devices() -> Iterator[Remark]:
    for vendor, kind in registry.backends().items():
        if not (reason := kind.unavailable()):
            yield from _usable(vendor, kind)
        elif cards := _on_the_bus(kind):
            cure = f"install torch for {vendor} and its driver, and let this process see the cards"
            yield Remark(
                f"{vendor}: the PCI bus has {cards} of its cards, but {reason}; {cure}", True
            )
        else:
            yield Remark(f"{vendor}: none ({reason})")


def _usable(vendor: str, kind: type[Backend]) -> Iterator[Remark]:
    try:
        backend = kind(None, 0)
    except (ValueError, RuntimeError, OSError) as error:
        yield Remark(f"{vendor}: {error}", True)
        return
    yield Remark(f"{vendor}: library {backend.library.name} {backend.library_version()}".rstrip())
    for index, (name, nbytes) in enumerate(backend.devices()):
        yield Remark(f"  {kind.device_type}:{index}: {name}, {spell_bytes(nbytes)}")


def _on_the_bus(kind: type[Backend]) -> int:
    """How many of the vendor's cards are on the PCI bus, whether or not torch can use them."""
    vendor, classes = kind.pci_ids
    return sum(
        (card / "vendor").read_text().strip() == vendor
        and (card / "class").read_text().startswith(classes)
        for card in PCI_DEVICES.glob("*")
    )


def _interfaces() -> Iterator[Remark]:
    for name in address.interfaces():
        with suppress(ValueError):
            yield Remark(f"{name}: {address.address_of_interface(name)}")
    master = os.environ.get("MASTER_ADDR")
    own = address.address_towards(master) if master else ""
    named = "" if settings.text("SOCKET_IFNAME") else named_address(own)
    if named:
        yield Remark(f"following NCCL_SOCKET_IFNAME to {named}, if all hosts can reach that")
    if master:
        yield Remark(f"the route to MASTER_ADDR={master} leaves from {own}")
        if all(ip_address(each).is_loopback for each in (own, named or own)) and not settings.text(
            "SOCKET_IFNAME"
        ):
            yield Remark("  other hosts cannot reach that; for several, set HETCCL_SOCKET_IFNAME")


def _limits() -> Iterator[Remark]:
    # Check the hard limits, since hetccl raises the soft limits to them by itself.
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    has_rdma = any(each.fallible and each.nics() for each in selection.transports().values())
    if locked == resource.RLIM_INFINITY:
        yield Remark("locked memory: unlimited")
    elif has_rdma and locked < DEFAULT_LIMIT.host:
        cure = "raise it with ulimit -l unlimited, or in Docker --ulimit memlock=-1"
        yield Remark(f"locked memory: {spell_bytes(locked)}, too little for RDMA; {cure}", True)
    else:
        yield Remark(f"locked memory: {spell_bytes(locked)}")
    few = 0 <= files < _FEWEST_DESCRIPTORS
    yield Remark(f"open files: {files}" + "; a large job needs more: raise ulimit -Hn" * few, few)


def _settings() -> Iterator[Remark]:
    given = shown_variables("HETCCL_")
    yield from (Remark(f"{name}={value}") for name, value in given.items())
    yield from [Remark("none is set")] * (not given)
    complaints = list(settings.unknown(selection.transport_settings()))
    try:
        chosen = settings.Settings.from_environment(selection.transport_settings())
        address.addresses_of(address.chosen_interfaces())
        if chosen.topology:
            yield Remark(
                f"the topology has {', '.join(Description(Path(chosen.topology)).domains)}"
            )
    except ValueError as error:
        complaints.append(str(error))
    yield from (Remark(complaint, True) for complaint in complaints)
