"""Meeting through torch's store, which hetccl uses only while it makes a job or a group."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed import PrefixStore, Store

from ..errors import CallTimeoutError, HetcclError


def name_of(ranks: Sequence[int]) -> str:
    return hashlib.sha256(repr(list(ranks)).encode()).hexdigest()[:12]


def job_store(given: Store, ranks: Sequence[int], rank: int) -> Store:
    """Keys that no earlier job has used, and that all vendors and torch versions agree on."""
    # torch wraps the user's store in the group's name and a device type, and both can differ.
    for _ in range(2):
        given = getattr(given, "underlying_store", given)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"hetccl/{attempt}/{name_of(ranks)}"
    return PrefixStore(f"{prefix}/{given.add(f'{prefix}/starts/{rank}', 1)}", given)


def store_host(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return getattr(store, "host", None)


class Rendezvous:
    """An all-gather of JSON values. The first rank collects, so the others make few requests."""

    def __init__(
        self,
        store: Store,
        ranks: Sequence[int],
        rank: int,
        timeout: float,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._store, self._ranks, self._rank = store, ranks, rank
        self._timeout, self._check = timeout, check

    def exchange(self, prepare: Callable[[], Any]) -> list[Any]:
        """Every rank's `prepare()`. If one raises, so does every rank, and none is left waiting."""
        try:
            value = prepare()
        except Exception as error:
            invalid = isinstance(error, ValueError)
            refusal = json.dumps({"error": f"rank {self._rank}: {error}", "invalid": invalid})
            self._store.set("all", f"[{refusal}]")
            raise
        self._store.set(str(self._rank), json.dumps({"value": value}))
        leads = self._rank == self._ranks[0]
        if leads:
            keys = [str(rank) for rank in self._ranks]
            if self._wait(keys, unless="all"):
                self._store.set("all", f"[{b','.join(self._store.multi_get(keys)).decode()}]")
        self._wait(["all"])
        entries = json.loads(self._store.get("all"))
        if "error" in entries[0]:
            raise (ValueError if entries[0]["invalid"] else HetcclError)(entries[0]["error"])
        # The store may live in the first rank, so that one goes on only when all have read it.
        if self._store.add("readers", 1) == len(self._ranks):
            self._store.set("read", "")
        if leads:
            self._wait(["read"])
        return [entry["value"] for entry in entries]

    def _wait(self, keys: list[str], unless: str | None = None) -> bool:
        # The store's own wait could not be ended by a peer's death, nor by Ctrl-C.
        start = time.monotonic()
        while not self._store.check(keys):
            if unless and self._store.check([unless]):
                return False
            try:
                self._check()
            except HetcclError:
                # A rank that reads a refusal also fails the group, and the refusal says more.
                if not self._store.check([unless] if unless else keys):
                    raise
            waited = time.monotonic() - start
            if waited > self._timeout:
                absent = [rank for rank in self._ranks if not self._store.check([str(rank)])]
                raise CallTimeoutError(
                    f"hetccl rank {self._rank}: ranks {absent} did not join the group within "
                    f"{self._timeout:g} s; every member must make the call that creates it"
                )
            time.sleep(min(0.0005 + waited / 8, 0.5))
        return True
