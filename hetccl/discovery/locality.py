"""Finds this rank's domain, device and NICs, from its settings and any topology file."""

from __future__ import annotations

import socket
from pathlib import Path
from typing import TYPE_CHECKING

from ..bootstrap.address import chosen_interfaces, interfaces
from ..bootstrap.peer_info import Stated
from ..common.log import warn_once
from ..common.settings import Settings
from ..device import registry
from ..device.contract import Backend
from ..link import selection

if TYPE_CHECKING:
    import torch

    from ..cluster.placement import Finder, Placement


class Locality:
    """This rank's place in the cluster, which is found in two steps.

    The constructor looks the rank up in the topology file by its number and its host, since the
    file may choose its interface and its device. `open_backend` then opens the device, and places a
    rank that the file identifies only by its vendor.
    """

    def __init__(self, settings: Settings, rank: int, ranks: int, usual_address: str) -> None:
        """`usual_address` is the local address that reaches the store."""
        self._settings, self._rank = settings, rank
        self.domain, self.stated = settings.domain, Stated()
        self.interfaces = chosen_interfaces(usual_address)
        self._finder: Finder | None = None
        self._placement: Placement | None = None
        if settings.topology:
            # Imported late, so that a job without a file does not wait for YAML and pydantic to
            # load.
            from ..cluster import description, placement

            file = description.Description(Path(settings.topology))
            self._finder = placement.Finder(file, rank, ranks, socket.gethostname(), self.domain)
            if found := self._finder.early():
                self._take(found)

    def open_backend(self, device_id: torch.device | None) -> tuple[str, Backend]:
        """Opens this rank's device, and returns the vendor's name and its backend."""
        finder, early, device = self._finder, self._placement, self._settings.device
        if finder and early and early.vendor and not (device or device_id):
            device = early.vendor
            if reason := registry.backends()[device].unavailable():
                cause = f"it is {device}, but on {socket.gethostname()} {reason}"
                raise finder.file.error((early.domain, "vendor"), cause)
        vendor, backend = registry.open_backend(device, self._rank, device_id)
        if finder:
            listens_on = self.interfaces
            if (found := finder.late(early, vendor)) is not early:
                self._take(found)
            if self.interfaces != listens_on:
                cause = "an interface is chosen before the device, so state the hosts or the ranks"
                raise finder.file.error((found.domain, "nics"), cause)
        return vendor, backend

    def _take(self, placement: Placement) -> None:
        """Adopts a placement, after checking that this host has the NICs that it names."""
        assert self._finder
        self._placement, self.domain, self.stated = placement, placement.domain, placement.stated
        named = [nic.name for nic in self.stated.nics if nic.name]
        known = [name for each in selection.transports().values() for name in each.nics()]
        if missing := [name for name in named if name not in known]:
            cause = f"{socket.gethostname()} has no NIC {missing[0]}; it has {', '.join(known)}"
            raise self._finder.file.error((self.domain, "nics"), cause)
        for_tcp = [name for name in named if name in interfaces()]
        self.interfaces = self.interfaces or for_tcp
        if len(for_tcp) > 1 and (unused := set(for_tcp) - set(self.interfaces)):
            has, uses = ", ".join(for_tcp), ", ".join(self.interfaces)
            warn_once(f"rank {self._rank} has {has}, but TCP uses {uses}")
            used = (nic for nic in self.stated.nics if nic.name not in unused)
            self.stated = self.stated._replace(nics=tuple(used))
