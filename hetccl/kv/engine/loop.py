"""The endpoint's thread. It alone changes the state of transfers, sessions and leases."""

from __future__ import annotations

import ctypes
import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from ... import _core
from ...common.log import log
from ...device.contract import Event
from ...device.memory import PAGE, HostMemory
from .copiers import HostCopier
from .transfers import Result, Task, cells_of

# Deadlines are checked this often.
_TICK_SECONDS = 0.05
# An event wakes no thread. The pause between its polls is a part of the time already waited.
_LEAST_PAUSE, _MOST_PAUSE, _PAUSE_SHARE = 20e-6, 1e-3, 1 / 8
# A neighbour usually answers within this time, so the thread stays awake for that long.
_SPIN_SECONDS = 400e-6


class Part(Protocol):
    """Something that the loop drives."""

    def advance(self) -> bool:
        """Does what it can without waiting, and returns whether that was anything."""

    def expire(self, now: float) -> None:
        """Ends whatever has waited too long."""

    def close(self, reason: str) -> None: ...


class Loop:
    """Runs what other threads post, drives its parts, and reports results."""

    def __init__(self, copier: HostCopier, block_tokens: int, timeout: float, who: str) -> None:
        self.copier, self.timeout, self.who = copier, timeout, who
        self._block_tokens = block_tokens
        self.parts: list[Part] = []
        self.counts = Counter[str]()
        # The links that this turn found with no free slot, and with no message.
        self.sending: list[_core.Link] = []
        self.receiving: list[_core.Link] = []
        # Notified when the loop crashes or ends.
        self.changed = threading.Condition()
        # Why the loop takes no more work, and the exception if that was one.
        self.stopped: str | None = None
        self.crash: Exception | None = None
        self._has_ended = False
        self._posted: deque[Callable[[], object]] = deque()
        self._batches: list[tuple[Event, Callable[[], None]]] = []
        self._bell, self._rings = HostMemory(PAGE), itertools.count(1)
        self._thread = threading.Thread(target=self._run, name="hetccl-kv", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, reason: str) -> None:
        """Ends all work, and returns once no copy is under way."""
        with self.changed:
            self.stopped = self.stopped or reason
            self.wake()
            # Unlike `join`, this frees the lock if a signal handler has interrupted its holder.
            self.changed.wait_for(lambda: self._has_ended)
        self._thread.join()

    def post(self, work: Callable[[], object]) -> bool:
        """Has the loop's thread call `work`. Returns False instead if the loop has stopped.

        It takes no lock, which a signal handler or a forked child could find held.
        """
        self._posted.append(work)
        if self.stopped:
            # The loop's last turn may have taken the work already.
            with suppress(ValueError):
                self._posted.remove(work)
                return False
        self.wake()
        return True

    def wake(self) -> None:
        _core.counter_set(self._bell.address, next(self._rings) % 2**32)

    def when_reached(self, event: Event | None, then: Callable[[], None]) -> None:
        """Calls `then` once a caller's stream has reached an event. The copies' stream never waits
        for one, since that would hold up other transfers behind the model's step."""
        if event is None:
            then()
        else:
            self._batches.append((event, then))

    def end(self, task: Task, stop: int, error: str | None = None) -> None:
        """Ends a task whose tokens are done up to `stop`. It must queue no further copy."""
        if not task.has_ended:
            task.has_ended, task.abort = True, None
            self.copier.after(partial(self._report, task, stop, error))

    def _report(self, task: Task, stop: int, error: str | None) -> None:
        tokens, bad = task.tokens, []
        stop = max(tokens.start, min(stop, tokens.stop))
        if task.writes:
            cells = cells_of(range(stop, tokens.stop), self._block_tokens)
            bad = task.blocks[cells.start : cells.stop].tolist()
        task.on_result(Result(task.transfer, range(tokens.start, stop), bad, error))

    def _run(self) -> None:
        try:
            with self.copier.running():
                try:
                    self._turn_until_stopped()
                except Exception as error:
                    self._note_crash(error)
                # These references would keep the memory of closed links mapped.
                self.sending, self.receiving = [], []
                self._run_posted()
                for part in self.parts:
                    part.close(str(self.stopped))
            self.copier.advance()
        except Exception as error:
            self._note_crash(error)
        finally:
            with self.changed:
                self._has_ended = True
                self.changed.notify_all()

    def _note_crash(self, error: Exception) -> None:
        log.exception("hetccl: %s has stopped", self.who)
        with self.changed:
            self.stopped, self.crash = f"{self.who} has stopped: {error!r}", self.crash or error
            self.changed.notify_all()

    def _turn_until_stopped(self) -> None:
        bell = ctypes.c_uint32.from_address(self._bell.address)
        moved_at = next_tick = 0.0
        while True:
            seen = bell.value
            if self.stopped:
                return
            self.sending, self.receiving = [], []
            has_moved = self._run_posted() | self._start_batches()
            for part in self.parts:
                has_moved |= part.advance()
            # This turn's requests have gone, so the upload takes place while peers answer them.
            self.copier.upload_tables()
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS
                for part in self.parts:
                    part.expire(now)
            if self.copier.advance() or has_moved:
                moved_at = now
                continue
            pause = _TICK_SECONDS
            if self._batches or self.copier.is_busy:
                pause = min(max(_LEAST_PAUSE, (now - moved_at) * _PAUSE_SHARE), _MOST_PAUSE)
            spin = moved_at + _SPIN_SECONDS - now
            _core.links_sleep(self._bell.address, seen, self.sending, self.receiving, spin, pause)

    def _run_posted(self) -> bool:
        for _ in range(count := len(self._posted)):
            try:
                work = self._posted.popleft()
            except IndexError:
                break  # The loop has stopped, and `post` has taken its work back.
            work()
        return bool(count)

    def _start_batches(self) -> bool:
        reached = [batch for batch in self._batches if batch[0].query()]
        for batch in reached:
            self._batches.remove(batch)
            batch[1]()
        return bool(reached)
