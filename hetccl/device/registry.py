"""Finds the installed backends, and opens the one for a device."""

from __future__ import annotations

import re
from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from .contract import Backend

if TYPE_CHECKING:
    import torch


@cache
def backends() -> dict[str, type[Backend]]:
    """Every backend class in the entry-point group `hetccl.backends`, by vendor name."""
    return {entry.name: entry.load() for entry in entry_points(group="hetccl.backends")}


def open_backend(device: str, rank: int, device_id: torch.device | None) -> tuple[str, Backend]:
    """Opens the most preferred backend that can be used, and returns its name with it.

    `device` is the value of HETCCL_DEVICE, which may be empty. `device_id` is the argument of that
    name to `init_process_group`.
    """
    vendors = backends()
    for name, vendor in vendors.items():
        # The choice needs every backend's device type. Other members matter only in the chosen one.
        if not hasattr(vendor, "device_type"):
            _require_complete(name, vendor)
    device = device or str(device_id or "")
    match = re.fullmatch(r"([a-z][\w-]*|)(?::(\d+))?", device)
    suited = [
        name
        for name, vendor in vendors.items()
        if match and match[1] in ("", vendor.device_type, name)
    ]
    if not match or not suited:
        kinds = ", ".join(sorted({vendor.device_type for vendor in vendors.values()}))
        raise ValueError(
            f"HETCCL_DEVICE={device!r} is not a device; write one of {kinds}, "
            "with an optional index as in cuda:1"
        )
    reasons = []
    for name in sorted(suited, key=lambda name: -vendors[name].preference):
        reason = vendors[name].unavailable()
        if reason is None:
            index = int(match[2]) if match[2] else None
            if device_id and device_id.type == vendors[name].device_type and index is None:
                index = device_id.index
            _require_complete(name, vendors[name])
            backend = vendors[name](index, rank)
            if device_id and device_id != backend.device:
                raise ValueError(
                    f"device_id={device_id} contradicts HETCCL_DEVICE={device}; give only one"
                )
            return name, backend
        reasons.append(reason)
    raise ValueError(f"HETCCL_DEVICE={device!r} cannot be used: {'; '.join(reasons)}")


def _require_complete(name: str, vendor: type[Backend]) -> None:
    """Names the members that a plug-in has left out, before their absence fails a call."""
    unset = [member for member in ("device_type", "library") if not hasattr(vendor, member)]
    if missing := unset + sorted(vendor.__abstractmethods__):
        raise ValueError(
            f"the backend {name!r} ({vendor.__module__}.{vendor.__qualname__}) does not define "
            f"{', '.join(missing)}; see 'Adding a vendor' in hetccl's docs/vendors.md"
        )
