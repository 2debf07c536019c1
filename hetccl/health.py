"""A group's failure: the first cause is kept, every wait ends, and every later call raises it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from . import _core
from .card import Card
from .errors import CallTimeoutError, HetcclError, MismatchError, PeerError

# A link only shows that something went wrong. The control tree gets this long to say what.
EXPLANATION_SECONDS = 1.0
# A cause may quote any exception, and must fit a control message.
_LONGEST_CAUSE = 2000


class Health:
    def __init__(
        self,
        cards: Sequence[Card],
        me: Card,
        timeout: float,
        tell_peers: Callable[[type[HetcclError], str], None],
    ) -> None:
        self.me, self.timeout = me, timeout
        self.guard = _core.guard_new(timeout)
        self.cards = {card.rank: card for card in cards}
        # World ranks that have left in good order, and how many messages each sent to this one.
        self.left: dict[int, int] = {}
        self.last_call: Callable[[], str] = lambda: ""
        self._tell_peers = tell_peers
        self._lock = threading.Lock()
        self._failure: tuple[type[HetcclError], str] | None = None
        self._explained = threading.Event()
        self._suspected_at: float | None = None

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

    def fail(self, kind: type[HetcclError], cause: str, tell_peers: bool = True) -> None:
        with self._lock:
            if self._failure:
                return
            cause = cause[:_LONGEST_CAUSE]
            self._failure = kind, cause
        _core.guard_fail(self.guard)
        if tell_peers:
            self._tell_peers(kind, cause)
        self._explained.set()

    def fail_unless_explained(self, kind: type[HetcclError], cause: str) -> HetcclError:
        """For a symptom, such as a refused connection, whose cause may be on its way."""
        self._explained.wait(EXPLANATION_SECONDS)
        self.fail(kind, cause)
        return self.error()

    def hears_that_it_left(self, rank: int) -> bool:
        deadline = time.monotonic() + EXPLANATION_SECONDS
        while rank not in self.left and time.monotonic() < deadline:
            if self._explained.wait(0.02):
                break
        return rank in self.left

    def fail_on(self, error: BaseException, doing: str) -> None:
        """For an exception that leaves a call half done."""
        self.fail(HetcclError, f"{self.me} stopped while {doing}: {error!r}")

    def fail_on_device(self, error: Exception) -> None:
        self.fail_on(error, "waiting for its device")

    def error(self) -> HetcclError:
        """The failure, which the guard must already hold."""
        while not self._failure:
            self.settle()
            self._explained.wait(0.02)
        return self.local_error(*self._failure)

    def local_error(self, kind: type[HetcclError], cause: str) -> HetcclError:
        return kind(f"hetccl rank {self.me.rank}{self.last_call()}: {cause}")

    def settle(self) -> None:
        """Puts a failure that the core found into words, once no better ones are likely to come."""
        found = _core.guard_failure(self.guard)
        if self._failure or not found:
            return
        cause, rank = found
        peer = self.cards.get(rank, "its peers")
        self._suspected_at = self._suspected_at or time.monotonic()
        waited = time.monotonic() - self._suspected_at
        if cause == _core.TIMED_OUT:
            self.time_out(f"{peer}")
        elif cause == _core.MISMATCH and waited > EXPLANATION_SECONDS:
            self.fail(MismatchError, f"{self.me} and {peer} disagree on a call or its split sizes")
        # Longer, so that the peer can first give up on its own explanation and pass on its words.
        elif waited > 1.5 * EXPLANATION_SECONDS:
            self.fail(PeerError, f"{self.me} lost its link to {peer}")

    def time_out(self, awaited: str, seconds: float | None = None) -> None:
        self.fail(
            CallTimeoutError,
            f"{self.me} waited {seconds or self.timeout:g} s for {awaited}; check that every rank "
            "makes the call, or raise the timeout to allow for slow ones",
        )
