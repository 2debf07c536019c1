"""Times a rank's own work, leaving out what it spends in collectives."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch

from ..c10d.process_group import Group

# torch's names for a group's collectives, in each release's spelling. A send or receive cannot be
# made to block without a risk of deadlock, so those are left alone.
_COLLECTIVE = re.compile("_?(all_?(reduce|gather|to)|barrier|broadcast|gather|reduce|scatter)")


class Stopwatch:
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
        """DDP, FSDP2 and DTensor have no hook in common, but all end in a method of Group."""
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
            # A coalesced call is made of plain ones.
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
