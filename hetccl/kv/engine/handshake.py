"""How two endpoints meet. One dials the other's door, and both describe themselves on a line.

The dialer is the one that will receive KV. For links, the two count as ranks 0 and 1 of a group.
Everything here may wait for the peer, and so runs on a thread that ends with the handshake.
"""

from __future__ import annotations

import json
import os
import platform
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from ipaddress import ip_address
from typing import Any

from ...bootstrap import address
from ...bootstrap.connection import Connection, Message
from ...bootstrap.door import Door
from ...bootstrap.line_socket import HealingConnection
from ...bootstrap.peer_info import Contact, Interface, PeerInfo, Stated
from ...common.constants import VERSION
from ...common.failure import Failure
from ...common.settings import Settings
from ...device.contract import Backend, DeviceBackend
from ...discovery.domains import reconcile
from ...discovery.hidden_devices import try_mapping
from ...errors import HetcclError
from ...fault.health import Health
from ...link import selection
from ...link.link import Link
from ...link.links import Links, LinkSet
from ...planner.topology import Lane
from . import access
from .geometry import Geometry
from .plans import ALIGNMENT

# Python handles each message, so a slot should take much longer to copy than that does.
_LEAST_SLOT_BYTES = 1 << 20
# This and the process ID name a process among those of all hosts.
_TOKEN = secrets.token_hex(12)


class PairLinks(Links):
    """The one link between two endpoints, which is made when it is first needed."""

    # Each slot must hold one block of one layer.
    least_slot_bytes = 0

    def _slot_bytes(self, peer: int, links: LinkSet) -> int:
        return max(super()._slot_bytes(peer, links), self.least_slot_bytes)


class _Unobserved:
    """The observer of a pair's health. The endpoint's thread polls that instead."""

    def last_call(self) -> str:
        return ""

    def on_failure(self, failure: Failure, is_news: bool) -> None: ...

    def on_timeout(self, lead: str, suspects: Sequence[int]) -> None: ...

    def on_mismatch(self) -> None: ...


@dataclass
class Peer:
    """An endpoint that has been met. Closing `resources` may wait for the device."""

    name: str
    connection: HealingConnection
    geometry: Geometry
    health: Health
    links: PairLinks
    resources: ExitStack
    access: access.Access | None = None

    @property
    def link(self) -> Link | None:
        return self.links.of_lane(Lane.P2P).links.get(1 - self.health.me.rank)


def contact_at(given: str) -> Contact:
    """Reads an endpoint's address, which may have come from anywhere. Raises ValueError."""
    try:
        *fields, listed = json.loads(given)
        interfaces = tuple(Interface(str(ip), int(port), int(bits)) for ip, port, bits in listed)
        if list(map(type, fields)) == [str, str, str, str, int, str]:
            return Contact(1, *fields, interfaces=interfaces)
    except (TypeError, ValueError, OverflowError, RecursionError):
        pass
    raise ValueError(f"{given[:200]!r} is not the address of an endpoint")


def name_of(contact: Contact) -> str:
    return f"the KV endpoint at {contact.address} port {contact.port} on {contact.host}"


class Greeter:
    """An endpoint's door. It makes a `Peer` of each endpoint that it dials, or that dials it."""

    def __init__(
        self,
        vendor: str,
        backend: Backend,
        settings: Settings,
        geometry: Geometry,
        secret: str,
        timeout: float,
    ) -> None:
        self._backend, self._geometry, self._timeout = backend, geometry, timeout
        self._is_bulk = settings.traffic_classes
        # Whether this endpoint can copy from a neighbour's cache, and its largest stored piece.
        self.can_read, self.stored_piece_bytes = True, 0
        self._links: dict[str, Links] = {}
        self._door = Door.open(socket.gethostname(), secret)
        try:
            self._me = me = _peer_info(self._door.me, vendor, backend, settings)
        except BaseException:
            self._door.close()
            raise
        fields = me.version, me.host, me.network, me.address, me.port, me.local_name, me.interfaces
        self.address, self.name = json.dumps(fields, separators=(",", ":")), name_of(me)

    def open(self, on_caller: Callable[[Peer], bool]) -> None:
        """Starts answering. `on_caller` returns whether it has taken the peer over."""

        def answer(connection: Connection, hello: Message) -> None:
            assert isinstance(connection, HealingConnection)
            try:
                peer = self._meet(connection, 1, hello["group"])
            except (ValueError, HetcclError) as error:
                return connection.send(problem=str(error))
            connection.is_kept = True
            if not on_caller(peer):
                peer.resources.close()

        def answer_link(connection: Connection, hello: Message) -> None:
            if links := self._links.get(hello["group"]):
                links.answer(connection, hello)

        self._door.listener.handlers.update(kv=answer, link=answer_link)

    def dial(self, contact: Contact, check: Callable[[], None]) -> Peer:
        """Raises OSError, ValueError or HetcclError. `check` may raise to end a wait."""
        if contact.version != VERSION:
            raise ValueError(f"it has hetccl {contact.version}, and this endpoint has {VERSION}")
        if contact.network != self._me.network and ip_address(contact.address).is_loopback:
            raise ValueError(
                "it listens on the loopback interface of another host or container; set "
                "HETCCL_SOCKET_IFNAME there"
            )
        group, listener = secrets.token_hex(12), self._door.listener
        connection = listener.dial_tcp(contact, None, self._timeout, check, to="kv", group=group)
        try:
            return self._meet(connection, 0, group)
        except BaseException:
            connection.close()
            raise

    def close(self) -> None:
        self._door.close()

    def enter_thread(self) -> None:
        if isinstance(self._backend, DeviceBackend):
            self._backend.enter_thread()

    def _meet(self, connection: HealingConnection, rank: int, group: str) -> Peer:
        self.enter_thread()
        connection.timeout, backend = self._timeout, self._backend

        def exchange(step: str, prepare: Callable[[], Any]) -> list[Any]:
            connection.send(value=(mine := prepare()))
            if "problem" in (reply := connection.receive()):
                raise ValueError(reply["problem"])
            return [reply["value"], mine] if rank else [mine, reply["value"]]

        infos = exchange("infos", lambda: asdict(replace(self._me, rank=rank)))
        infos = reconcile([PeerInfo.from_json(info) for info in infos])
        geometries = list(map(Geometry.from_json, exchange("caches", self._geometry.as_json)))
        can_read, stored = exchange("needs", lambda: [self.can_read, self.stored_piece_bytes])[0]
        infos = try_mapping(infos, infos[rank], backend, exchange)
        failures = {}
        if len(set(exchange("processes", lambda: f"{_TOKEN} {os.getpid()}"))) == 1:
            failures["ipc"] = "a process cannot map its own device memory"
            can_read &= not self._me.device
        transports = selection.transports()
        choice = selection.choose_transport(infos[rank], infos[1 - rank], transports, failures)
        health = Health(infos, infos[rank], self._timeout, _Unobserved())
        links = PairLinks(
            group, infos, rank, False, {1 - rank: choice}, backend, self._door.listener, health,
            self._is_bulk,
        )  # fmt: skip
        links.least_slot_bytes = _least_slot_bytes(geometries[0], geometries[1], stored)
        name, invites = name_of(infos[1 - rank]), can_read and access.are_neighbours(*infos)
        with ExitStack() as held:
            self._links[group] = links
            held.callback(self._links.pop, group)
            held.callback(links.close)
            peer = Peer(name, connection, geometries[1 - rank], health, links, held)
            # After this exchange the dialer may ask for the link.
            _, invitation = exchange(
                "access", lambda: rank and invites and access.invitation(backend, self._geometry)
            )
            if invitation and not rank:
                peer.access = access.accept(invitation, backend, peer.geometry, name, held)
            held.callback(connection.close)
            peer.resources = held.pop_all()
        return peer


def _least_slot_bytes(receiver: Geometry, sender: Geometry, stored_piece_bytes: int) -> int:
    itemsize, needed = max(plane.itemsize for plane in sender.planes), stored_piece_bytes
    for share in receiver.layers.values():
        # Each head may be a plane of its own, with its own padding.
        rows = (plane.width * sender.block_tokens * itemsize + ALIGNMENT for plane in share.planes)
        needed = max(needed, len(share.held) * sum(rows))
    return needed + -needed % _LEAST_SLOT_BYTES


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
