"""Lets an endpoint read a peer's cache on the same host, so that KV is copied only once."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from ... import _core
from ...backend import IpcBackend
from ...bootstrap.peer_info import PeerInfo
from ...common.log import log
from ...device.contract import Backend, DeviceBackend
from ...device.segments import Segment
from ...errors import HetcclError
from .geometry import Geometry, Plane


class Access(NamedTuple):
    """A peer's cache at the addresses by which copies reach it. On the CPU they are in `pid`."""

    geometry: Geometry
    pid: int = 0


def are_neighbours(one: PeerInfo, other: PeerInfo) -> bool:
    """Whether `one` may read the cache of `other`, and neither has asked for another transport."""
    if one.device and other.device not in one.reaches:
        return False
    allowed = {"auto", "ipc" if one.device else "shm"}
    is_allowed = {one.wants_transport, other.wants_transport} <= allowed
    return is_allowed and (one.network, one.vendor) == (other.network, other.vendor)


def invitation(backend: Backend, geometry: Geometry) -> dict[str, Any]:
    """What a neighbour needs in order to read this cache, or the problem that prevents that."""
    if not isinstance(backend, DeviceBackend):
        return {"pid": os.getpid(), "namespace": _pid_namespace()}
    found: list[Segment] = []
    try:
        for plane in geometry.planes:
            if not any(segment.holds(plane.address) for segment in found):
                found.append(backend.allocation_of(plane.address))
            if not any(_holds_all(segment, plane, geometry) for segment in found):
                raise HetcclError("a layer lies in several allocations")
    except HetcclError as error:
        return {"problem": f"its cache cannot be shared: {error}"}
    return {"segments": [[each.address, each.nbytes, each.handle.hex()] for each in found]}


def accept(
    given: dict[str, Any], backend: Backend, geometry: Geometry, peer: str, held: ExitStack
) -> Access | None:
    """Takes up an `invitation`, until `held` is closed. Returns None if that is not possible."""
    try:
        if "problem" in given:
            raise HetcclError(given["problem"])
        if isinstance(backend, IpcBackend):
            return Access(_mapped(given["segments"], backend, geometry, held))
        if given["namespace"] != _pid_namespace() or not _core.can_read_process(given["pid"]):
            raise HetcclError("this process may not read its memory; see kernel.yama.ptrace_scope")
        return Access(geometry, given["pid"])
    except HetcclError as error:
        log.info("hetccl: KV from %s is copied twice, as %s", peer, error)
        return None


def _mapped(
    listed: list[Any], backend: IpcBackend, geometry: Geometry, held: ExitStack
) -> Geometry:
    with ExitStack() as on_error:
        bases = {
            Segment(address, nbytes): on_error.enter_context(
                backend.opened(bytes.fromhex(handle), nbytes)
            ).data_ptr()
            for address, nbytes, handle in listed
        }
        held.push(on_error.pop_all())

    def moved(plane: Plane) -> Plane:
        (segment,) = (each for each in bases if _holds_all(each, plane, geometry))
        return plane._replace(address=plane.address - segment.address + bases[segment])

    layers = {
        number: share._replace(planes=tuple(map(moved, share.planes)))
        for number, share in geometry.layers.items()
    }
    return replace(geometry, layers=layers)


def _holds_all(segment: Segment, plane: Plane, geometry: Geometry) -> bool:
    axes = zip(geometry.shape_of(plane), plane.strides, strict=True)
    last = sum((length - 1) * stride for length, stride in axes)
    return segment.holds(plane.address) and segment.holds(plane.address + last)


def _pid_namespace() -> str:
    return os.readlink("/proc/self/ns/pid")
