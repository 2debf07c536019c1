"""Shares one proxy among all of a process's RDMA links."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from .client import Proxy

# The unit in which the proxy counts its patience with a rail.
TICK_SECONDS = 0.1


@dataclass
class Running:
    """A running proxy. `doorbell` is the eventfd with which the rank wakes it."""

    proxy: Proxy
    doorbell: int
    resources: ExitStack
    users: int = 0


class SharedProxy:
    """Starts a proxy for the first link that needs one, and stops it when the last link closes."""

    def __init__(self, start: Callable[[], Proxy], cores: Sequence[int]) -> None:
        """The proxy is pinned to `cores`, unless there are none."""
        self._start, self._cores = start, cores
        self._lock = threading.Lock()
        self._running: Running | None = None

    @contextmanager
    def use(self, spin_seconds: float) -> Iterator[Running]:
        """Keeps the proxy running for the `with` block. A proxy that has died is replaced."""
        with self._lock:
            if self._running is None or self._running.proxy.gone:
                self._running = self._run(spin_seconds)
            running = self._running
            running.users += 1
        try:
            yield running
        finally:
            with self._lock:
                running.users -= 1
                if not running.users:
                    running.resources.close()
                    if self._running is running:
                        self._running = None

    def _run(self, spin_seconds: float) -> Running:
        with ExitStack() as held:
            doorbell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            held.callback(os.close, doorbell)
            proxy = held.enter_context(closing(self._start()))
            proxy.request(
                "prepare",
                [doorbell],
                cores=self._cores,
                python=proxy.python,
                spin_seconds=spin_seconds,
                tick_seconds=TICK_SECONDS,
            )
            return Running(proxy, doorbell, held.pop_all())
