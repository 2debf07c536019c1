"""Tells this start of a job from earlier starts that used the same store.

When torchrun restarts a job, the store still holds the keys of the earlier starts. So each start,
or *generation*, keeps its keys under a random name that the first rank chooses. The other ranks
must learn the current name and not an old one. torchrun's count of restarts is no help, since it
can differ between hosts.

Instead, each rank takes a ticket from a number in the store that only grows. The first rank keeps
publishing the name together with the highest ticket that it has seen. A rank accepts a name only if
that ticket is its own or a later one, which no earlier generation can have seen.
"""

from __future__ import annotations

import json
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed import DistError, PrefixStore, Store

from ..common.failure import Failure
from ..errors import CallTimeoutError, HetcclError
from .rendezvous import (
    losing_the_store,
    name_of,
    pause,
    refusal_of,
    refused,
    store_host,
    without_prefixes,
)

# A live first rank answers a ticket well within this time plus one pause.
_ANSWER_SECONDS = 0.4
# How long a first rank that has failed waits for the others to read why: after a bad setting, and
# after any other error.
_SETTING_SECONDS, _FAULT_SECONDS = 5.0, 0.5
# The (generation, rank) pairs that this process has joined. A rank that starts again at once must
# not rejoin a generation that the first rank is still publishing.
_joined: set[tuple[str, int]] = set()


class Generation(NamedTuple):
    """One start of a job: its name, its secret, and its own part of the store."""

    name: str
    secret: str
    store: Store


@contextmanager
def generation(
    given: Store, ranks: Sequence[int], rank: int, timeout: float
) -> Iterator[Generation]:
    """Starts a new generation on the first rank, and joins it on the others.

    Ranks can join until the first rank leaves the `with` block. An error in the block is left in
    the store, so that ranks which arrive later raise it too.
    """
    store = PrefixStore(f"hetccl/{name_of(ranks)}", given)
    done = threading.Event()
    with losing_the_store(store, rank, lambda: None):
        _check_methods(store, rank)
        # The key under which a failure is left, for ranks that arrive after the generation has
        # failed and its first rank has gone.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        failed = f"failed/{restarts}/{store.add(f'starts/{restarts}/{rank}', 1)}"
        if rank == ranks[0]:
            name, secret = secrets.token_hex(6), secrets.token_hex(16)
            publisher = threading.Thread(
                target=_publish, args=(store, name, secret, len(ranks), done), daemon=True
            )
            publisher.start()
        else:
            name, secret = _await_first_rank(store, failed, ranks, rank, timeout)
    _joined.add((name, rank))
    try:
        yield Generation(name, secret, PrefixStore(name, store))
    except Exception as error:
        with suppress(DistError):
            # A timeout is not recorded, because the rank that missed this start could take it for
            # the failure of the next.
            if not isinstance(error, CallTimeoutError):
                store.set(failed, json.dumps([time.time(), refusal_of(error, rank)]))
            store.add(f"{failed}/heard", 1)
            if rank == ranks[0] and store_host(store):
                _await_readers(store, f"{failed}/heard", len(ranks), error, timeout)
        raise
    finally:
        done.set()
        if rank == ranks[0]:
            publisher.join()


def _check_methods(store: Store, rank: int) -> None:
    """Raises ValueError for a store, written in Python, that lacks a method hetccl needs.

    Every rank checks before it waits for any other, so none is left waiting.
    """
    probes: dict[str, Callable[[], object]] = {
        "check": lambda: store.check(["probe"]),
        "compare_set": lambda: store.compare_set("probe", "", "1"),
    }
    for method, probe in probes.items():
        try:
            probe()
        except DistError:
            raise
        except RuntimeError as error:
            raise ValueError(
                f"rank {rank}'s store, a {type(without_prefixes(store)).__name__}, has no "
                f"{method}(); hetccl needs set, get, add, check and compare_set"
            ) from error


def _await_readers(store: Store, heard: str, ranks: int, error: Exception, most: float) -> None:
    """Holds back the first rank, which may host the store, until the others have read its error."""
    patience = _SETTING_SECONDS if isinstance(error, ValueError) else _FAULT_SECONDS
    # The ranks that the error blames are dead or absent, and will never read it.
    readers = ranks - len(error.ranks if isinstance(error, HetcclError) else ())
    start = time.monotonic()
    while store.add(heard, 0) < readers:
        if (waited := time.monotonic() - start) > min(patience, most):
            return
        time.sleep(pause(waited, ranks))


def _publish(store: Store, name: str, secret: str, ranks: int, done: threading.Event) -> None:
    """Publishes the generation with the latest ticket, until `done`. It runs on the first rank."""
    published, since = None, time.monotonic()
    with suppress(DistError):
        while not done.wait(pause(time.monotonic() - since, ranks)):
            if (ticket := store.add("tickets", 0)) != published:
                store.set("attempt", json.dumps([name, secret, ticket]))
                published = ticket


def _read(store: Store, key: str) -> Any:
    return json.loads(store.get(key)) if store.check([key]) else None


def _process_start_time() -> float:
    """When this process began, by the wall clock."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def _await_first_rank(
    store: Store, failed: str, ranks: Sequence[int], rank: int, timeout: float
) -> tuple[str, str]:
    """Returns the current generation's name and secret, or raises the error that ended it."""
    first, ticket, start = ranks[0], store.add("tickets", 1), time.monotonic()
    while (waited := time.monotonic() - start) < timeout:
        name, secret, seen = _read(store, "attempt") or ("", "", -1)
        when, told = _read(store, failed) or (0, "")
        # A process that began after the failure belongs to a later start, and ignores it.
        refusal = json.loads(told) if told and when > _process_start_time() else {}
        # Every rank must raise a bad setting, even if it could join a newer generation. Ranks that
        # correct the setting and try again then all count the same number of starts.
        is_setting = refusal.get("error") == ValueError.__name__
        if seen >= ticket and (name, rank) not in _joined and not is_setting:
            return name, secret
        if is_setting or (refusal and waited > _ANSWER_SECONDS + pause(math.inf, len(ranks))):
            with suppress(DistError):
                store.add(f"{failed}/heard", 1)
            raise refused(refusal)
        time.sleep(pause(waited, len(ranks)))
    cause = (
        f"hetccl rank {rank}: ranks [{first}] did not join the group within {timeout:g} s; every "
        "member must make the call that creates it"
    )
    raise Failure.of(CallTimeoutError, cause, [first]).raised()
