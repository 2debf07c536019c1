"""A group's failure: the first cause is kept, every wait ends, and every later call raises it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Protocol

from . import _core
from .card import Card
from .errors import CallTimeoutError, HetcclError, MismatchError, PeerError
from .failure import Failure
from .log import warn_once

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
    def __init__(self, cards: Sequence[Card], me: Card, timeout: float, observer: Observer) -> None:
        self.me, self.timeout = me, timeout
        self.guard = _core.guard_new(timeout)
        self.cards = {card.rank: card for card in cards}
        # World ranks that have left in good order, and how many messages each sent to this one.
        self.left: dict[int, int] = {}
        self.failure: Failure | None = None
        self._observer = observer
        self._lock = threading.RLock()
        self._explained = threading.Event()
        # What to say at `_due`, if nothing better has come by then.
        self._fallback: Failure | None = None
        self._due = math.inf
        # When to log the failure, unless a call has raised it by then.
        self._unheard_at = math.inf

    @property
    def failed(self) -> bool:
        return _core.guard_failure(self.guard) is not None

    def set_timeout(self, seconds: float) -> None:
        if seconds <= 0:
            raise ValueError(f"{self.me} was given a timeout of {seconds:g} s; make it positive")
        self.timeout = seconds
        _core.guard_set_timeout(self.guard, seconds)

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
        peer = self.cards.get(rank)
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
        cause = f"{self.me} and {self.cards[rank]} disagree on a call or its split sizes"
        if self.suspect(
            Failure.of(MismatchError, cause, [self.me.rank, rank]), EXPLANATION_SECONDS
        ):
            self._observer.on_mismatch()

    def time_out(
        self, awaited: str, seconds: float | None = None, suspects: Sequence[int] = ()
    ) -> None:
        """`suspects` are at fault whatever collectives they have made."""
        lead = f"{self.me} waited {seconds or self.timeout:g} s for {awaited}"
        if self.await_roll_call(lead):
            self._observer.on_timeout(lead, suspects)

    def await_roll_call(self, lead: str) -> bool:
        return self.suspect(Failure.of(CallTimeoutError, lead, ()), 8 * EXPLANATION_SECONDS)

    def _prefix(self) -> str:
        return f"hetccl rank {self.me.rank}{self._observer.last_call()}: "
