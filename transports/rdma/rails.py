"""Which of two ranks' ports talk to which."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from ipaddress import IPv6Address
from typing import NamedTuple

from .ports import FABRICS, INFINIBAND, Port, readable


class End(NamedTuple):
    port: Port
    gid: str
    gid_index: int

    def __str__(self) -> str:
        return f"{self.port} (GID {readable(self.gid)})"


Rails = list[tuple[End, End]]


def pair_up(ours: Sequence[Port], theirs: Sequence[Port]) -> list[Rails]:
    """InfiniBand's rails, then those of the best kind of RoCE. Both ends put the same side first.

    Separate InfiniBand fabrics usually have one subnet prefix, so only trying tells them apart.
    """
    infiniband, *roce = (_rails(ours, theirs, fabric) for fabric in FABRICS)
    return [rails for rails in (infiniband, next(filter(None, roce), [])) if rails]


def _rails(ours: Sequence[Port], theirs: Sequence[Port], fabric: str) -> Rails:
    """They use every port of the side with more."""
    sides = [[End(p, *p.gids[fabric]) for p in side if fabric in p.gids] for side in (ours, theirs)]
    swapped = len(sides[0]) < len(sides[1])
    more, fewer = sides[::-1] if swapped else sides
    rails = []
    for index, end in enumerate(more):
        # Rails are often subnets with no route between them. Only IP can have one.
        neighbours = [other for other in fewer if _subnet(other.gid) == _subnet(end.gid)]
        if choices := neighbours or (fewer if fabric != INFINIBAND else []):
            other = choices[index % len(choices)]
            rails.append((other, end) if swapped else (end, other))
    return rails


def describe(ports: Sequence[Port]) -> str:
    return ", ".join(
        f"{port} ({port.best_fabric}, GID {readable(port.gids[port.best_fabric][0])})"
        for port in ports
    )


@cache
def _subnet(gid: str) -> int:
    """sysfs has no netmask, so this takes the usual /24 and /64."""
    address = IPv6Address(gid)
    return int(address) >> (8 if address.ipv4_mapped else 64)
