"""How an engine is reached, and how it finds out who its peers are."""

from __future__ import annotations

import json
import os
import platform
import socket
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import asdict, replace
from ipaddress import ip_address

from ...bootstrap import address
from ...bootstrap.door import Door
from ...bootstrap.peer_info import Contact, Interface, PeerInfo, Stated
from ...bootstrap.rendezvous import NextRound
from ...common.constants import VERSION
from ...common.settings import Settings
from ...device.contract import Backend, DeviceBackend
from ...discovery.domains import reconcile
from ...discovery.hidden_devices import try_mapping
from ...link import selection


class Addressing(ABC):
    """An engine's door, and the meaning of its peers' addresses."""

    door: Door
    # The name under which the door's listener passes a dial to the engine. Peers use the same name.
    handler: str
    me: PeerInfo
    # What a transfer names this engine by.
    address: str
    backend: Backend
    # Whether the engine's links give way to the process's other traffic.
    is_bulk: bool

    @abstractmethod
    def contact_at(self, given: str) -> Contact:
        """Where the engine with an address listens. Raises ValueError if it cannot be dialed."""

    @abstractmethod
    def name_of(self, contact: Contact) -> str:
        """What errors call an engine."""

    @abstractmethod
    def introduce(self, side: int, exchange: NextRound) -> list[PeerInfo]:
        """The peer infos of a session's two sides. The one that has dialed is side 0."""


class OwnDoor(Addressing):
    """An endpoint's addressing, which needs no job: its address says where its door is."""

    handler = "kv"

    def __init__(
        self, vendor: str, backend: Backend, settings: Settings, secret: str, held: ExitStack
    ) -> None:
        self.door = Door.open(socket.gethostname(), secret)
        held.callback(self.door.close)
        self.backend, self.is_bulk = backend, settings.traffic_classes
        self.me = me = _peer_info(self.door.me, vendor, backend, settings)
        fields = me.version, me.host, me.network, me.address, me.port, me.local_name, me.interfaces
        self.address = json.dumps(fields, separators=(",", ":"))

    def contact_at(self, given: str) -> Contact:
        contact = _read_address(given)
        if given == self.address:
            problem = "that is this endpoint, which has the KV already; name another server's"
        elif contact.version != VERSION:
            problem = f"it has hetccl {contact.version}, and this endpoint has {VERSION}"
        elif contact.network != self.me.network and ip_address(contact.address).is_loopback:
            problem = (
                "it listens on the loopback interface of another host or container; set "
                "HETCCL_SOCKET_IFNAME there"
            )
        else:
            return contact
        raise ValueError(f"cannot connect to {self.name_of(contact)}: {problem}")

    def name_of(self, contact: Contact) -> str:
        return f"the KV endpoint at {contact.address} port {contact.port} on {contact.host}"

    def introduce(self, side: int, exchange: NextRound) -> list[PeerInfo]:
        """The two sides count as ranks 0 and 1 of a job of their own."""
        given = exchange("infos", lambda: asdict(replace(self.me, rank=side)))
        infos = reconcile([PeerInfo.from_json(info) for info in given])
        return try_mapping(infos, infos[side], self.backend, exchange)


def _read_address(given: str) -> Contact:
    """Reads an endpoint's address, which may have come from anywhere. Raises ValueError."""
    try:
        *fields, listed = json.loads(given)
        interfaces = tuple(Interface(str(ip), int(port), int(bits)) for ip, port, bits in listed)
        if list(map(type, fields)) == [str, str, str, str, int, str]:
            return Contact(1, *fields, interfaces=interfaces)
    except (TypeError, ValueError, OverflowError, RecursionError):
        pass
    raise ValueError(f"{given[:200]!r} is not the address of an endpoint")


def _peer_info(me: Contact, vendor: str, backend: Backend, settings: Settings) -> PeerInfo:
    """Describes an endpoint to the transports. It is a domain of its own, and has no library."""
    device = backend if isinstance(backend, DeviceBackend) else None
    transports = selection.transports().items()
    return PeerInfo(
        **me.as_json(), machine=address.machine_identity(), cores=len(os.sched_getaffinity(0)),
        machine_cores=os.cpu_count() or 1, vendor=vendor, architecture=platform.machine(),
        device=device.identity if device else "", reaches=device.reaches if device else [],
        seat="", library="", library_version="", library_lacks=[], domain=me.local_name,
        adverts={name: each.advertise(backend, settings.transport) for name, each in transports},
        wants_library="builtin", wants_transport=settings.transport, wants_reduce="auto",
        wire_dtype="none", require_direct=settings.require_direct, threads=settings.threads,
        sockets=settings.sockets, stated=Stated(),
    )  # fmt: skip
