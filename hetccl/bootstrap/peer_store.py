"""A torch store that one of the ranks serves, over hetccl's own connections.

Once a job has met, its groups and their libraries use such stores instead of torch's. Each is
served by the first of the ranks that use it, so it depends on no other process or connection.
"""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from typing import Any

from torch.distributed import DistNetworkError, DistStoreError, Store

from ..common.failure import Failure
from ..errors import CallTimeoutError
from .connection import Connection, Message
from .door import Door
from .peer_info import Contact
from .store_server import ENDLESS_SECONDS, receive_value, send_value

# A request gets this long even after the group has failed, since it may bring a better cause.
_ANSWER_SECONDS = 0.4
# The longest that one request waits at the server. It holds the connection meanwhile.
_WAIT_SECONDS = 0.25


def _text(value: str | bytes) -> str:
    return (value.encode() if isinstance(value, str) else value).decode("latin-1")


class PeerStore(Store):
    """A client of the table `name` at the door `server`. It connects when it is first used.

    torch keeps only the C++ half of a store that is written in Python. So whoever passes this to
    torch must also keep a reference to it.
    """

    def __init__(
        self,
        door: Door,
        server: Contact,
        name: str,
        seconds: float,
        check_health: Callable[[], None] = lambda: None,
        server_rank: int | None = None,
    ) -> None:
        """`seconds` limits each request. `check_health` is called during waits, and may raise.

        Errors call the server `server_rank`, if its door has a rank from another job, or none.
        """
        super().__init__()
        self._door, self._dialed, self.name = door, server, name
        self.server = server if server_rank is None else replace(server, rank=server_rank)
        self._seconds, self._check_health = min(seconds, ENDLESS_SECONDS), check_health
        self._lock = threading.RLock()
        self._connection: Connection | None = None
        self._held = ExitStack()
        self._asked_at = 0.0
        # Why the server cannot be used any more, or "".
        self._lost = ""

    @property
    def is_lost(self) -> bool:
        return bool(self._lost)

    def served_by(self, server: Contact) -> PeerStore:
        """The store of the same name at another door. Only `check_health` ends its waits."""
        return PeerStore(self._door, server, self.name, ENDLESS_SECONDS, self._check_health)

    def hang_up(self) -> None:
        """Frees the connection and the server's thread. A later request connects again."""
        with self._lock:
            self._connection = None
            self._held.close()

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, _text(value))

    def append(self, key: str, value: str | bytes) -> None:
        self._ask("append", key, _text(value))

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, value))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        value: str = self._ask("compare_set", key, _text(expected), _text(desired))
        return value.encode("latin-1")

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete", key))

    def num_keys(self) -> int:
        return int(self._ask("count"))

    # The names under which torch's C++ looks for those two.
    deleteKey, getNumKeys = delete_key, num_keys

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._ask("check", keys))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return [value.encode("latin-1") for value in self._await("get", keys, self._seconds)]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._await("wait", keys, timeout.total_seconds() if timeout else self._seconds)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> PeerStore:
        """Returns this store, in which one thread's wait holds up other threads only briefly."""
        return self

    def _await(self, verb: str, keys: Sequence[str], seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while True:
            left = min(deadline - time.monotonic(), _WAIT_SECONDS)
            if (result := self._ask(verb, keys, left)) not in (None, False):
                return result
            self._check_health()
            if time.monotonic() > deadline:
                raise DistStoreError(
                    f"the keys {list(keys)[:4]} were not set within {seconds:g} s, in hetccl's "
                    f"store on {self.server.host}"
                )
            # Python's locks are not fair, so let another thread's request in.
            time.sleep(0.001)

    def _ask(self, *request: Any) -> Any:
        if self._door.is_own(self.server):
            reply = self._door.stores.apply(self.name, list(request))
        else:
            with self._lock:
                reply = self._ask_the_server(request)
        if "abandoned" in reply:
            raise DistNetworkError(reply["abandoned"])
        if "invalid" in reply:
            raise ValueError(f"the store cannot {request[0]} {request[1]!r}: {reply['invalid']}")
        return reply["result"]

    def _ask_the_server(self, request: Sequence[Any]) -> Message:
        if self._lost:
            raise DistNetworkError(self._lost)
        self._asked_at = time.monotonic()
        try:
            if not self._connection:
                hello = {"to": "store", "table": self.name}
                dialed = self._door.dial(self._dialed, self._seconds, self._check_if_slow, **hello)
                self._connection = self._held.enter_context(dialed)
            send_value(self._connection, request)
            reply: Message = receive_value(self._connection)
            return reply
        except BaseException as error:
            # The answer may still come, and would be taken for that of the next request.
            self.hang_up()
            if isinstance(error, Exception):
                self._lost = f"the store's server on {self.server.host} is lost: {error}"
            if isinstance(error, TimeoutError):
                raise self._timed_out() from None
            if isinstance(error, OSError) and error.errno != errno.EMFILE:
                raise DistNetworkError(self._lost) from None
            raise

    def _check_if_slow(self) -> None:
        if time.monotonic() - self._asked_at > _ANSWER_SECONDS:
            self._check_health()

    def _timed_out(self) -> Exception:
        first = self.server
        cause = (
            f"hetccl: ranks [{first.rank}] did not join the group within {self._seconds:g} s "
            f"({first}); it is frozen, or cannot be reached from {self._door.me.host}"
        )
        return Failure.of(CallTimeoutError, cause, [first.rank]).raised()
