"""This host's RDMA ports as sysfs shows them: their state, their GIDs and how near they are."""

from __future__ import annotations

import os
from collections.abc import Sequence
from ipaddress import IPv6Address
from pathlib import Path
from typing import NamedTuple

from .options import Options
from .proxy.messages import MOST_RAILS

SYSFS = Path("/sys")

# Kinds of fabric, the preferred first. Two ports can talk only over a kind that both have.
INFINIBAND = "InfiniBand"
FABRICS = (
    INFINIBAND,
    "RoCE v2 over IPv4",
    "RoCE v2 over IPv6",
    "RoCE v2 over link-local IPv4",
    "RoCE v2 over link-local IPv6",
    "RoCE v1",
)


class Port(NamedTuple):
    device: str
    number: int
    guid: str
    gigabits: float
    # The best GID for each kind of fabric, and its index.
    gids: dict[str, tuple[str, int]]
    near: bool
    # How many levels of the PCIe tree it shares with the rank's device.
    depth: int
    # Why it cannot be used.
    problem: str = ""

    @property
    def best_fabric(self) -> str:
        return min(self.gids, key=FABRICS.index)

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


def has_devices() -> bool:
    return any((SYSFS / "class/infiniband").glob("*"))


def names() -> list[str]:
    """Of each device, and of each port."""
    ports = sorted((SYSFS / "class/infiniband").glob("*/ports/*"), key=_natural_order)
    devices = dict.fromkeys(port.parents[1].name for port in ports)
    return [*devices, *(f"{port.parents[1].name}:{port.name}" for port in ports)]


def find_ports(pci_address: str, options: Options) -> list[Port]:
    """Raises LookupError if there is none to choose from."""
    every = sorted((SYSFS / "class/infiniband").glob("*/ports/*"), key=_natural_order)
    allowed = [path for path in every if options.allows(path.parents[1].name, int(path.name))]
    if not every:
        raise LookupError("it has no RDMA device; load the NIC's driver, and ib_uverbs")
    if not allowed:
        names = ", ".join(f"{path.parents[1].name}:{path.name}" for path in every)
        raise LookupError(f"HETCCL_IB_HCA={options.hca!r} selects none of {names}")
    return [_read_port(path, pci_address, options.gid_index) for path in allowed]


def nearest(ports: Sequence[Port]) -> list[Port]:
    """Those that tie for nearest, among InfiniBand's and then among Ethernet's."""
    chosen: list[Port] = []
    for infiniband in (True, False):
        alike = [p for p in ports if not p.problem and (INFINIBAND in p.gids) == infiniband]
        # A management NIC can be nearer than the fast ones.
        fast = [port for port in alike if 2 * port.gigabits >= max(p.gigabits for p in alike)]
        best = max(((port.near, port.depth) for port in fast), default=None)
        chosen += [port for port in fast if (port.near, port.depth) == best][:MOST_RAILS]
    return chosen


def missed(ports: Sequence[Port], chosen: Sequence[Port], options: Options) -> list[str]:
    """What is wrong with ports that the user asked for, or that would have been better."""
    asked = options.hca and not options.hca.startswith("^")
    return [
        port.problem
        for port in ports
        if port.problem
        and (
            asked
            or (port.near, port.depth) > max((p.near, p.depth) for p in chosen)
            or port.gigabits > 2 * max(p.gigabits for p in chosen)
        )
    ]


def readable(gid: str) -> str:
    address = IPv6Address(gid)
    return f"::ffff:{address.ipv4_mapped}" if address.ipv4_mapped else str(address)


def _read_port(path: Path, pci_address: str, gid_index: int) -> Port:
    device, layer, state = path.parents[1], _read(path / "link_layer"), _read(path / "state")
    gigabits = float(_read(path / "rate").partition(" ")[0] or 1)
    place = _place(device / "device", pci_address)
    port = Port(device.name, int(path.name), _read(device / "node_guid"), gigabits, {}, *place)
    if layer not in (INFINIBAND, "Ethernet") or "RNIC" in _read(device / "node_type"):
        problem = "is neither InfiniBand nor RoCE"
    elif "ACTIVE" not in state:
        cure = "the subnet manager" if layer == INFINIBAND else "that its interface is up"
        problem = f"is {state.partition(' ')[2] or 'DOWN'}; check the cable, and {cure}"
    elif gids := _best_gids(path, layer, gid_index):
        return port._replace(gids=gids)
    elif gid_index >= 0:
        problem = f"has no GID at HETCCL_IB_GID_INDEX={gid_index}; unset that"
    else:
        problem = "has no GID; give its interface an IP address"
    return port._replace(problem=f"port {port} {problem}")


def _best_gids(port: Path, layer: str, wanted: int) -> dict[str, tuple[str, int]]:
    # An InfiniBand port's other GIDs are aliases, and an index that is set for RoCE is not for it.
    if layer == INFINIBAND:
        indices = [0]
    else:
        indices = [wanted] if wanted >= 0 else sorted(map(int, os.listdir(port / "gids")))
    best: dict[str, tuple[str, int]] = {}
    for index in indices:
        gid = _read(port / f"gids/{index}")
        # An unused entry has no interface part.
        if not gid.replace(":", "")[16:].strip("0"):
            continue
        # In a container, the entries of other namespaces cannot be read.
        version = INFINIBAND if layer == INFINIBAND else _read(port / f"gid_attrs/types/{index}")
        if version:
            best.setdefault(_fabric(version, IPv6Address(gid)), (gid, index))
    return best


def _fabric(version: str, gid: IPv6Address) -> str:
    if version == INFINIBAND:
        return INFINIBAND
    if "v2" not in version:
        return "RoCE v1"
    address = gid.ipv4_mapped or gid
    return f"RoCE v2 over {'link-local ' * address.is_link_local}IPv{address.version}"


def _place(nic: Path, pci_address: str) -> tuple[bool, int]:
    """Whether the NIC is on the rank's processor, and how much of its PCIe path is the device's."""
    device = SYSFS / "bus/pci/devices" / (pci_address or "none")
    mine = _cores(device) or sum(1 << core for core in os.sched_getaffinity(0))
    near = bool(mine & (_cores(nic) or mine))
    if not (device.exists() and nic.exists()):
        return near, 0
    shared = Path(os.path.commonpath([nic.resolve(), device.resolve()]))
    return near, len(shared.parts) - len((SYSFS / "devices").resolve().parts)


def _cores(device: Path) -> int:
    return int(_read(device / "local_cpus").replace(",", "") or "0", 16)


def _natural_order(port: Path) -> tuple[int, str, int]:
    name = port.parents[1].name
    return len(name), name, int(port.name)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
