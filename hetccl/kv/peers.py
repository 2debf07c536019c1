"""Connects a rank of a connector to its peers, all of which share the rank's threads."""

from __future__ import annotations

import queue
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Protocol

import torch.distributed as dist

from ..bootstrap.connection import Connection, Message
from ..bootstrap.line_socket import HealingConnection
from ..bootstrap.peer_info import Contact, PeerInfo
from ..bootstrap.rendezvous import NextRound
from ..c10d.gathering import gather_json
from ..c10d.own_group import OwnGroups
from ..comm.communicator import Communicator
from ..comm.job import Job
from ..device.contract import DeviceBackend
from ..errors import CallTimeoutError, HetcclError, PeerError
from ..link.budget import budget
from .engine.addressing import Addressing
from .engine.assembly import Engine
from .engine.copiers import HostCopier
from .engine.flat import Flat, FlatCopier, block_bytes_for
from .pair_line import PairLine
from .peer import Peer

_POLL_SECONDS = 0.1


class Side(Protocol):
    """A rank's part in its requests, as a prefill rank or as a decode rank."""

    def on_message(self, peer: Peer, message: Message) -> None: ...

    def on_lost(self, peer: Peer) -> None: ...


class JobsDoor(Addressing):
    """A connector's addressing. It shares its job's door, and an address is a world rank."""

    def __init__(self, job: Job, solo_group: Communicator, handler: str) -> None:
        self.door, self.is_bulk, self._infos = job.door, job.has_classes, job.peer_infos
        self.me, self.backend, self.handler = solo_group.health.me, solo_group.backend, handler
        self.address = str(self.me.rank)

    def contact_at(self, given: str) -> Contact:
        return self._infos[int(given)]

    def name_of(self, contact: Contact) -> str:
        return f"the KV connector of {contact}"

    def introduce(self, side: int, exchange: NextRound) -> list[PeerInfo]:
        return [self._infos[rank] for rank in exchange("ranks", lambda: self.me.rank)]


class Peers(dict[int, Peer]):
    """A rank's peers, by their ranks in the user's group.

    The engine's loop drives this object as one of its parts, and so checks the pairs' timeouts.
    """

    def __init__(
        self, groups: OwnGroups, solo_group: Communicator, group: dist.ProcessGroup, count: int
    ) -> None:
        """Starts taking the lines of prefill ranks. This rank is to have `count` peers.

        Every rank of `group` must call this, to agree on the connector's name and size of block.
        Closing `groups` ends the pairs.
        """
        device, host = budget.limit.plus(budget.reserved, -1)
        free = min(device, host) if solo_group.health.me.device else host
        # A pair may need a link in each direction.
        proposal = secrets.token_hex(12), block_bytes_for(2 * count, free)
        names, sizes = zip(*gather_json(proposal, group), strict=True)
        name, self._flat = names[0], Flat(min(sizes))
        self._job, self._cleanup, self._health = groups.job, groups.cleanup, solo_group.health
        self._infos = [groups.job.peer_infos[rank] for rank in groups.ranks]
        self._addressing = JobsDoor(groups.job, solo_group, f"engine {name}")
        self._listener, self._handler = groups.job.door.listener, f"pair {name}"
        self._dialed: queue.Queue[HealingConnection] = queue.Queue()
        self._listener.handlers[self._handler] = self._answer
        self._cleanup.callback(self._stop_answering)

    def dial(self, ranks: Sequence[int], side: Side) -> None:
        """Connects a prefill rank to the decode ranks, and waits until each has taken its line."""
        health = self._health
        self._start(ranks)
        for rank in ranks:
            info = self._infos[rank]
            try:
                with ExitStack() as on_error:
                    check = partial(self._check_on, [info.rank], counts_exits=False)
                    connection = on_error.enter_context(
                        self._listener.dial_tcp(info, None, health.timeout, check, to=self._handler)
                    )
                    connection.receive()
                    on_error.pop_all()
            except OSError as error:
                kind = CallTimeoutError if isinstance(error, TimeoutError) else PeerError
                cause = f"it cannot connect to {self._addressing.name_of(info)}: {error}"
                raise health.local_error(kind, cause, [info.rank]) from None
            self._add(rank, connection, side)

    def await_dials(self, ranks: Sequence[int], side: Side) -> None:
        """Waits until the prefill ranks have connected to this decode rank."""
        health, awaited = self._health, {self._infos[rank].rank: rank for rank in ranks}
        self._start(ranks)
        deadline = time.monotonic() + health.timeout
        while awaited:
            with suppress(queue.Empty):
                connection = self._dialed.get(timeout=_POLL_SECONDS)
                # A prefill rank waits for this, so one that exits while it is awaited has failed.
                with suppress(ConnectionError):
                    connection.send()
                self._add(awaited.pop(connection.line.peer.rank), connection, side)
                continue
            self._check_on(awaited, counts_exits=True)
            if time.monotonic() > deadline:
                cause = f"it waited {health.timeout:g} s for the ranks {[*awaited]} to connect"
                raise health.local_error(CallTimeoutError, cause, awaited)

    def advance(self) -> bool:
        return False

    def expire(self, now: float) -> None:
        for peer in [each for each in list(self.values()) if not each.lost]:
            if failure := self._health.failure:
                peer.lose(self._health.error(), failure.cause)
            # Only the control tree notices a host that has vanished while its line was idle.
            elif self._job.door.knows_gone(peer.info) and peer.info.rank in self._job.dead_ranks():
                peer.note_death()
            else:
                peer.expire(now)

    def close(self, reason: str) -> None:
        """Called when the engine stops. A pair is still live then only after a crash."""
        for peer in list(self.values()):
            peer.lose(self._health.local_error(HetcclError, reason), reason)

    def _check_on(self, world_ranks: Iterable[int], counts_exits: bool) -> None:
        """Raises if this rank has failed, or if one of `world_ranks` is known to have ended."""
        self._health.check()
        for info in map(self._job.peer_infos.__getitem__, world_ranks):
            has_exited = counts_exits and self._job.door.knows_gone(info)
            if (has_died := info.rank in self._job.dead_ranks()) or has_exited:
                cause = f"{info} {'died' if has_died else 'exited'}; its own output may say why"
                raise self._health.local_error(PeerError, cause, [info.rank])

    def _start(self, ranks: Sequence[int]) -> None:
        """Starts the engine, if this rank is to have any peer."""
        if not ranks:
            return
        cleanup, backend, timeout = self._cleanup, self._addressing.backend, self._health.timeout
        copier = HostCopier(self._health.me.threads)
        if isinstance(backend, DeviceBackend):
            copier = FlatCopier(backend, cleanup)
        self._engine = Engine(
            self._addressing, self._flat.geometry, copier, cleanup, timeout=timeout, name_seconds=0
        )
        self._engine.loop.parts.append(self)
        cleanup.callback(self._say_goodbye)

    def _add(self, rank: int, connection: HealingConnection, side: Side) -> None:
        line, info = PairLine(connection.socket), self._infos[rank]
        peer = Peer(rank, info, line, self._engine, self._flat, self._health, side.on_lost)
        self[rank] = peer
        line.listen(partial(peer.call_soon, partial(peer.take_messages, side.on_message)))

    def _answer(self, connection: Connection, hello: Message) -> None:
        assert isinstance(connection, HealingConnection)
        connection.is_kept = True
        self._dialed.put(connection)

    def _stop_answering(self) -> None:
        del self._listener.handlers[self._handler]
        while not self._dialed.empty():
            self._dialed.get().close()

    def _say_goodbye(self) -> None:
        closed = self._health.local_error(HetcclError, "the KV connector was closed")
        for peer in self.values():
            peer.lose(closed, failure.cause if (failure := self._health.failure) else None)
