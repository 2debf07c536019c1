"""A group's links to its other ranks, each made when it is first used.

Either end may dial. The other end answers on a thread of the listener's, so connecting never has to
wait until the peer makes a call.
"""

from __future__ import annotations

import errno
import math
import queue
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TypeVar

from .. import _core
from ..bootstrap.connection import Connection, Message
from ..bootstrap.line_socket import HealingConnection
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import PeerInfo
from ..common.log import log, warn_once
from ..common.repairs import Repairs
from ..device.contract import Backend, DeviceBackend
from ..errors import HetcclError, PeerError
from ..fault.health import Health
from ..planner.topology import RING_SLOTS, Lane
from . import selection
from .budget import Budget, Bytes, Needs, budget, fallback_slots_of_link, slots_of_link
from .contract import Transport
from .link import HOST_LANES, Link, LinkError, Meeting, MoreConnections
from .selection import Choice, choose_transport, require_direct

T = TypeVar("T")

# The slots of a lane that has no lease, other than the lane for send and receive.
_FIXED_SLOT_BYTES = 1024
# How long a rank whose dial failed waits to see whether the peer's own dial has succeeded.
_RACE_SECONDS = 0.1
# A bulk link's ring holds this much traffic at most, which bounds how long it delays other traffic.
_BULK_SECONDS_IN_FLIGHT = 1e-3


@dataclass(eq=False)
class LinkSet:
    """A rank's links on one lane, by peer. A lease's set moves from group to group with it."""

    # The same on every rank.
    name: str
    lane: Lane
    # The health of the group that has the set.
    health: Health
    # For a lease's set: the slot size for each peer, and the budget that the lease is part of.
    slot_bytes: Mapping[int, int] | None = None
    budget: Budget | None = None
    links: dict[int, Link] = field(default_factory=dict)
    # The peers whose links exist or are being made.
    claimed: set[int] = field(default_factory=set)


class Links:
    """One rank's links in one group, by peer and lane. Peers are ranks within the group."""

    # The handler, of a peer's listener, that passes a dial on to the peer's `answer`.
    handler = "link"
    # Slots for send and receive are at least this large, if memory and the traffic class allow.
    wanted_slot_bytes = 0

    def __init__(
        self,
        name: str,
        peer_infos: Sequence[PeerInfo],
        rank: int,
        has_library: bool,
        choices: Mapping[int, Choice],
        backend: Backend,
        listener: Listener,
        health: Health,
        is_bulk: bool = False,
    ) -> None:
        self._name, self._peer_infos, self._rank = name, peer_infos, rank
        self._choices, self._backend, self._listener = choices, backend, listener
        self._health, self._is_bulk = health, is_bulk
        transports = [choice.transport for choice in choices.values()]
        # A transport that can fail to connect may be replaced by another for some peers.
        self._has_one_kind = (
            not (health.me.device or has_library)
            and len({each.name for each in transports}) == 1
            and not any(each.fallible for each in transports)
        )
        self._changed = threading.Condition()
        self._sets: dict[str, LinkSet] = {}
        # For each world rank that this group has had a link to, the transport's name.
        self.transports: dict[int, str] = {}
        self._closed = False
        # Called with the peer, on the thread that has made a link.
        self.on_new_link: Callable[[int], None] = lambda peer: None

    def existing(self) -> dict[tuple[int, Lane], Link]:
        sets = list(self._sets.values())
        return {(peer, s.lane): link for s in sets for peer, link in list(s.links.items())}

    def of_lane(self, lane: Lane) -> LinkSet:
        """The links of a lane that needs no lease."""
        name = lane.value
        return self._sets.get(name) or self._sets.setdefault(
            name, LinkSet(name, lane, self._health)
        )

    def attach(self, links: LinkSet) -> None:
        """Makes a lease's links part of this group, so that each fails when the other does."""
        with self._changed:
            links.health, self._sets[links.name] = self._health, links
            for link in links.links.values():
                self._register(link, links.lane)
            self._changed.notify_all()

    def detach(self, links: LinkSet) -> None:
        """Undoes `attach`. No call on any rank may be using the links, or making one."""
        del self._sets[links.name]
        for link in links.links.values():
            _core.guard_remove(self._health.guard, link.core)

    def get(self, peer: int, on: Lane | LinkSet) -> Link:
        """Returns the link to `peer` on a lane or of a lease, and makes it first if need be.

        Raises OSError if the peer cannot be reached, and ValueError if a limit forbids the link.
        """
        links = self.of_lane(on) if isinstance(on, Lane) else on
        is_p2p = on in (Lane.P2P, Lane.CONTROL)
        timeout = self._health.timeout if is_p2p else self._health.timeout_in_force
        with self._changed:
            dials = peer not in links.claimed
            links.claimed.add(peer)
        try:
            if dials:
                self._dial(peer, links, timeout)
        except BaseException as error:
            with self._changed:
                # The peer may have dialed at the same time, made the link, sent its data and left.
                # Our own dial then fails, although the link is good.
                lost_race = isinstance(error, OSError) and self._changed.wait_for(
                    lambda: peer in links.links, _RACE_SECONDS
                )
                if not lost_race:
                    links.claimed.discard(peer)
                    raise
        return self._await(lambda: links.links.get(peer), timeout)

    def needed(self, peer: int, on: Lane | LinkSet) -> Link:
        """Like `get`, but fails the whole group if the peer cannot be reached."""
        links = self.of_lane(on) if isinstance(on, Lane) else on
        try:
            return links.links.get(peer) or self.get(peer, on)
        except OSError as error:
            peer_info = self._peer_infos[peer]
            if error.errno == errno.EMFILE:
                self._health.fail_on(error, f"connecting to {peer_info}")
            if isinstance(error, TimeoutError) and not self._closed:
                self._health.time_out(f"{peer_info} to answer a connection")
            cause = f"{self._health.me} cannot reach {peer_info}: {error}"
            raise self._health.fail_unless_explained(cause, [peer_info.rank]) from None

    def answer(self, connection: Connection, hello: Message) -> None:
        """Handles a peer's dial, on a thread of the listener's.

        `hello` is the peer's first message.
        """
        peer, lane, name = hello["rank"], Lane(hello["lane"]), hello["set"]
        connection.timeout, connection.check = self._health.timeout, self._health.check
        if name == lane.value:
            links = self.of_lane(lane)
        else:
            # The round that gave the dialer its lease may not have reached this rank yet.
            try:
                links = self._await(lambda: self._sets.get(name), math.inf)
            except HetcclError:
                return None  # The dialer hears of the failure from the control tree.
        with self._changed:
            # When both ends dial at once, the lower rank's dial wins.
            if peer in links.claimed and self._rank < peer:
                return connection.send(slot_bytes=None)
            links.claimed.add(peer)
        token = secrets.token_hex(8)
        further: queue.Queue[tuple[int, HealingConnection]] = queue.Queue()

        def take(extra: Connection, greeting: Message) -> None:
            assert isinstance(extra, HealingConnection)
            extra.timeout, extra.check, extra.is_kept = connection.timeout, connection.check, True
            further.put((greeting["index"], extra))

        def more_connections(count: int) -> list[HealingConnection]:
            # The dialer sends this message once it has opened all the connections.
            connection.receive()
            arrived = dict(further.get(timeout=connection.timeout) for _ in range(count))
            return [arrived[index] for index in range(count)]

        self._listener.handlers[token] = take
        try:
            slot_bytes = min(hello["slot_bytes"], self._slot_bytes(peer, links))
            connection.send(slot_bytes=slot_bytes, token=token)
            if isinstance(self._backend, DeviceBackend):
                self._backend.enter_thread()
            meeting = self._meeting(connection, False, peer, links, slot_bytes, more_connections)
            self._make(meeting, peer, links)
            connection.send()
        except (ConnectionError, TimeoutError):
            raise  # The dialer or the control tree reports these failures.
        except Exception as error:
            self._health.fail_on(error, f"connecting to {self._peer_infos[peer]}")
        finally:
            del self._listener.handlers[token]
            while not further.empty():
                further.get()[1].close()

    def flush(self) -> None:
        """Waits, within the timeout, until the links' movers have passed on all that was sent."""
        deadline = time.monotonic() + self._health.timeout
        for link in self._all():
            while not (link.is_flushed() or self._health.failed) and time.monotonic() < deadline:
                time.sleep(0.001)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            _core.guard_close(self._health.guard)
        for link in self._all():
            link.close()
        for links in list(self._sets.values()):
            links.links.clear()
        for transport in selection.transports().values():
            transport.free_unused()

    def _all(self) -> list[Link]:
        return [link for links in list(self._sets.values()) for link in list(links.links.values())]

    def _await(self, find: Callable[[], T | None], timeout: float) -> T:
        """Waits until `find` has a result, which another thread brings about."""
        deadline = time.monotonic() + timeout
        with self._changed:
            while not (found := self._changed.wait_for(find, 0.1)):
                self._health.check()
                if self._closed or time.monotonic() > deadline:
                    raise TimeoutError("it did not finish connecting")
            return found

    def _register(self, link: Link, lane: Lane) -> None:
        _core.guard_add(self._health.guard, link.core)
        if lane not in (Lane.STAMP, *HOST_LANES):
            self.transports[link.peer.rank] = link.transport

    def _choice(self, peer: int, lane: Lane) -> Choice:
        if lane is Lane.PRELUDE or (lane is Lane.CONTROL and self._choices[peer].transport.local):
            return Choice(selection.transports()["shm"], True, "the two hosts use it", "")
        return self._choices[peer]

    def _dial(self, peer: int, links: LinkSet, timeout: float) -> None:
        peer_info, local = self._peer_infos[peer], self._choice(peer, links.lane).transport.local
        slot_bytes = self._slot_bytes(peer, links)

        listener, check = self._listener, self._health.check

        def more_connections(count: int) -> list[HealingConnection]:
            # Links begin on different rails, so that those with one stripe use every rail too.
            first, token = self._rank + peer, reply["token"]
            with ExitStack() as on_error:
                connections = []
                for index in range(count):
                    hello: Message = {"to": token, "index": index}
                    opened = listener.dial_tcp(peer_info, first + index, timeout, check, **hello)
                    connections.append(on_error.enter_context(opened))
                connection.send()
                on_error.pop_all()
            return connections

        hello: Message = {
            "to": self.handler,
            "group": self._name,
            "rank": self._rank,
            "lane": links.lane.value,
            "set": links.name,
            "slot_bytes": slot_bytes,
        }
        with listener.dial(peer_info, local, timeout, check, **hello) as connection:
            reply = connection.receive()
            if reply["slot_bytes"] is not None:
                meeting = self._meeting(
                    connection, True, peer, links, reply["slot_bytes"], more_connections
                )
                self._make(meeting, peer, links)

    def _slot_bytes(self, peer: int, links: LinkSet) -> int:
        """The slot size that this rank proposes for a link.

        The two ends use the smaller proposal.
        """
        choice, me, peer_info = self._choices[peer], self._health.me, self._peer_infos[peer]
        if links.lane is Lane.PRELUDE:
            # A message has at most one 64-bit count for each rank.
            return _FIXED_SLOT_BYTES * -(-8 * len(self._peer_infos) // _FIXED_SLOT_BYTES)
        if links.lane is Lane.CONTROL:
            return _FIXED_SLOT_BYTES
        require_direct(me, peer_info, choice)
        if links.slot_bytes is not None:
            return links.slot_bytes[peer]
        if links.lane is not Lane.P2P:
            return _FIXED_SLOT_BYTES
        best = max(choice.transport.best_slot_bytes(me, peer_info), self.wanted_slot_bytes)
        if self._is_bulk and (uplinks := choice.transport.uplinks(me)):
            rate = sum(uplink.gigabits for uplink in uplinks) * 1e9 / 8
            best = min(best, int(rate * _BULK_SECONDS_IN_FLIGHT / RING_SLOTS))
        slots = slots_of_link(choice.transport, me)
        fallback = fallback_slots_of_link(choice.transport, me)
        return budget.sizes(Needs(Lane.P2P, best, slots, fallback_slots=fallback)).slot

    def _meeting(
        self,
        connection: Connection,
        dialed: bool,
        peer: int,
        links: LinkSet,
        slot_bytes: int,
        more: MoreConnections,
    ) -> Meeting:
        me, peer_info, lane = self._health.me, self._peer_infos[peer], links.lane

        def fail(cause: str) -> None:
            message = f"{me} lost its link to {peer_info}: {cause}"
            links.health.fail(PeerError, message, [peer_info.rank])

        def counted(count: int) -> list[HealingConnection]:
            connections = more(count)
            for each in connections:
                each.line.repairs = repairs
            return connections

        is_the_only_kind = self._has_one_kind and lane not in (Lane.P2P, Lane.CONTROL)
        repairs = Repairs()
        return Meeting(
            connection, dialed, self._backend, me, peer_info, lane, slot_bytes, counted, fail,
            is_the_only_kind, self._is_bulk, repairs=repairs,
        )  # fmt: skip

    def _make(self, meeting: Meeting, peer: int, links: LinkSet) -> None:
        """Builds this end of a link, and registers it with the group's guard."""
        with ExitStack() as on_error:
            on_error.enter_context(meeting.resources)
            link, choice = self._connect(meeting, self._choice(peer, links.lane), links)
            if meeting.dialed:
                # Wait until the peer has registered the link too. It will then find what we send,
                # even if we leave right after sending.
                meeting.connection.receive()
            with self._changed:
                if self._closed:
                    raise ConnectionError("the group was destroyed")
                self._register(link, links.lane)
                links.links[peer] = link
                self._changed.notify_all()
            on_error.pop_all()
        _report(meeting, link, choice)
        self.on_new_link(peer)

    def _connect(self, meeting: Meeting, choice: Choice, links: LinkSet) -> tuple[Link, Choice]:
        """Connects over the chosen transport, or over the next best if that raises LinkError.

        Only transports that meet over the same kind of socket can take over the open connection.
        """
        me, peer_info, first = meeting.me, meeting.peer, choice.transport
        others = {name: t for name, t in selection.transports().items() if t.local == first.local}
        failures: dict[str, str] = {}
        payer = budget if meeting.lane is Lane.P2P else links.budget
        # A lease has paid for the slots of the first transport.
        paid = slots_of_link(first, me) if links.budget else Bytes()

        def pay_for(transport: Transport) -> None:
            nonlocal paid
            unpaid = Bytes(*(max(0, n) for n in slots_of_link(transport, me).plus(paid, -1)))
            if payer:
                amount = Bytes().plus(unpaid, meeting.slot_bytes)
                payer.reserve(amount)
                meeting.resources.callback(payer.release, amount)
            paid = paid.plus(unpaid)

        pay_for(first)
        if meeting.lane is Lane.P2P:
            meeting.resources.enter_context(budget.counting_p2p_link())
        while True:
            try:
                link = choice.transport.connect(meeting)
                link.transport = choice.transport.name
                return link, choice
            except LinkError as error:
                # The failed transport's memory is kept until the link closes, because freeing it
                # would wait for the device's streams.
                failures[choice.transport.name] = str(error)
            try:
                choice = choose_transport(me, peer_info, others, failures)
                require_direct(me, peer_info, choice)
                pay_for(choice.transport)
            except ValueError as error:
                self._health.fail(HetcclError, str(error))
                raise self._health.error() from None


def _report(meeting: Meeting, link: Link, choice: Choice) -> None:
    """Logs a new link, and warns if it stages data or misses the transport that users expect."""
    me, peer_info, name = meeting.me, meeting.peer, link.transport
    log.info(
        "hetccl rank %d: %s link to rank %d over %s (%s), slots of %d bytes",
        me.rank, meeting.lane.value, peer_info.rank, name,
        "; ".join(filter(None, (choice.reason, link.details))), meeting.slot_bytes,
    )  # fmt: skip
    if meeting.lane is Lane.CONTROL:
        return
    staged = bool(me.device) and not link.direct
    cause = choice.transport.staging(me) if staged else None
    if cause or (staged and peer_info.device and not choice.forced):
        cause = cause or choice.reason
        message = f"rank {me.rank} stages device data through the host over {name} ({cause})"
        warn_once(message, topic=f"staging over {name}")
    elif choice.regret:
        message = f"rank {me.rank} reaches {peer_info} over {name}, and {choice.regret}"
        warn_once(message, topic=name)
