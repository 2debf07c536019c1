"""A group's failure: the first cause is kept, every wait ends, and every later call raises it."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from .. import _core
from ..bootstrap.peer_info import PeerInfo
from ..common.failure import Failure
from ..common.latch import Latch
from ..common.log import warn_once
from ..errors import CallTimeoutError, HetcclError, MismatchError, PeerError

# A link only shows that something went wrong. The control tree gets this long to say what.
EXPLANATION_SECONDS = 1.0


class Observer(Protocol):
    def last_call(self) -> str:
        """A clause about this rank, or nothing."""

    def on_failure(self, failure: Failure, is_news: bool) -> None:
        """Before any caller hears of it. It is news unless a peer told of it."""

    def on_timeout(self, lead: str, suspects: Sequence[int]) -> None:
        """Finds out who is missing, and then fails the group. Must not block."""

    def on_mismatch(self) -> None:
        """Asks the peers for their side. Must not block."""


class Health:
    def __init__(
        self, peer_infos: Sequence[PeerInfo], me: PeerInfo, timeout: float, observer: Observer
    ) -> None:
        self.me, self.timeout = me, timeout
        self.guard = _core.guard_new(timeout)
        self.peer_infos = {info.rank: info for info in peer_infos}
        # World ranks that have left in good order, and how many messages each sent to this one.
        self.left: dict[int, int] = {}
        self.failure: Failure | None = None
        self._observer = observer
        self._lock = threading.RLock()
        self._explained = Latch()
        # What to say at `_due`, if nothing better has come by then.
        self._fallback: Failure | None = None
        self._due = math.inf
        # When to log the failure, unless a call has raised it by then.
        self._unheard_at = math.inf
        # How many threads are in a `wait(timeout)` that is longer than the group's timeout.
        self._long_waits = 0
        # Whether this is a forked child's copy of the group.
        self.is_inherited = False

    @property
    def failed(self) -> bool:
        return _core.guard_failure(self.guard) is not None

    def set_timeout(self, seconds: float) -> None:
        if seconds <= 0:
            raise ValueError(f"{self.me} was given a timeout of {seconds:g} s; make it positive")
        self.timeout = seconds
        self._apply_timeout()

    @property
    def timeout_in_force(self) -> float:
        """The timeout of the oldest unfinished collective: its own, or else the group's."""
        return _core.guard_timeout(self.guard)[1]

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """Suspends the group's timeout, for a caller that waits with a longer one."""
        try:
            self._apply_timeout(long_waits=1)
            yield
        finally:
            self._apply_timeout(long_waits=-1)

    def disown(self) -> None:
        """In a forked child: refuses every call from now on, and tells nobody."""
        self._lock, self._explained, self._unheard_at = threading.RLock(), Latch(True), math.inf
        cause = (
            f"process {os.getpid()} is a forked child of {self.me}, and cannot use its parent's "
            "group; make the call in the parent"
        )
        self.failure, self.is_inherited = Failure.of(HetcclError, cause, ()), True

    def check(self) -> None:
        if _core.guard_failure(self.guard):
            raise self.error()

    def fail(self, kind: type[HetcclError], cause: str, ranks: Iterable[int] = ()) -> None:
        self.accept(Failure.of(kind, cause, ranks), is_news=True)

    def accept(self, failure: Failure, is_news: bool) -> None:
        with self._lock:
            if self.failure:
                return
            # A rank that aborts, or ends with an exception, knows why.
            if (failure.error, failure.ranks, is_news) != ("PeerError", [self.me.rank], True):
                self._unheard_at = time.monotonic() + EXPLANATION_SECONDS
            self.failure = failure
        _core.guard_fail(self.guard)
        try:
            self._observer.on_failure(failure, is_news)
        finally:
            self._explained.set()

    def suspect(self, failure: Failure, seconds: float) -> bool:
        """Ends all waits now, but leaves time for a better cause. Returns whether it was first.

        Any cause outranks a lost link, which is only what a peer's failure looks like from here.
        """
        with self._lock:
            outranks = self._fallback and self._fallback.error == PeerError.__name__
            first = not self._fallback or bool(outranks and failure.error != PeerError.__name__)
            if first:
                self._fallback, self._due = failure, time.monotonic() + seconds
        _core.guard_fail(self.guard)
        return first and not self.failure

    def fail_unless_explained(self, cause: str, ranks: Iterable[int] = ()) -> HetcclError:
        """For a symptom, such as a refused connection, whose cause may be on its way."""
        self.suspect(Failure.of(PeerError, cause, ranks), EXPLANATION_SECONDS)
        return self.error()

    def hears_that_it_left(self, rank: int) -> bool:
        deadline = time.monotonic() + EXPLANATION_SECONDS
        while rank not in self.left and time.monotonic() < deadline:
            if self._explained.wait(0.02):
                break
        return rank in self.left

    def fail_here(self, what_happened: str) -> None:
        self.fail(PeerError, f"{self.me} {what_happened}", [self.me.rank])

    def fail_on(self, error: BaseException, doing: str) -> None:
        """For an exception that leaves a call half done."""
        self.fail(HetcclError, f"{self.me} stopped while {doing}: {error!r}", [self.me.rank])

    def fail_on_device(self, error: Exception) -> None:
        self.fail_on(error, "waiting for its device")

    def error(self) -> HetcclError:
        """The failure, which the guard must already hold."""
        while not self.failure:
            self.settle()
            self._explained.wait(0.02)
        # The caller may exit on it, so the peers are told and the dump is written first.
        self._explained.wait(EXPLANATION_SECONDS)
        self._unheard_at = math.inf
        return self.failure.raised(self._prefix())

    def log_if_unheard(self, by: float) -> None:
        """A program may make no further call, and would never learn that its last was wrong."""
        if self.failure and self._unheard_at < by:
            self._unheard_at, cause = math.inf, self.failure.cause
            warn_once(f"rank {self.me.rank} is in a group that has failed: {cause}")

    def local_error(
        self, kind: type[HetcclError], cause: str, ranks: Iterable[int] = ()
    ) -> HetcclError:
        return Failure.of(kind, cause, ranks).raised(self._prefix())

    def settle(self) -> None:
        """Puts a failure that the core found into words, once no better ones are likely to come."""
        found = _core.guard_failure(self.guard)
        if self.failure or not found:
            return
        if self._fallback:
            if time.monotonic() > self._due:
                self.accept(self._fallback, is_news=True)
            return
        cause, rank = found
        peer = self.peer_infos.get(rank)
        if cause == _core.TIMED_OUT:
            self.time_out(f"{peer or 'its peers'}")
        elif cause == _core.MISMATCH:
            self.mismatch(rank)
        else:
            lost = f"{self.me} lost its link to {peer or 'its peers'}"
            # Longer, so that the peer can first give up on its own explanation and pass that on.
            self.suspect(
                Failure.of(PeerError, lost, [rank] * bool(peer)), 1.5 * EXPLANATION_SECONDS
            )

    def mismatch(self, rank: int) -> None:
        cause = f"{self.me} and {self.peer_infos[rank]} disagree on a call or its split sizes"
        if self.suspect(
            Failure.of(MismatchError, cause, [self.me.rank, rank]), EXPLANATION_SECONDS
        ):
            self._observer.on_mismatch()

    def time_out(
        self, awaited: str, seconds: float | None = None, suspects: Sequence[int] = ()
    ) -> None:
        """`suspects` are at fault whatever collectives they have made."""
        seconds = seconds or self.timeout_in_force
        lead = f"{self.me} waited {seconds:g} s for {awaited}"
        if self.await_roll_call(lead):
            self._observer.on_timeout(lead, suspects)

    def await_roll_call(self, lead: str) -> bool:
        return self.suspect(Failure.of(CallTimeoutError, lead, ()), 8 * EXPLANATION_SECONDS)

    def _apply_timeout(self, long_waits: int = 0) -> None:
        with self._lock:
            self._long_waits += long_waits
            # The timeout that ran out stays, for the error's message.
            if not self.failed:
                _core.guard_set_timeout(self.guard, math.inf if self._long_waits else self.timeout)

    def _prefix(self) -> str:
        last_call = "" if self.is_inherited else self._observer.last_call()
        return f"hetccl rank {self.me.rank}{last_call}: "


class Deadline:
    """The end of a wait in Python that a collective depends on, such as one for a library.

    As in the core, the time starts again whenever the group finishes a collective.
    """

    def __init__(self, health: Health) -> None:
        self._guard, self._start = health.guard, time.monotonic()
        self._oldest_call = _core.guard_timeout(self._guard)[0]

    def has_passed(self) -> bool:
        oldest_call, seconds = _core.guard_timeout(self._guard)
        if oldest_call != self._oldest_call:
            self._oldest_call, self._start = oldest_call, time.monotonic()
        return time.monotonic() - self._start > seconds
