"""An endpoint's offers. Each is held under a lease, until its readers release it or it expires."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Protocol

from .copiers import Table
from .loop import Loop
from .transfers import Offer, Task


class Reader(Protocol):
    """A peer's request for an offer."""

    def grant(self, lease: Lease) -> None: ...

    def fail(self, reason: str) -> None: ...


@dataclass(eq=False)
class Lease:
    """A live offer, and the readers that depend on its blocks staying as they are."""

    task: Task
    expires_at: float
    make_table: Callable[[], Table]
    readers: set[Reader] = field(default_factory=set)

    @cached_property
    def blocks(self) -> Table:
        return self.make_table()

    @property
    def is_intact(self) -> bool:
        """Whether the caller has left the blocks alone until now."""
        return not (self.task.is_cancelled or self.task.has_ended)


class Leases:
    """Matches offers with requests and releases, whichever of them comes first."""

    def __init__(self, loop: Loop, name_seconds: float) -> None:
        """A name is remembered for `name_seconds` after its offer's end, or an early release."""
        self._loop, self._name_seconds, self._live = loop, name_seconds, dict[str, Lease]()
        self._early = defaultdict[str, set[Reader]](set)
        # By name, and each with when it may be forgotten: the workers that have released an offer,
        # and why an offer has ended.
        self._released: dict[str, tuple[float, set[int], int]] = {}
        self._ended: dict[str, tuple[float, str]] = {}

    def start(self, task: Task) -> None:
        offer = task.transfer
        assert isinstance(offer, Offer)
        expires_at = time.monotonic() + offer.lease.total_seconds()
        lease = Lease(task, expires_at, partial(self._loop.copier.blocks_of, task))
        self._live[offer.name], task.abort = lease, partial(self._end, offer.name)
        self._ended.pop(offer.name, None)
        for reader in self._early.pop(offer.name, ()):
            reader.grant(lease)
        self._end_if_released(offer.name)

    def request(self, name: str, reader: Reader) -> bool:
        """Grants or fails a request. Returns False if it has to wait for the offer instead."""
        if name in self._live:
            reader.grant(self._live[name])
        elif name in self._ended:
            reader.fail(self._ended[name][1])
        else:
            self._early[name].add(reader)
        return name not in self._early

    def withdraw(self, name: str, reader: Reader) -> None:
        if name in self._live:
            self._live[name].readers.discard(reader)
        elif name in self._early:
            self._early[name].discard(reader)
            if not self._early[name]:
                del self._early[name]

    def release(self, name: str, worker: int, workers: int) -> None:
        """Notes that one of a fetching server's `workers` has finished with an offer."""
        if name not in self._ended:
            until = time.monotonic() + self._name_seconds
            self._released.setdefault(name, (until, set(), workers))[1].add(worker)
            self._end_if_released(name)

    def advance(self) -> bool:
        return False

    def expire(self, now: float) -> None:
        for name in [name for name, lease in self._live.items() if lease.expires_at < now]:
            self._end(name, "its lease has expired")
        for names in (self._released, self._ended):
            while names and names[oldest := next(iter(names))][0] < now:
                del names[oldest]

    def close(self, reason: str) -> None:
        for name in list(self._live):
            self._end(name, reason)

    def _end_if_released(self, name: str) -> None:
        if name in self._live and name in self._released:
            _, released, workers = self._released[name]
            if len(released) >= workers:
                self._end(name, None)

    def _end(self, name: str, error: str | None) -> None:
        lease = self._live.pop(name)
        reason = f"the offer is over, as {error or 'it has been released'}"
        self._released.pop(name, None)
        self._ended[name] = time.monotonic() + self._name_seconds, reason
        tokens = lease.task.tokens
        self._loop.end(lease.task, tokens.start if error else tokens.stop, error)
        for reader in list(lease.readers):
            reader.fail(reason)
