"""Times a rank's own work, leaving out the time that the rank spends in collectives."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch

from ..c10d.process_group import Group

# Matches the names of a process group's collectives in every torch release. Sends and receives are
# left out, since making them block could deadlock.
_COLLECTIVE = re.compile("_?(all_?(reduce|gather|to)|barrier|broadcast|gather|reduce|scatter)")


class Stopwatch:
    """Times a function. Meanwhile each hetccl collective blocks, and its time is subtracted."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._in_collectives = 0.0
        self._paused = False

    def time(self, function: Callable[[], object]) -> float:
        self._in_collectives = 0.0
        with self._pausing_for_collectives():
            start = self._now()
            function()
            return self._now() - start - self._in_collectives

    def _now(self) -> float:
        torch.get_device_module(self._device).synchronize(self._device)
        return perf_counter()

    @contextmanager
    def _pausing_for_collectives(self) -> Iterator[None]:
        """Temporarily wraps the collective methods of hetccl's process group class.

        DDP, FSDP2 and DTensor have no hook in common, but all of them call these methods.
        """
        methods = {name: method for name, method in vars(Group).items() if _COLLECTIVE.match(name)}
        try:
            for name, method in methods.items():
                setattr(Group, name, self._untimed(method))
            yield
        finally:
            for name, method in methods.items():
                setattr(Group, name, method)

    def _untimed(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        def run_to_completion(*arguments: Any, **options: Any) -> Any:
            # A coalesced collective calls the plain ones, whose time must not be subtracted twice.
            if self._paused:
                return collective(*arguments, **options)
            start, self._paused = self._now(), True
            try:
                work = collective(*arguments, **options)
                if work is not None:
                    work.wait()
                return work
            finally:
                self._paused = False
                self._in_collectives += self._now() - start

        return run_to_completion
