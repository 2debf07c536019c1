"""Exchanges values through a store: torch's when a job starts, and a rank's for each group.

A rank that fails during an exchange leaves a *refusal* in the store: its error, as JSON. The other
ranks raise that error, and do not wait for their timeout.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from torch.distributed import DistNetworkError, DistStoreError, PrefixStore, Store, TCPStore

from ..common.constants import SLICE_SECONDS
from ..common.failure import Failure
from ..errors import CallTimeoutError, HetcclError, PeerError
from .peer_store import PeerStore

_MOST_NAMED = 32
_POLLS_PER_SECOND = 4000
_EXPLANATION_SECONDS = 1.0
# Marks a ValueError that was read from the store. Its message already names the rank at fault.
_NAMES_ITS_RANK = "_names_its_rank"

# Runs `Rendezvous.exchange` once more, with its keys under the given name.
NextRound = Callable[[str, Callable[[], Any]], list[Any]]


def name_of(ranks: Sequence[int]) -> str:
    """A short name for a list of ranks, for use in the store's keys."""
    return hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:12]


def without_prefixes(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def store_host(store: Store) -> str | None:
    """The server's host, if the store has a server."""
    root = without_prefixes(store)
    if isinstance(root, PeerStore):
        return root.server.address
    return root.host if isinstance(root, TCPStore) else None


def pause(waited: float, ranks: int) -> float:
    """The seconds to sleep before polling the store again, after `waited` seconds of waiting.

    hetccl polls because neither a peer's death nor Ctrl-C could interrupt the store's own `wait`.
    """
    # In a larger job each rank polls less often, so that the load on the store stays the same.
    least = min(ranks / _POLLS_PER_SECOND, 1.0)
    return min(least + waited / 4, max(least, 0.25))


def refusal_of(error: BaseException, rank: int) -> str:
    """Encodes this rank's error as a refusal for the other ranks to raise."""
    if isinstance(error, ValueError) and hasattr(error, _NAMES_ITS_RANK):
        failure = Failure.of(ValueError, str(error), ())
    elif isinstance(error, HetcclError):
        failure = Failure.of(type(error), str(error), error.ranks)
    elif isinstance(error, ValueError):
        failure = Failure.of(ValueError, f"rank {rank}: {error}", [rank])
    else:
        failure = Failure.of(HetcclError, f"rank {rank} stopped at start-up: {error!r}", [rank])
    return json.dumps(failure._asdict())


def refused(message: dict[str, Any]) -> Exception:
    """The exception to raise for a refusal that was read from the store."""
    failure = Failure.read(message)
    if failure.error != ValueError.__name__:
        return failure.raised()
    error = ValueError(failure.cause)
    setattr(error, _NAMES_ITS_RANK, True)
    return error


@contextmanager
def losing_the_store(store: Store, rank: int, check: Callable[[], None]) -> Iterator[None]:
    """Turns the loss of the store into a PeerError, unless `check` raises a better error."""
    try:
        yield
    except DistNetworkError as error:
        root = without_prefixes(store)
        if isinstance(root, PeerStore) and not root.is_lost:
            # The server has abandoned the store, and has said why.
            raise PeerError(f"hetccl rank {rank}: {error}") from None
        # The store's host has probably failed, and the cause may be about to arrive.
        deadline = time.monotonic() + _EXPLANATION_SECONDS
        while time.monotonic() < deadline:
            check()
            time.sleep(0.02)
        if isinstance(root, PeerStore):
            cause = f"hetccl rank {rank} lost {root.server} while they made a group: {error}"
            raise Failure.of(PeerError, cause, [root.server.rank]).raised() from None
        raise PeerError(
            f"hetccl rank {rank} lost the store on {store_host(store)}. Its host, which is rank 0 "
            "unless a launcher holds it, has died or exited; it must outlive the job's start-up"
        ) from error


class Rendezvous:
    """An all-gather of JSON values over the store.

    The first rank collects all values under one key, so each other rank makes only a few requests.
    """

    def __init__(
        self,
        store: Store,
        ranks: Sequence[int],
        rank: int,
        timeout: float,
        check: Callable[[], None] = lambda: None,
        peer_infos: Mapping[int, object] | None = None,
    ) -> None:
        """`check` is called during waits, and may raise.

        `peer_infos` lets a timeout name the hosts.
        """
        self._peer_infos = peer_infos
        self._store, self._ranks, self._rank = store, ranks, rank
        self._timeout, self._check = timeout, check

    def exchange(self, prepare: Callable[[], Any]) -> list[Any]:
        """Returns every rank's result of `prepare()`. If it raises on any rank, all ranks raise."""
        with losing_the_store(self._store, self._rank, self._check):
            try:
                values = self._gather(prepare)
            except DistNetworkError:
                raise
            except BaseException as error:
                refusal = refusal_of(error, self._rank)
                with suppress(DistNetworkError):
                    # Keep the first refusal, since a later one is most likely its effect.
                    first = json.loads(self._store.compare_set("all", "", refusal))
                    if isinstance(first, dict) and first["error"] == ValueError.__name__:
                        self._let_all_read_the_refusal()
                    is_own = first == json.loads(refusal) and not isinstance(error, OSError)
                    if isinstance(first, dict) and isinstance(error, Exception) and not is_own:
                        raise refused(first) from error
                raise
            # The first rank may host the store, so it must not go on until all ranks have read.
            # It may end before it has answered this request, which the next call will notice.
            with suppress(DistNetworkError):
                self._store.set(f"read/{self._rank}", "")
            if self._rank == self._ranks[0]:
                self._wait([f"read/{rank}" for rank in self._ranks], unless=None)
            return values

    def read(self, key: str) -> Any:
        """Waits for a key, and returns its JSON value.

        `prepare` may use this to hear from other ranks.
        """
        self._wait([key])
        return json.loads(self._store.get(key))

    def _let_all_read_the_refusal(self) -> None:
        """Holds back a rank that serves the store, which may close when the rank raises."""
        if not isinstance(without_prefixes(self._store), PeerStore):
            return
        with suppress(DistNetworkError):
            self._store.set(f"refused/{self._rank}", "")
        if self._rank == self._ranks[0]:
            keys = [f"refused/{rank}" for rank in self._ranks]
            self._come_within(keys, min(self._timeout, _EXPLANATION_SECONDS))

    def _gather(self, prepare: Callable[[], Any]) -> list[Any]:
        self._store.set(str(self._rank), json.dumps(prepare()))
        if self._rank == self._ranks[0]:
            keys = [str(rank) for rank in self._ranks]
            self._wait(keys)
            values = b",".join(self._store.multi_get(keys)).decode()
            self._store.compare_set("all", "", f"[{values}]")
        self._wait(["all"], unless=None)
        return self._outcome()

    def _outcome(self) -> list[Any]:
        outcome: list[Any] | dict[str, Any] = json.loads(self._store.get("all"))
        if isinstance(outcome, dict):
            raise refused(outcome)
        return outcome

    def _wait(self, keys: list[str], unless: str | None = "all") -> None:
        """Waits for all `keys`, but raises as soon as the key `unless` holds a refusal."""
        start = time.monotonic()
        while not self._store.check(keys):
            if unless and self._store.check([unless]):
                self._outcome()
            self._check()
            waited = time.monotonic() - start
            if waited > self._timeout:
                raise self._timed_out()
            if self._come_within(keys, pause(waited, len(self._ranks))):
                return

    def _come_within(self, keys: list[str], seconds: float) -> bool:
        """Sleeps between two polls. Only a rank's store can end the sleep, and say that it did."""
        if not isinstance(without_prefixes(self._store), PeerStore):
            time.sleep(seconds)
            return False
        with suppress(DistStoreError):
            self._store.wait(keys, timedelta(seconds=max(seconds, SLICE_SECONDS)))
            return True
        return False

    def _timed_out(self) -> HetcclError:
        def without(*keys: str) -> list[int]:
            has = self._store.check
            return [rank for rank in self._ranks if not any(has([f"{k}{rank}"]) for k in keys)]

        # Blame the ranks that got least far. If all have written their values, then some froze
        # before reading the result, or the first rank froze before collecting it.
        absent = without("", "contact/") or without("")
        absent = absent or (without("read/") if self._store.check(["all"]) else [self._ranks[0]])
        named = absent[:_MOST_NAMED]
        peers = self._peer_infos
        where = f" ({', '.join(str(peers[rank]) for rank in named)})" if peers else ""
        cause = (
            f"hetccl rank {self._rank}: ranks {named} did not join the group within "
            f"{self._timeout:g} s{where}; every member must make the call that creates it"
        )
        return Failure.of(CallTimeoutError, cause, absent).raised()
