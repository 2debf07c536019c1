"""Finds which ports and which route work for this rank, by trying them when a job starts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from hetccl.backend import RdmaBackend
from hetccl.common.log import log
from hetccl.device.contract import Backend, DeviceBackend
from hetccl.errors import HetcclError

from . import pcie
from . import ports as sysfs
from .client import Proxy, ProxyProcess, ProxyThread, start_with_any_python
from .options import Options, followed
from .ports import INFINIBAND, Port
from .proxy.messages import CANNOT_OPEN, DMA_BUF, HOST, OLD_PYVERBS, POINTER, Message, VerbsError

_SAMPLE_BYTES = 2 << 20


class Advert(NamedTuple):
    """What a rank tells the other ranks about its RDMA, in its peer info."""

    has_devices: bool
    ports: Sequence[Port] = ()
    # Why the rank has no ports or, if it has some, why its route is not dma-buf.
    problem: str = ""
    route: str = HOST
    # How many queue pairs the rank wants on each rail.
    queue_pairs: int = 1
    # The settings of NCCL's that the rank follows, for messages.
    followed: Sequence[str] = ()

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Advert:
        advert = cls(*fields)
        return advert._replace(ports=[Port(*port) for port in advert.ports])


def order_for(port: Port, gid: str, gid_index: int, options: Options) -> Message:
    """Describes a port and its settings for a request to the proxy."""
    folder = sysfs.SYSFS / "class/infiniband" / port.device / "ports" / str(port.number)
    return {
        "folder": str(folder),
        "device": port.device,
        "number": port.number,
        "infiniband": INFINIBAND in port.gids,
        "gid": gid,
        "gid_index": gid_index,
        "gid_type": sysfs.read(folder / f"gid_attrs/types/{gid_index}"),
        "service_level": options.service_level,
        "traffic_class": options.traffic_class,
        "timeout": options.timeout,
    }


class Findings(NamedTuple):
    """The result of `probe`. `start_proxy` starts the kind of proxy that the route needs."""

    advert: Advert
    start_proxy: Callable[[], Proxy] | None = None
    # Why better ports than the chosen ones are not used.
    missed: Sequence[str] = ()


def probe(backend: Backend, options: Options) -> Findings:
    """Tries this host's ports with a temporary proxy. A failure goes into the advert."""
    try:
        ports = sysfs.find_ports(backend.pci_address, options)
        _require_one(ports)
        python, proxy = start_with_any_python(options.python)
        with closing(proxy):
            # A container sees every NIC in sysfs, but can open only the NICs that it was given.
            ports = _tried(proxy, ports, options)
            _require_one(ports)
            advert = _find_route(backend, proxy, sysfs.nearest(ports), options)
    except (LookupError, VerbsError) as error:
        return Findings(Advert(sysfs.has_devices(), problem=str(error)))
    chosen = [port for port in advert.ports if not port.problem]
    missed = sysfs.missed(ports, chosen, options) + _lost_to_the_route(advert.ports, options)
    # A queue pair uses only one member of a bond, and the driver deals them out in turn.
    queue_pairs = options.queue_pairs or max(port.members for port in chosen)
    advert = advert._replace(ports=chosen, queue_pairs=queue_pairs, followed=followed())
    on_thread = advert.route == POINTER
    start = partial(ProxyThread, proxy.pyverbs) if on_thread else partial(ProxyProcess, python)
    return Findings(advert, start, missed)


def _lost_to_the_route(ports: Sequence[Port], options: Options) -> list[str]:
    """The problems of fast or named ports that work, but cannot reach the device as others do."""
    return [
        f"port {port} cannot reach the device's memory: {port.problem}"
        for port in (ports if options.names_ports else sysfs.fast_among(ports))
        if port.problem
    ]


def _find_route(backend: Backend, proxy: Proxy, ports: list[Port], options: Options) -> Advert:
    """Tries to reach device memory by dma-buf, and then by its address. Failing both, stages.

    The advert holds all of `ports`, with `problem` set on those that cannot take its route.
    """
    if not isinstance(backend, RdmaBackend):
        why = f"a NIC cannot register {backend.device_type} memory, and no setting changes that"
        return Advert(True, ports, why if isinstance(backend, DeviceBackend) else "")

    def reaching(through: Proxy, **sample: Any) -> list[Port]:
        # A route counts only if one of the fastest ports can use it, and not just a management NIC.
        tried = _tried(through, ports, options, **sample)
        _require_one([port for port in tried if port.gigabits == max(p.gigabits for p in ports)])
        return tried

    def by_dma_buf(block: Tensor) -> list[Port]:
        with backend.dma_buf(block) as (fd, offset):
            return reaching(proxy, fds=[fd], start=offset, nbytes=block.nbytes)

    def by_pointer(block: Tensor) -> list[Port]:
        with closing(ProxyThread(proxy.pyverbs)) as thread:
            return reaching(thread, start=block.data_ptr(), nbytes=block.nbytes)

    failures: list[str] = []

    def explanation() -> str:
        why = "; ".join(failures)
        return why if OLD_PYVERBS in why or not why else f"{why}; {backend.direct_cure}"

    if options.routes == (HOST,):
        return Advert(True, ports, "HETCCL_IB_ROUTE=host asks for that")
    if not options.insists_on_direct and pcie.is_too_far(backend.pci_address, ports):
        why = (
            f"{backend.device} shares no PCIe switch with {', '.join(map(str, ports))}, and NCCL "
            "stages such a path too; HETCCL_IB_ROUTE=dma-buf or peer-memory goes direct"
        )
        return Advert(True, ports, why)
    with backend.allocated(_SAMPLE_BYTES) as block:
        for route, name, attempt in (
            (DMA_BUF, "dma-buf", by_dma_buf),
            (POINTER, "pointer", by_pointer),
        ):
            try:
                if route in options.routes:
                    return Advert(True, attempt(block), explanation(), route)
            except (LookupError, HetcclError, VerbsError) as error:
                failures.append(f"by {name}: {error}")
    return Advert(True, ports, f"the NIC cannot reach the device {explanation()}")


def _tried(proxy: Proxy, ports: Sequence[Port], options: Options, **sample: Any) -> list[Port]:
    """The ports, each with `problem` set if its trial failed.

    `sample` describes a block of device memory that each port must also write and read back.
    """
    tried = []
    for port in ports:
        try:
            if not port.problem:
                best = port.gids[port.best_fabric]
                found = proxy.request("try", port=order_for(port, *best, options), **sample)
                port = port._replace(longest_write=found["longest_write"])
                if not (found["polls_natively"] or sample):
                    log.info("hetccl: %s is polled through pyverbs, which is slower", port)
        except VerbsError as error:
            is_closed = str(error).startswith(CANNOT_OPEN)
            cure = f"; {sysfs.cure_for_opening(port.device)}" if is_closed else ""
            port = port._replace(problem=f"{error}{cure}")
        tried.append(port)
    return tried


def _require_one(ports: Sequence[Port]) -> None:
    if all(port.problem for port in ports):
        raise LookupError("; ".join(port.problem for port in ports))
