"""The serving side of the stores that run over hetccl's own connections."""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from .connection import MAX_MESSAGE_BYTES, Connection, Message, encode

# JSON's escapes can double a piece's length.
_PIECE = MAX_MESSAGE_BYTES // 4
# A member that comes late to a group that has failed must still find the reason.
_RETIRED_TABLES = 16
_LINGER_SECONDS = 0.5
_WRITES = "set", "append", "add", "compare_set"
# In effect, no timeout. A socket does not accept an infinite one.
ENDLESS_SECONDS = 1e6


def send_value(connection: Connection, value: Any) -> None:
    """Sends a JSON value of any length, such as the peer infos of a thousand ranks."""
    text, deadline = json.dumps(value), time.monotonic() + connection.timeout

    def check() -> None:
        connection.check()
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")

    for start in range(0, len(text), _PIECE):
        piece = {"piece": text[start : start + _PIECE], "is_last": start + _PIECE >= len(text)}
        # Unlike `send`, this waits for a reader that is slow.
        connection.write(encode(piece), check)


def receive_value(connection: Connection) -> Any:
    pieces = [connection.receive()]
    while not pieces[-1]["is_last"]:
        pieces.append(connection.receive())
    return json.loads("".join(each["piece"] for each in pieces))


@dataclass
class _Table:
    """One store's keys. Each character of a value stands for one byte."""

    values: dict[str, str] = field(default_factory=dict)
    # Why the store's users should give up, or "".
    abandoned: str = ""
    # An event for each missing key that a client is waiting for. A write wakes only those clients.
    awaited: dict[str, threading.Event] = field(default_factory=dict)

    def apply(self, request: list[Any]) -> Any:
        values = self.values
        match request:
            case ["set", key, value]:
                values[key] = value
            case ["append", key, value]:
                values[key] = values.get(key, "") + value
            case ["add", key, amount]:
                values[key] = str(int(values.get(key, "0")) + amount)
                return int(values[key])
            case ["compare_set", key, expected, desired]:
                if values.get(key, "") == expected:
                    values[key] = desired
                return values.get(key, expected)
            case ["delete", key]:
                return values.pop(key, None) is not None
            case ["count"]:
                return len(values)
            case ["check" | "wait", keys, *_]:
                return self.has(keys)
            case ["get", keys, _]:
                return [values[key] for key in keys] if self.has(keys) else None
        return None

    def has(self, keys: list[str]) -> bool:
        return all(key in self.values for key in keys)


class StoreServer:
    """The tables of keys that one process serves. A table is made when it is first used."""

    def __init__(self) -> None:
        self._tables: dict[str, _Table] = {}
        self._retired: deque[str] = deque()
        self._changed = threading.Condition()
        self._clients = 0
        self._is_closed = False

    def apply(self, name: str, request: list[Any]) -> Message:
        """Carries out a request. A "get" or "wait" says for how long to wait for its keys."""
        with self._changed:
            table = self._tables.setdefault(name, _Table())
        if request[0] in ("get", "wait"):
            self._await(table, *request[1:])
        with self._changed:
            if table.abandoned:
                return {"abandoned": table.abandoned}
            try:
                result = table.apply(request)
            except ValueError as error:
                return {"invalid": str(error)}
            if request[0] in _WRITES and (written := table.awaited.pop(request[1], None)):
                written.set()
            return {"result": result}

    def abandon(self, name: str, reason: str) -> None:
        """Makes every later request to a table fail, with the first reason given."""
        with self._changed:
            table = self._tables.setdefault(name, _Table())
            table.abandoned = table.abandoned or reason
            while table.awaited:
                table.awaited.popitem()[1].set()

    def retire(self, name: str) -> None:
        """Lets a table be freed, once several later ones have been retired too."""
        with self._changed:
            self._retired.append(name)
            if len(self._retired) > _RETIRED_TABLES:
                self._tables.pop(self._retired.popleft(), None)

    def serve(self, connection: Connection, hello: Message) -> None:
        """Answers one client until it hangs up. This is a handler of the listener's."""
        connection.timeout, connection.check = ENDLESS_SECONDS, self._refuse_if_closed
        with self._changed:
            self._clients += 1
        try:
            while True:
                request = receive_value(connection)
                self._refuse_if_closed()
                send_value(connection, self.apply(hello["table"], request))
        finally:
            with self._changed:
                self._clients -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Stops serving, after a short wait for clients that are about to read an outcome."""
        with self._changed:
            self._changed.wait_for(lambda: not self._clients, _LINGER_SECONDS)
            self._is_closed = True

    def _await(self, table: _Table, keys: list[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for key in keys:
            with self._changed:
                if key in table.values or table.abandoned:
                    continue
                written = table.awaited.setdefault(key, threading.Event())
            if not written.wait(deadline - time.monotonic()):
                return

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise ConnectionError("the store has closed")
