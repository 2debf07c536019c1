"""Fetches: each takes this worker's pieces from the workers of the server that made an offer."""

from __future__ import annotations

import itertools
import time
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

from ...bootstrap.connection import MAX_MESSAGE_BYTES
from ...common.log import log
from .geometry import Geometry, choose_sources, disagreement
from .leases import Leases
from .loop import Loop
from .plans import Plan, Route
from .receiver import Read, Receiver, Receivers
from .transfers import Task, cells_of

# The kernel pins another process's memory run by run. Below this, two plain copies are quicker.
_LEAST_HOST_RUN_BYTES = 8 << 10
# To read a source's cache, this end needs the source's block table, which must fit in a message.
_MOST_DIRECT_BLOCKS = MAX_MESSAGE_BYTES // 24


class _Supply(NamedTuple):
    """How one source's pieces come. The source knows them by the number `route`."""

    receiver: Receiver
    route: int
    scatter: Plan
    # The plan for copying straight from the source's cache, if that is the better way.
    direct: Plan | None


class Fetches:
    """An endpoint's fetches, from their start until their sources have been met."""

    def __init__(
        self, loop: Loop, geometry: Geometry, receivers: Receivers, leases: Leases, address: str
    ) -> None:
        """`leases` and `address` are this endpoint's own."""
        self._loop, self._geometry, self._receivers = loop, geometry, receivers
        self._leases, self._address = leases, address
        # The fetches whose sources are being dialed, each with those and with when it started.
        self._waiting: dict[Task, tuple[tuple[Receiver, ...], float]] = {}
        self._supplies: dict[tuple[Receiver, ...], list[_Supply]] = {}
        self._routes, self._retried = itertools.count(), WeakSet[Task]()

    def start(self, task: Task) -> None:
        sources = tuple(map(self._receivers.at, sorted(set(task.addresses))))
        if not task.tokens:
            return self._end(task, sources, [], None)
        self._waiting[task] = sources, time.monotonic()
        task.abort = partial(self._end, task, sources, [])

    def advance(self) -> bool:
        before = len(self._waiting)
        for task, (sources, _) in list(self._waiting.items()):
            if error := next((each.error for each in sources if each.error), None):
                self._end(task, sources, [], error)
            elif all(each.peer for each in sources):
                del self._waiting[task]
                self._ask(task, sources)
        return len(self._waiting) < before

    def expire(self, now: float) -> None:
        for task, (sources, started_at) in list(self._waiting.items()):
            if now - started_at > self._loop.timeout:
                silent = " and ".join(each.name for each in sources if not each.peer)
                self._end(
                    task, sources, [], f"{silent} has not answered for {self._loop.timeout:g} s"
                )
        for sources in [key for key in self._supplies if any(each.error for each in key)]:
            del self._supplies[sources]

    def close(self, reason: str) -> None:
        for task, (sources, _) in list(self._waiting.items()):
            self._end(task, sources, [], reason)

    def _ask(self, task: Task, sources: tuple[Receiver, ...]) -> None:
        try:
            if sources not in self._supplies:
                self._supplies[sources] = self._agree(sources)
        except ValueError as error:
            return self._end(task, sources, [], str(error))
        blocks, reads = self._loop.copier.blocks_of(task), list[tuple[Receiver, Read]]()
        task.abort = end = partial(self._end, task, sources, reads)
        unfinished = len(supplies := self._supplies[sources])

        def on_end(error: str | None) -> None:
            nonlocal unfinished
            unfinished -= 1
            if error or not unfinished:
                end(error)

        for receiver, route, plan, direct in supplies:
            if direct and cells_of(task.tokens, direct.source_tokens).stop <= _MOST_DIRECT_BLOCKS:
                plan = direct
            is_direct = plan is direct
            reads.append((receiver, read := Read(plan, blocks, task.tokens, on_end, is_direct)))
            receiver.ask(read, "read", name=task.transfer.name, route=route, is_direct=is_direct)

    def _agree(self, sources: tuple[Receiver, ...]) -> list[_Supply]:
        """Divides this worker's pieces among the sources, or raises ValueError."""
        me, peers = self._geometry, [each.peer for each in sources if each.peer]
        try:
            for peer in peers:
                if problem := disagreement(me, peer.geometry):
                    raise ValueError(problem)
            chosen = choose_sources(me, [peer.geometry for peer in peers])
        except ValueError as error:
            theirs = "; ".join(f"{peer.name} has {peer.geometry}" for peer in peers)
            raise ValueError(
                f"the caches do not agree: {error}. This one has {me}; {theirs}"
            ) from None
        supplies = []
        for receiver, peer, pieces in zip(sources, peers, chosen, strict=True):
            if not pieces:
                continue
            access, number = peer.access, next(self._routes)
            route, direct = Route.between(peer.geometry, me, pieces), None
            if access and not access.pid:
                direct = Route.between(access.geometry, me, pieces).direct
            elif access and route.direct.shortest_run() >= _LEAST_HOST_RUN_BYTES:
                direct = route.direct
            receiver.send("select", route=number, pieces=pieces)
            supplies.append(_Supply(receiver, number, route.scatter, direct))
        return supplies

    def _deserves_retry(self, task: Task, sources: tuple[Receiver, ...]) -> bool:
        """Whether a fetch has failed for the first time, at a source that may well be alive."""
        if task.is_cancelled or self._loop.stopped or task in self._retried:
            return False
        return any(source.error and source.was_hung_up_on for source in sources)

    def _end(
        self,
        task: Task,
        sources: tuple[Receiver, ...],
        reads: list[tuple[Receiver, Read]],
        error: str | None,
    ) -> None:
        if task.has_ended:
            return
        self._waiting.pop(task, None)
        for receiver, read in reads:
            receiver.drop(read)
        if error and self._deserves_retry(task, sources):
            log.warning("hetccl: %s: %r is tried again: %s", self._loop.who, task.transfer, error)
            self._retried.add(task)
            return self.start(task)
        for receiver in sources:
            receiver.send("release", name=task.transfer.name)
        if self._address in task.addresses:
            # An endpoint has no session with itself, and its offer would last for the whole lease.
            me = self._geometry
            self._leases.release(task.transfer.name, me.worker, me.workers)
        stop = min((read.stop for _, read in reads), default=task.tokens.start)
        if not error and task.tokens and stop < task.tokens.stop:
            error = f"the offer ends at token {stop}"
        self._loop.end(task, stop, error)
