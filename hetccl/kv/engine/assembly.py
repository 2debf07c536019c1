"""The engine: a loop and all its parts. An `Endpoint` has one, and so has a `Connector`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...common.worker import Worker
from ...device.contract import Event
from .addressing import Addressing
from .copiers import HostCopier
from .fetching import Fetches
from .geometry import Geometry
from .handshake import Greeter
from .leases import Leases
from .loading import Loads
from .loop import Loop
from .receiver import Receivers
from .saving import Saves
from .sender import Senders
from .staging import Staging, StoredForm
from .store_reads import StoreReads
from .transfers import CANCELLED, Fetch, Load, Offer, Save, Task

_COUNTS = "bytes_sent", "bytes_received", "bytes_read_in_place", "host_staged_bytes"


class Engine:
    """Carries out tasks, which its owner has checked. Any thread may start or cancel one."""

    def __init__(
        self,
        addressing: Addressing,
        geometry: Geometry,
        copier: HostCopier,
        held: ExitStack,
        form: StoredForm | None = None,
        *,
        timeout: float,
        name_seconds: float,
    ) -> None:
        """Starts the engine, which runs until `held` is closed. Loads and saves need a `form`.

        `name_seconds` is as for `Leases`.
        """
        name = addressing.name_of(addressing.me)
        self.loop = loop = Loop(copier, geometry.block_tokens, timeout, name)
        greeter = Greeter(addressing, geometry, timeout)
        greeter.can_read = copier.can_read
        held.callback(greeter.close)

        def worker(job: str) -> Worker:
            held.callback((made := Worker(f"kv-{job}", greeter.enter_thread)).close, timeout)
            return made

        closer, leases = worker("close"), Leases(loop, name_seconds)
        # The closer's first real job may come at exit, when Python 3.12 starts no thread.
        closer.submit(lambda: None)
        self._reads = StoreReads(loop, form.store, worker("read")) if form else None
        self._receivers = Receivers(loop, closer, greeter)
        self._senders = Senders(loop, closer, geometry, leases, self._reads)
        fetches = Fetches(loop, geometry, self._receivers, leases, addressing.address)
        # What starts a task, for each kind of transfer that the engine can make.
        self.starters: dict[type, Callable[[Task], None]] = {
            Offer: leases.start,
            Fetch: fetches.start,
        }
        loop.parts += fetches, self._receivers, leases, self._senders
        if form and self._reads:
            greeter.stored_piece_bytes = form.wire.largest_piece
            inward, outward = Staging(form, copier), Staging(form, copier)
            held.callback(inward.close)
            held.callback(outward.close)
            gather, scatter = form.plans()
            loads = Loads(loop, self._reads, inward, scatter, self._receivers, geometry.worker)
            saves = Saves(loop, outward, gather, worker("write"))
            self.starters |= {Load: loads.start, Save: saves.start}
            loop.parts += self._reads, loads, saves
        greeter.open(lambda peer: loop.post(partial(self._senders.add, peer)))
        loop.start()
        held.callback(loop.stop, f"{name} was closed")

    def start(self, tasks: list[Task], event: Event | None) -> None:
        """Starts tasks, once a caller's stream has reached `event`."""
        self.loop.post(partial(self.loop.when_reached, event, partial(self._start, tasks)))

    def cancel(self, task: Task) -> None:
        task.is_cancelled = True
        self.loop.post(partial(_abort_if_cancelled, task))

    def moved_at(self, rank: int) -> float:
        """When a session with a rank of the job last made progress. Only the loop may call this."""
        # A receiver's `used_at` would not do, since it also counts requests to a frozen peer.
        times = [(each.peer, each.heard_at) for each in self._receivers.values()]
        times += [(each.peer, each.used_at) for each in self._senders]
        return max((at for peer, at in times if peer and peer.info.rank == rank), default=0.0)

    def stats(self) -> dict[str, Any]:
        sessions = [*self._receivers.copy().values(), *self._senders.copy()]
        peers = [each.peer for each in sessions if each.peer and not each.error]
        return {
            "read_queue": self._reads.queued_tokens if self._reads else 0,
            "peers": len({peer.name for peer in peers}),
            "links": {peer.name: link.transport for peer in peers if (link := peer.link)},
            **{name: self.loop.counts[name] for name in _COUNTS},
        }

    def _start(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.starters[type(task.transfer)](task)
            _abort_if_cancelled(task)


def _abort_if_cancelled(task: Task) -> None:
    if task.is_cancelled and task.abort:
        task.abort(CANCELLED)
