"""A call that may still be running, and the Work through which torch sees it."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .errors import CallTimeoutError
from .futures import Completer
from .health import Health

# Blocking waits come back to Python this often, so that Ctrl-C is seen.
SLICE_SECONDS = 0.05


class Pending(ABC):
    # The rank that a receive got its data from.
    source: int | None = None

    def __init__(self, health: Health, completer: Completer) -> None:
        self.health, self.completer = health, completer

    @abstractmethod
    def ended(self) -> bool:
        """Whether it has completed or failed. Never blocks."""

    @abstractmethod
    def wait(self, limit: float) -> None:
        """Makes the result usable by the caller, or raises. `limit` is seconds, or infinite."""

    def future(self, result: list[Tensor]) -> Future[list[Tensor]]:
        return self.completer.complete(Future(), lambda: self.wait(math.inf), result, in_turn=True)

    def _block(self, poll: Callable[[float], bool], limit: float) -> None:
        deadline = time.monotonic() + limit
        while not poll(max(0.0, min(SLICE_SECONDS, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                cause = f"the call is still running after the {limit:g} s given to wait()"
                raise self.health.local_error(CallTimeoutError, cause)


class Work(dist.Work):
    """The calls in `parts` are still to be waited for; with none, the call is complete."""

    _future: Future[list[Tensor]] | None = None

    def __init__(self, result: list[Tensor], *parts: Pending) -> None:
        super().__init__()
        self._result, self.parts = result, parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        for part in self.parts:
            part.wait(timeout.total_seconds() if timeout and timeout.days >= 0 else math.inf)
        return True

    def is_completed(self) -> bool:
        return all(part.ended() for part in self.parts)

    def result(self) -> list[Tensor]:
        return self._result

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            if self.parts:
                # A group's calls end in order, so the last stands for them all.
                self._future = self.parts[-1].future(self._result)
            else:
                self._future = torch.futures.Future()
                self._future.set_result(self._result)
        return self._future

    def _source_rank(self) -> int:
        if not self.parts or self.parts[0].source is None:
            raise ValueError("only a receive that has been waited for has a source rank")
        return self.parts[0].source
