"""A connector's host memory: one allocation, pinned once, whose parts are lent to requests."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import ParamSpec

from torch import Tensor

from ..device.memory import HostMemory, Place
from ..device.views import tensor_at
from .errors import NoRoomError
from .layout import Layout

_Arguments = ParamSpec("_Arguments")
_ALIGNMENT = 64


class Lease:
    """The part of the arena that one request has borrowed, as one tensor for each layer.

    The memory returns to the arena once the lease is closed and no copy, read or send still holds
    the lease.
    """

    def __init__(self, arena: Arena, spans: list[range], layers: list[Tensor]) -> None:
        self._arena, self.spans, self.layers = arena, spans, layers
        self.is_closed, self._holders = False, 0

    def held_until(self, then: Callable[_Arguments, object]) -> Callable[_Arguments, None]:
        """Holds the lease, and returns a callback that calls `then` and releases the hold.

        The callback must be called exactly once. The lease must still be open, or already held.
        """
        self._hold(1)

        def release(*given: _Arguments.args, **named: _Arguments.kwargs) -> None:
            try:
                then(*given, **named)
            finally:
                self._hold(-1)

        return release

    def close(self) -> None:
        self.is_closed = True
        self._hold(0)

    def _hold(self, change: int) -> None:
        with self._arena.changed:
            self._holders += change
            if self.is_closed and not self._holders:
                self._arena.leases.discard(self)
                self._arena.changed.notify_all()


class Arena:
    """A first-fit allocator over the connector's host memory. `who` names the rank in errors."""

    def __init__(self, layout: Layout, memory: HostMemory, who: str, timeout: float) -> None:
        self._layout, self._name, self._timeout = layout, who, timeout
        self.memory, self.changed = memory, threading.Condition()
        self.leases: set[Lease] = set()

    @property
    def used(self) -> int:
        # This takes no lock, which a forked child could find held.
        return sum(len(span) for lease in self.leases.copy() for span in lease.spans)

    def lend(self, tokens: int) -> Lease:
        """Lends memory for the KV of `tokens` tokens, or raises NoRoomError.

        When the arena is full, this waits only for leases that are closed but still held. Open
        leases may belong to the caller, so waiting for them could deadlock.
        """
        layout, nbytes = self._layout, tokens * self._layout._row_bytes
        with self.changed:
            self.changed.wait_for(lambda: self._can_answer(nbytes), self._timeout)
            spans = self._find(nbytes)
            if not spans:
                raise NoRoomError(
                    f"{self._name} needs {nbytes * layout.layers} bytes for the KV of {tokens} "
                    f"tokens, but its connector has {self.used} of {self.memory.nbytes} in use; "
                    "let some requests end first, or raise the connector's memory"
                )
            places = (Place(self.memory.address + span.start) for span in spans)
            layers = [tensor_at(at, nbytes, layout.dtype).view(-1, *layout.shape) for at in places]
            self.leases.add(lease := Lease(self, spans, layers))
        return lease

    def lend_at_once(self, tokens: int) -> Lease | None:
        """Like `lend`, but returns None in place of waiting."""
        with self.changed:
            return self.lend(tokens) if self._can_answer(tokens * self._layout._row_bytes) else None

    def _can_answer(self, nbytes: int) -> bool:
        return bool(self._find(nbytes)) or not any(lease.is_closed for lease in self.leases)

    def _find(self, nbytes: int) -> list[range]:
        """Returns a free span of `nbytes` for each layer, or an empty list if they do not all fit.

        The spans need not be adjacent, so small gaps are used too.
        """
        size, start, found = nbytes + -nbytes % _ALIGNMENT, 0, list[range]()
        taken = sorted((span.start, span.stop) for lease in self.leases for span in lease.spans)
        for stop, following in (*taken, (self.memory.nbytes, 0)):
            while start + size <= stop:
                found.append(range(start, start := start + size))
                if len(found) == self._layout.layers:
                    return found
            start = following
        return []
