"""Finds out, when a job starts, what this rank can do over RDMA: by trying it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from hetccl.contracts import Backend, DeviceBackend, DirectBackend
from hetccl.errors import HetcclError

from . import ports as sysfs
from .client import Proxy, ProxyProcess, ProxyThread, start_with_any_python
from .options import Options
from .ports import INFINIBAND, Port
from .proxy.messages import DMA_BUF, HOST, POINTER, Message, VerbsError

_SAMPLE_BYTES = 2 << 20


class Advert(NamedTuple):
    """What the rank tells the others."""

    has_devices: bool
    ports: Sequence[Port] = ()
    # Why it has no ports, or else why its device's data is staged.
    problem: str = ""
    route: str = HOST

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Advert:
        advert = cls(*fields)
        return advert._replace(ports=[Port(*port) for port in advert.ports])


def order_for(port: Port, gid: str, gid_index: int, options: Options) -> Message:
    """A port, as the proxy is told of it."""
    return {
        "device": port.device,
        "number": port.number,
        "infiniband": INFINIBAND in port.gids,
        "gid": gid,
        "gid_index": gid_index,
        "service_level": options.service_level,
        "traffic_class": options.traffic_class,
        "timeout": options.timeout,
    }


def probe(backend: Backend, options: Options) -> tuple[Advert, Callable[[], Proxy] | None]:
    """Also returns how to start the proxy that the rank's links will need."""
    active, problems = sysfs.find_ports(backend.pci_address, options)
    if not active:
        return Advert(sysfs.has_devices(), problem="; ".join(problems)), None
    try:
        python, proxy = start_with_any_python(options.python)
    except VerbsError as error:
        return Advert(True, problem=str(error)), None

    def attempt(through: Proxy, tried: Sequence[Port], route: str, **sample: Any) -> None:
        for port in tried:
            order = order_for(port, *next(iter(port.gids.values())), options)
            through.request("try", port=order, route=route, **sample)

    in_process = partial(ProxyProcess, python)
    with closing(proxy):
        usable = []
        # A container sees every NIC in sysfs, but may open only those that it was given.
        for port in active:
            try:
                attempt(proxy, [port], HOST)
                usable.append(port)
            except VerbsError as error:
                problems.append(str(error))
        chosen = sysfs.nearest(usable)
        if not chosen:
            return Advert(True, problem="; ".join(problems)), None
        if not isinstance(backend, DirectBackend):
            why = f"a NIC cannot register {backend.device_type} memory, and no setting changes that"
            return Advert(
                True, chosen, why if isinstance(backend, DeviceBackend) else ""
            ), in_process
        with backend.allocated(_SAMPLE_BYTES) as block:
            try:
                with backend.dma_buf(block) as (fd, offset):
                    attempt(proxy, chosen, DMA_BUF, fds=[fd], start=offset, nbytes=block.nbytes)
                return Advert(True, chosen, route=DMA_BUF), in_process
            except (VerbsError, HetcclError) as error:
                why = f"by dma-buf: {error}"
            on_thread = partial(ProxyThread, proxy.pyverbs)
            try:
                with closing(on_thread()) as thread:
                    attempt(thread, chosen, POINTER, start=block.data_ptr(), nbytes=block.nbytes)
                return Advert(True, chosen, f"{why}; {backend.direct_cure}", POINTER), on_thread
            except VerbsError as error:
                why = f"the NIC cannot reach the device ({why}; by pointer: {error})"
            return Advert(True, chosen, f"{why}; {backend.direct_cure}"), in_process
