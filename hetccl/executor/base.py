"""What the two executors share: calls in flight keep their tensors alive until they end."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from ..device.contract import Backend
from ..fault.health import Health
from .aliasing import share_memory
from .binding import Binding
from .futures import Completer
from .pending import Pending
from .stand_ins import StandIns
from .vendor import VendorCalls
from .workspace import Workspace

# Counters, and so the numbers of calls in the core, wrap.
MASK = 0xFFFFFFFF


class Queued(Pending):
    """A collective. Until it ends it has its plain tensors, and its staging if it has one."""

    tensors: list[Tensor]
    stand_ins: StandIns | None


class Shortcut(NamedTuple):
    """A blocking call without the bookkeeping of one in flight."""

    is_barred: Callable[[], object]
    # Takes the call's number, and its tensors' addresses. False on failure.
    run: Callable[[int, list[int]], object]


class Executor(ABC):
    """Runs a group's calls in the order of their numbers, which count from 1."""

    def __init__(
        self, backend: Backend, scratch_bytes: int, health: Health, vendor: VendorCalls
    ) -> None:
        self.health, self.vendor = health, vendor
        self.completer = Completer(backend, health)
        self.scratch = Workspace(backend.device, scratch_bytes)
        self.in_flight: deque[Queued] = deque()
        self._is_reap_due = False

    @abstractmethod
    def compile(self, binding: Binding) -> Any:
        """Whatever `launch` needs, prepared once."""

    @abstractmethod
    def launch(
        self,
        compiled: Any,
        tensors: list[Tensor],
        stand_ins: StandIns | None,
        number: int,
        wait: bool,
    ) -> tuple[Pending, ...]:
        """Starts a call that the caller may be about to `wait` for. Empty if it is complete."""

    def shortcut(self, compiled: Any) -> Shortcut | None:
        """For an all-reduce, if it can have one."""
        return None

    @abstractmethod
    def close(self) -> bool:
        """Waits for the calls in flight. False if a stream may still use the group's memory."""

    @property
    def busy(self) -> bool:
        self.reap()
        return bool(self.in_flight)

    @abstractmethod
    def has_succeeded(self, number: int) -> bool:
        """Whether that call ended before any failure."""

    def follow_overlapping(self, tensors: list[Tensor], staged: bool) -> None:
        """Staging copies outside the queue's order, so a call first waits for those it needs."""
        for call in self.in_flight.copy():
            stand_ins = call.stand_ins
            if (staged or stand_ins) and share_memory(
                tensors, stand_ins.originals if stand_ins else call.tensors
            ):
                call.wait(math.inf)

    def reap(self) -> None:
        """Copies back the outputs of calls that have ended, and lets go of their tensors."""
        # Another thread, or a signal handler, may be doing the same.
        with suppress(IndexError):
            while self.in_flight and (call := self.in_flight[0]).ended():
                with suppress(ValueError):
                    self.in_flight.remove(call)

    def reap_soon(self) -> None:
        """Has another thread reap, if there is anything to.

        Freeing a tensor can block in the device's driver until a stuck call has been aborted. So
        the control tree's thread, which does the aborting, must not free any.
        """
        if self.in_flight and not self._is_reap_due:
            self._is_reap_due = True
            self.completer.soon(self._reap_as_due)

    def _reap_as_due(self) -> None:
        self._is_reap_due = False
        try:
            self.reap()
        except Exception as error:
            self.health.fail_on(error, "copying a result back")

    def fail_on(self, error: BaseException) -> None:
        """A library often notices a dead peer first, and cannot say which."""
        if isinstance(error, RuntimeError) and not self.health.failed:
            cause = f"{self.health.me} failed in a collective: {error}"
            self.health.fail_unless_explained(cause)
        elif not self.health.failed:
            self.health.fail_on(error, "in a collective")
