"""What wakes the proxy: file descriptors, and a clock."""

from __future__ import annotations

import ctypes
import os
import select
from collections.abc import Callable, Iterator
from contextlib import suppress

# A generator that yields whenever it has to wait, so that the proxy serves its other links
# meanwhile. It is advanced at each tick of the clock, and at each event that concerns it.
Waits = Iterator[None]

_MONOTONIC = 1
_TIMER_BYTES = 8


class Events:
    """Calls a handler for each file descriptor that is ready."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self.fd, self.close = self._epoll.fileno(), self._epoll.close

    def watch(self, fd: int, handler: Callable[[], object], for_room: bool = False) -> None:
        """Has `handler` called when `fd` is readable and, with `for_room`, when it is writable."""
        enrol = self._epoll.modify if fd in self._handlers else self._epoll.register
        enrol(fd, select.EPOLLIN | for_room * select.EPOLLOUT)
        self._handlers[fd] = handler

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def dispatch(self) -> None:
        for fd, _ in self._epoll.poll(0):
            if handler := self._handlers.get(fd):
                handler()


class Clock:
    """A timer that the proxy stops while it is idle.

    Patience is counted in ticks. Ticks that the proxy misses count as one, so a proxy that was
    denied its core does not blame the network.
    """

    def __init__(self, events: Events, on_tick: Callable[[], None]) -> None:
        self.ticks, self.is_running, self.tick_seconds = 0, False, 0.1
        self._libc, self._on_tick = ctypes.CDLL(None, use_errno=True), on_tick
        self._fd = self._libc.timerfd_create(_MONOTONIC, os.O_CLOEXEC | os.O_NONBLOCK)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        events.watch(self._fd, self._tick)

    def run(self, is_running: bool) -> None:
        if is_running != self.is_running:
            self.is_running = is_running
            period = divmod(int(self.tick_seconds * 1e9) * is_running, 10**9)
            self._libc.timerfd_settime(self._fd, 0, (ctypes.c_long * 4)(*period, *period), None)

    def until(self, condition: Callable[[], object], ticks: int) -> Waits:
        """Waits until the condition holds, for at most this many ticks."""
        end = self.ticks + ticks
        while not condition() and self.ticks < end:
            yield

    def close(self) -> None:
        os.close(self._fd)

    def _tick(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._fd, _TIMER_BYTES)
            self.ticks += 1
            self._on_tick()
