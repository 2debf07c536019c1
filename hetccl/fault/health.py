"""A group's health: whether it has failed, and why.

The first cause is kept. It ends every wait, and every later call raises it. A symptom, such as a
lost link, ends the waits at once but is reported only if no better cause arrives in time. A
PeerError ends the waits at once too, but is raised only after a ruling; see rulings.py.
"""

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
from . import rulings

# A lost link shows only that something went wrong. The control tree has this long to say what.
EXPLANATION_SECONDS = 1.0
# How long the control tree's thread may take to make a ruling that is due.
_RULING_SECONDS = 0.2


class Observer(Protocol):
    """What `Health` needs from the group's monitor, which talks to the other ranks."""

    def last_call(self) -> str:
        """A clause for an error message that names this rank's last collective, or "" if none."""

    def on_failure(self, failure: Failure, is_news: bool) -> None:
        """Called before any caller sees the failure. `is_news` is False if a peer reported it."""

    def on_timeout(self, lead: str, suspects: Sequence[int]) -> None:
        """Starts finding out which ranks are missing, to fail the group. Must not block."""

    def on_mismatch(self) -> None:
        """Asks the peers for their side of a call that does not match. Must not block."""


class Health:
    """One group's failure and timeout.

    The core's guard holds the flag that ends waits. This class holds the explanation, which may
    come a little later than the flag.
    """

    def __init__(
        self, peer_infos: Sequence[PeerInfo], me: PeerInfo, timeout: float, observer: Observer
    ) -> None:
        self.me, self.timeout = me, timeout
        self.guard = _core.guard_new(timeout)
        self.peer_infos = {info.rank: info for info in peer_infos}
        # For each world rank that has left in good order, how many messages it sent this rank.
        self.left: dict[int, int] = {}
        self.failure: Failure | None = None
        self._observer = observer
        self._lock = threading.RLock()
        self._explained = Latch()
        # A ruling may replace the failure until this is set. Callers wait for that until the time.
        self._is_final, self._final_at = Latch(), 0.0
        # The failure to report at time `_due`, if no better cause has come by then.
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
        """Makes a forked child's copy refuse every call, without telling the peers."""
        self._lock, self._explained, self._unheard_at = threading.RLock(), Latch(True), math.inf
        cause = (
            f"process {os.getpid()} is a forked child of {self.me}, and cannot use its parent's "
            "group; make the call in the parent"
        )
        self._is_final = Latch(True)
        self.failure, self.is_inherited = Failure.of(HetcclError, cause, ()), True

    def check(self) -> None:
        if _core.guard_failure(self.guard):
            raise self.error()

    def fail(self, kind: type[HetcclError], cause: str, ranks: Iterable[int] = ()) -> None:
        """Fails the group for a cause that this rank has found, and tells the peers."""
        self.accept(Failure.of(kind, cause, ranks), is_news=True)

    def accept(self, failure: Failure, is_news: bool, is_announced: bool = False) -> None:
        """Makes `failure` the group's, unless it has one. With `is_news`, tells the peers.

        `is_announced` says that it comes from a notice on which the control tree's root will rule.
        """
        with self._lock:
            if self.failure:
                return
            # Do not log a failure that this rank caused by aborting or by ending with an exception,
            # since the program already knows.
            if (failure.error, failure.ranks, is_news) != ("PeerError", [self.me.rank], True):
                self._unheard_at = time.monotonic() + EXPLANATION_SECONDS
            blames_peers = failure.error == "PeerError" and self.me.rank not in failure.ranks
            if blames_peers and (is_news or is_announced):
                self._final_at = time.monotonic() + rulings.PATIENCE_SECONDS + _RULING_SECONDS
            else:
                self._is_final.set()
            self.failure = failure
        _core.guard_fail(self.guard)
        try:
            self._observer.on_failure(failure, is_news)
        finally:
            self._explained.set()

    def take_ruling(self, failure: Failure) -> None:
        """Makes `failure` the group's, in place of one that was waiting for a ruling."""
        self.accept(failure, is_news=False)
        with self._lock:
            if not self._is_final.is_set:
                self.failure = failure
                self._is_final.set()

    def suspect(self, failure: Failure, seconds: float) -> bool:
        """Ends all waits now, but reports `failure` only if no better cause comes in `seconds`.

        Returns whether `failure` is now the leading suspicion. The first one leads, except that any
        other cause displaces a lost link, which is only how a peer's failure looks from here.
        """
        with self._lock:
            outranks = self._fallback and self._fallback.error == PeerError.__name__
            first = not self._fallback or bool(outranks and failure.error != PeerError.__name__)
            if first:
                self._fallback, self._due = failure, time.monotonic() + seconds
        _core.guard_fail(self.guard)
        return first and not self.failure

    def fail_unless_explained(self, cause: str, ranks: Iterable[int] = ()) -> HetcclError:
        """Fails the group on a symptom, such as a refused connection, and returns the error.

        It first waits briefly for the real cause, which may be on its way.
        """
        self.suspect(Failure.of(PeerError, cause, ranks), EXPLANATION_SECONDS)
        return self.error()

    def hears_that_it_left(self, rank: int) -> bool:
        """Whether a world rank has left in good order. Waits briefly for the notice."""
        deadline = time.monotonic() + EXPLANATION_SECONDS
        while rank not in self.left and time.monotonic() < deadline:
            if self._explained.wait(0.02):
                break
        return rank in self.left

    def fail_here(self, what_happened: str) -> None:
        """Fails the group, and blames this rank."""
        self.fail(PeerError, f"{self.me} {what_happened}", [self.me.rank])

    def fail_on(self, error: BaseException, doing: str) -> None:
        """Fails the group because an exception has left a call half done."""
        self.fail(HetcclError, f"{self.me} stopped while {doing}: {error!r}", [self.me.rank])

    def fail_on_device(self, error: Exception) -> None:
        self.fail_on(error, "waiting for its device")

    def error(self) -> HetcclError:
        """The error to raise, once its cause is known. The guard must already have failed."""
        while not self.failure:
            self.settle()
            self._explained.wait(0.02)
        # The caller may exit on this error, so first let the peers be told and the dump be written.
        self._explained.wait(EXPLANATION_SECONDS)
        if not self._is_final.wait(max(0.0, self._final_at - time.monotonic())):
            with self._lock:
                self._is_final.set()
        self._unheard_at = math.inf
        return self.failure.raised(self._prefix())

    def log_if_unheard(self, by: float) -> None:
        """Logs the failure if it is due by time `by` and no call has raised it.

        A program that makes no further call would otherwise never learn that its last one failed.
        """
        if self.failure and self._unheard_at < by:
            self._unheard_at, cause = math.inf, self.failure.cause
            warn_once(f"rank {self.me.rank} is in a group that has failed: {cause}")

    def local_error(
        self, kind: type[HetcclError], cause: str, ranks: Iterable[int] = ()
    ) -> HetcclError:
        """An error for one call only. The group does not fail."""
        return Failure.of(kind, cause, ranks).raised(self._prefix())

    def settle(self) -> None:
        """Takes one step towards explaining a failure that the guard holds. Call it repeatedly.

        It turns the core's cause into a suspicion, and accepts a suspicion whose time is up.
        """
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
        elif cause == _core.UNANNOUNCED:
            self.fail_here(
                "launched a graph with calls of hetccl's by some other way than "
                "torch.cuda.CUDAGraph.replay, so they were not made"
            )
        elif cause == _core.INTERRUPTED:
            self.fail_here(
                "was interrupted in a collective by an exception from a signal handler, such as "
                "Ctrl-C's KeyboardInterrupt"
            )
        else:
            lost = f"{self.me} lost its link to {peer or 'its peers'}"
            # Wait longer than the peer does, so that the peer can settle on its own explanation and
            # pass it on.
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
        """Times the group out, and starts a roll call to find the ranks at fault.

        `suspects` are ranks known to be holding this one up, whatever collectives they have made.
        """
        seconds = seconds or self.timeout_in_force
        lead = f"{self.me} waited {seconds:g} s for {awaited}"
        if self.await_roll_call(lead):
            self._observer.on_timeout(lead, suspects)

    def await_roll_call(self, lead: str) -> bool:
        """Ends all waits, and allows time for a roll call's verdict. Returns as `suspect` does."""
        return self.suspect(Failure.of(CallTimeoutError, lead, ()), 8 * EXPLANATION_SECONDS)

    def _apply_timeout(self, long_waits: int = 0) -> None:
        with self._lock:
            self._long_waits += long_waits
            # After a failure keep the timeout that ran out, since the error message quotes it.
            if not self.failed:
                _core.guard_set_timeout(self.guard, math.inf if self._long_waits else self.timeout)

    def _prefix(self) -> str:
        last_call = "" if self.is_inherited else self._observer.last_call()
        return f"hetccl rank {self.me.rank}{last_call}: "


class Deadline:
    """The timeout for a wait in Python that a collective depends on, such as for a library.

    As in the core, the clock restarts whenever the group finishes a collective.
    """

    def __init__(self, health: Health) -> None:
        self._guard, self._start = health.guard, time.monotonic()
        self._oldest_call = _core.guard_timeout(self._guard)[0]

    def has_passed(self) -> bool:
        oldest_call, seconds = _core.guard_timeout(self._guard)
        if oldest_call != self._oldest_call:
            self._oldest_call, self._start = oldest_call, time.monotonic()
        return time.monotonic() - self._start > seconds
