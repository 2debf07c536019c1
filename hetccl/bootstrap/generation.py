"""Finds this start's own keys, in a store that may hold those of earlier ones.

No count of restarts will do, since torchrun's can differ between hosts. Instead each rank takes a
ticket as it arrives, and the first rank keeps showing the last ticket that it has seen. A rank
believes it only once that is its own or later, which no earlier first rank can have seen.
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

# A first rank that is starting shows a ticket well within this, and one pause.
_ANSWER_SECONDS = 0.4
# How long a first rank that has failed waits for the others: after a bad setting, and otherwise.
_SETTING_SECONDS, _FAULT_SECONDS = 5.0, 0.5
# A first rank may still be showing the attempt that a rank of this process has only just left.
_left: set[tuple[str, int]] = set()


class Generation(NamedTuple):
    name: str
    secret: str
    store: Store


@contextmanager
def generation(
    given: Store, ranks: Sequence[int], rank: int, timeout: float
) -> Iterator[Generation]:
    """Ranks can join it until the first rank leaves this block."""
    store = PrefixStore(f"hetccl/{name_of(ranks)}", given)
    done = threading.Event()
    with losing_the_store(store, rank, lambda: None):
        _check_methods(store, rank)
        # For ranks that come after their attempt has failed, and its first rank has gone.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        failed = f"failed/{restarts}/{store.add(f'starts/{restarts}/{rank}', 1)}"
        if rank == ranks[0]:
            name, secret = secrets.token_hex(6), secrets.token_hex(16)
            beacon = threading.Thread(
                target=_show, args=(store, name, secret, len(ranks), done), daemon=True
            )
            beacon.start()
        else:
            name, secret = _await_first_rank(store, failed, ranks, rank, timeout)
    _left.add((name, rank))
    try:
        yield Generation(name, secret, PrefixStore(name, store))
    except Exception as error:
        with suppress(DistError):
            # A rank that missed one start could take its timeout for that of the next.
            if not isinstance(error, CallTimeoutError):
                store.set(failed, json.dumps([time.time(), refusal_of(error, rank)]))
            store.add(f"{failed}/heard", 1)
            if rank == ranks[0] and store_host(store):
                _await_listeners(store, f"{failed}/heard", len(ranks), error, timeout)
        raise
    finally:
        done.set()
        if rank == ranks[0]:
            beacon.join()


def _check_methods(store: Store, rank: int) -> None:
    """Refuses a store written in Python that lacks a method, on every rank and before any waits."""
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


def _await_listeners(store: Store, heard: str, ranks: int, error: Exception, most: float) -> None:
    """Keeps the first rank, which may host the store, until the others have read why it failed."""
    patience = _SETTING_SECONDS if isinstance(error, ValueError) else _FAULT_SECONDS
    # A rank that is dead or absent will never read it.
    listeners = ranks - len(error.ranks if isinstance(error, HetcclError) else ())
    start = time.monotonic()
    while store.add(heard, 0) < listeners:
        if (waited := time.monotonic() - start) > min(patience, most):
            return
        time.sleep(pause(waited, ranks))


def _show(store: Store, name: str, secret: str, ranks: int, done: threading.Event) -> None:
    shown, since = None, time.monotonic()
    with suppress(DistError):
        while not done.wait(pause(time.monotonic() - since, ranks)):
            if (ticket := store.add("tickets", 0)) != shown:
                store.set("attempt", json.dumps([name, secret, ticket]))
                shown = ticket


def _read(store: Store, key: str) -> Any:
    return json.loads(store.get(key)) if store.check([key]) else None


def _birth() -> float:
    """When this process began, by the wall clock."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def _await_first_rank(
    store: Store, failed: str, ranks: Sequence[int], rank: int, timeout: float
) -> tuple[str, str]:
    first, ticket, start = ranks[0], store.add("tickets", 1), time.monotonic()
    while (waited := time.monotonic() - start) < timeout:
        name, secret, seen = _read(store, "attempt") or ("", "", -1)
        when, told = _read(store, failed) or (0, "")
        # A process that is younger than the failure belongs to a later start.
        refusal = json.loads(told) if told and when > _birth() else {}
        # Ranks that mend a bad setting and try again must keep in step.
        is_setting = refusal.get("error") == ValueError.__name__
        if seen >= ticket and (name, rank) not in _left and not is_setting:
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
