"""How two engines meet. One dials the other's door, and both describe themselves on a line.

The dialer is the one that will receive KV. For links, the two are the members 0 and 1 of a group.
Everything here may wait for the peer, and so runs on a thread that ends with the handshake.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ...bootstrap.connection import Connection, Message
from ...bootstrap.line_socket import HealingConnection
from ...bootstrap.peer_info import Contact, PeerInfo
from ...comm import totals
from ...common.failure import Failure
from ...common.log import log
from ...device.contract import DeviceBackend
from ...errors import HetcclError
from ...fault.health import Health
from ...link import selection
from ...link.ledger import Amounts, CountedLinks
from ...link.link import Link
from ...link.links import LinkSet
from ...planner.topology import Lane
from . import access
from .addressing import Addressing
from .geometry import Geometry
from .plans import aligned

# Python handles each slot, so a slot should take much longer to copy than that does.
SLOT_BYTES = 1 << 20
_SLOT_UNIT, _SHORTCUT_SLOT_BYTES = 1 << 10, 16 << 10
# Together with the process ID, this token tells whether two engines are in the same process.
_TOKEN = secrets.token_hex(12)


class PairLinks(CountedLinks):
    """The links between two engines: one for KV, made when it is first needed, and a shortcut."""

    wanted_slot_bytes = SLOT_BYTES
    # Each slot must hold one block of one layer.
    least_slot_bytes = 0

    def _slot_bytes(self, peer: int, links: LinkSet) -> int:
        if links.lane is Lane.CONTROL:
            return _SHORTCUT_SLOT_BYTES
        return max(super()._slot_bytes(peer, links), self.least_slot_bytes)


class _Unobserved:
    """The observer of a pair's health. The endpoint's thread polls that instead."""

    def last_call(self) -> str:
        return ""

    def on_failure(self, failure: Failure, is_news: bool) -> None: ...

    def on_timeout(self, lead: str, suspects: Sequence[int]) -> None: ...

    def on_mismatch(self) -> None: ...


@dataclass(eq=False)
class Peer:
    """An engine that has been met. Closing `resources` may wait for the device."""

    name: str
    # Which of the session's two sides it is.
    side: int
    info: PeerInfo
    connection: HealingConnection
    geometry: Geometry
    health: Health
    links: CountedLinks
    resources: ExitStack
    access: access.Access | None = None

    @property
    def link(self) -> Link | None:
        """The link for KV, if it has been made."""
        return self.link_on(Lane.P2P)

    def link_on(self, lane: Lane) -> Link | None:
        return self.links.of_lane(lane).links.get(self.side)

    def amounts(self) -> Amounts:
        """It makes no calls, so the process's totals have only the amounts of its link."""
        return {}


class Greeter:
    """Makes a `Peer` of each engine that this one dials, or that dials this one."""

    def __init__(self, addressing: Addressing, geometry: Geometry, timeout: float) -> None:
        self.addressing, self._listener = addressing, addressing.door.listener
        self._geometry, self._timeout = geometry, timeout
        # Whether this engine can copy from a neighbour's cache, and its largest stored piece.
        self.can_read, self.stored_piece_bytes = True, 0

    def open(self, on_caller: Callable[[Peer], bool]) -> None:
        """Starts answering. `on_caller` returns whether it has taken the peer over."""

        def answer(connection: Connection, hello: Message) -> None:
            assert isinstance(connection, HealingConnection)
            caller = self.addressing.name_of(connection.line.peer)
            try:
                peer = self._meet(connection, 1, hello["group"])
            except (ValueError, HetcclError) as error:
                return connection.send(problem=str(error))
            except OSError as error:
                return log.warning("hetccl: a KV handshake with %s failed: %r", caller, error)
            connection.is_kept = True
            if not on_caller(peer):
                peer.resources.close()

        self._listener.handlers[self.addressing.handler] = answer

    def dial(self, contact: Contact, check: Callable[[], None]) -> Peer:
        """Raises OSError, ValueError or HetcclError. `check` may raise to end a wait."""
        group = secrets.token_hex(12)
        hello = {"to": self.addressing.handler, "group": group}
        connection = self._listener.dial_tcp(contact, None, self._timeout, check, **hello)
        try:
            return self._meet(connection, 0, group)
        except BaseException:
            connection.close()
            raise

    def close(self) -> None:
        self._listener.handlers.pop(self.addressing.handler, None)

    def enter_thread(self) -> None:
        if isinstance(backend := self.addressing.backend, DeviceBackend):
            backend.enter_thread()

    def _meet(self, connection: HealingConnection, side: int, group: str) -> Peer:
        self.enter_thread()
        addressing, listener = self.addressing, self._listener
        connection.timeout, backend = self._timeout, addressing.backend

        def exchange(step: str, prepare: Callable[[], Any]) -> list[Any]:
            connection.send(value=(mine := prepare()))
            if "problem" in (reply := connection.receive()):
                raise ValueError(reply["problem"])
            return [reply["value"], mine] if side else [mine, reply["value"]]

        infos, other = addressing.introduce(side, exchange), 1 - side
        geometries = list(map(Geometry.from_json, exchange("caches", self._geometry.as_json)))
        can_read, stored = exchange("needs", lambda: [self.can_read, self.stored_piece_bytes])[0]
        failures = {}
        if len(set(exchange("processes", lambda: f"{_TOKEN} {os.getpid()}"))) == 1:
            failures["ipc"] = "a process cannot map its own device memory"
            can_read &= not addressing.me.device
        transports = selection.transports()
        choice = selection.choose_transport(infos[side], infos[other], transports, failures)
        health = Health(infos, infos[side], self._timeout, _Unobserved())
        links = PairLinks(
            group, infos, side, False, {other: choice}, backend, listener, health,
            addressing.is_bulk,
        )  # fmt: skip
        needed = max(stored, _largest_piece(geometries[0], geometries[1]))
        links.least_slot_bytes, links.handler = needed + -needed % _SLOT_UNIT, group
        name, invites = addressing.name_of(infos[other]), can_read and access.are_neighbours(*infos)
        with ExitStack() as held:
            peer = Peer(
                name, other, infos[other], connection, geometries[other], health, links, held
            )
            listener.handlers[group] = links.answer
            held.callback(listener.handlers.pop, group)
            held.callback(links.close)
            totals.include(peer, listener.repairs)
            held.callback(totals.retire, peer)
            # After this exchange the dialer may ask for the link.
            _, invitation = exchange(
                "access", lambda: side and invites and access.invitation(backend, self._geometry)
            )
            if invitation and not side:
                peer.access = access.accept(invitation, backend, peer.geometry, name, held)
            if invitation and choice.transport.local:
                exchange("shortcut", lambda: side or bool(links.get(other, Lane.CONTROL)))
            held.callback(connection.close)
            peer.resources = held.pop_all()
        return peer


def _largest_piece(receiver: Geometry, sender: Geometry) -> int:
    """The most bytes that one of the sender's blocks can take on the wire, for one layer."""
    itemsize, needed = max(plane.itemsize for plane in sender.planes), 0
    for share in receiver.layers.values():
        # Each head may be a plane of its own, with its own padding.
        rows = (aligned(plane.width * sender.block_tokens * itemsize) for plane in share.planes)
        needed = max(needed, len(share.held) * sum(rows))
    return needed
