"""Looks keys up in the store on a thread, so that slow storage cannot hold up vLLM's scheduler."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import Future, wait
from time import monotonic

from ..common.log import warn_once
from ..common.worker import Worker

# Most look-ups end this soon, and their requests then need not wait for another step.
_PROMPT_SECONDS = 0.001


class Lookups:
    """Calls `lookup` for one list of keys after another. Each call may take `timeout` seconds."""

    def __init__(self, lookup: Callable[[list[bytes]], int], timeout: float) -> None:
        self._lookup, self._timeout = lookup, timeout
        self._thread, self._busy_since = Worker("kv-lookup"), math.inf

    def start(self, keys: list[bytes]) -> Future[int]:
        found = Future[int]()

        def look_up() -> None:
            self._busy_since = monotonic()
            try:
                found.set_result(self._lookup(keys))
            except Exception as error:
                found.set_exception(error)
            self._busy_since = math.inf

        if not keys or self._is_stuck():
            found.set_result(0)
        else:
            was_idle = self._busy_since == math.inf
            self._thread.submit(look_up)
            wait([found], _PROMPT_SECONDS if was_idle else 0)
        return found

    def blocks(self, found: Future[int]) -> int | None:
        """How many blocks a look-up has found, or None if it is still under way."""
        if found.done():
            return found.result()
        return 0 if self._is_stuck() else None

    def _is_stuck(self) -> bool:
        if is_stuck := monotonic() - self._busy_since > self._timeout:
            warn_once(
                f"the store has not answered for {self._timeout:g} s, so prompts are computed"
            )
        return is_stuck
