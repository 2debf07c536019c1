"""One tree of connections over the job's processes. It needs no store.

A notice floods the whole tree. A report climbs towards the root. A connection that ends without a
goodbye means that the process at its other end died, and the tree heals around any that goes.
"""

from __future__ import annotations

import json
import select
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from ..card import Card
from .switchboard import Switchboard
from .wire import MAX_MESSAGE_BYTES, Message, Wire, encode, own, take_message

FAN_OUT = 4
TICK_SECONDS = 0.2
_REMEMBERED_NOTICES = 1 << 15
_GOODBYE_SECONDS = 1.0
_HEAL_SECONDS = 10.0


class Listener(Protocol):
    def on_notice(self, notice: Message) -> None: ...

    def on_report(self, report: Message) -> None: ...

    def on_tick(self) -> None: ...


@dataclass(eq=False)
class _Neighbour:
    rank: int
    socket: socket.socket
    inbox: bytearray = field(default_factory=bytearray)
    outbox: bytearray = field(default_factory=bytearray)
    # Until it has greeted, it may have been leaving as we connected.
    greeted: bool = False

    def flush(self) -> None:
        # Only reading tells whether a broken connection had a goodbye in it.
        try:
            del self.outbox[: self.socket.send(self.outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.outbox.clear()


class Tree:
    def __init__(
        self, cards: Sequence[Card], index: int, switchboard: Switchboard, listener: Listener
    ) -> None:
        self._cards, self._index, self._rank = cards, index, cards[index].rank
        self._switchboard, self._listener = switchboard, listener
        self._lock = threading.RLock()
        self._neighbours: list[_Neighbour] = []
        self._parent: _Neighbour | None = None
        self._notices: dict[str, Message] = {}
        self._gone: set[int] = set()
        self._closing = False
        self._healer: threading.Thread | None = None
        self._alarm, self._bell = map(own, socket.socketpair())
        self._thread = threading.Thread(target=self._run, name="hetccl-control", daemon=True)
        switchboard.handlers["tree"] = self._adopt

    def start(self, timeout: float) -> None:
        self._thread.start()
        if self._index:
            self._attach(self._cards[(self._index - 1) // FAN_OUT], timeout)

    def notices(self) -> list[Message]:
        with self._lock:
            return list(self._notices.values())

    def announce(self, notice: Message, origin: _Neighbour | None = None) -> None:
        key = json.dumps(notice, sort_keys=True)
        with self._lock:
            if key in self._notices:
                return
            self._notices[key] = notice
            if len(self._notices) > _REMEMBERED_NOTICES:
                del self._notices[next(iter(self._notices))]
            if notice["type"] in ("exited", "died"):
                self._gone.add(notice["rank"])
            for neighbour in self._neighbours:
                if neighbour is not origin:
                    self._send(neighbour, {"notice": notice})
        self._listener.on_notice(notice)

    def report(self, report: Message) -> None:
        """To the parent, unless that has stopped reading."""
        with self._lock:
            if self._parent and len(self._parent.outbox) < MAX_MESSAGE_BYTES:
                self._send(self._parent, {"report": report})

    def close(self) -> None:
        self.announce({"type": "exited", "rank": self._rank})
        # With no parent, the goodbye would not reach the rest of the tree.
        if self._healer:
            self._healer.join(_GOODBYE_SECONDS)
        with self._lock:
            self._closing = True
            self._bell.send(b"\0")
        if self._thread.is_alive():
            self._thread.join()
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for neighbour in self._neighbours:
            with neighbour.socket, suppress(OSError):
                neighbour.socket.settimeout(max(0.0, deadline - time.monotonic()))
                neighbour.socket.sendall(neighbour.outbox, socket.MSG_NOSIGNAL)
        self._neighbours.clear()
        self._parent = None
        self._alarm.close()
        self._bell.close()

    def _send(self, neighbour: _Neighbour, message: Message) -> None:
        neighbour.outbox += encode(message)
        neighbour.flush()

    def _attach(self, parent: Card, timeout: float) -> None:
        dial = self._switchboard.dial
        with dial(parent, False, timeout, lambda: None, to="tree", rank=self._rank) as wire:
            self._add(wire, parent.rank, is_parent=True)

    def _adopt(self, wire: Wire, hello: Message) -> None:
        self._add(wire, hello["rank"], is_parent=False)

    def _add(self, wire: Wire, rank: int, is_parent: bool) -> None:
        with self._lock:
            if self._closing:
                return
            neighbour = _Neighbour(rank, wire.twin())
            neighbour.socket.setblocking(False)
            self._neighbours.append(neighbour)
            if is_parent:
                self._parent = neighbour
            for notice in self._notices.values():
                neighbour.outbox += encode({"notice": notice})
            self._send(neighbour, {})
            self._bell.send(b"\0")

    def _heal(self) -> None:
        """Joins the nearest ancestor that is left, else any earlier rank; so no loop can form."""
        # At the end of a job all ranks leave at about the same time, and need not reconnect.
        time.sleep(0.05)
        ancestors, index = [], self._index
        while index:
            index = (index - 1) // FAN_OUT
            ancestors.append(index)
        for index in dict.fromkeys([*ancestors, *range(self._index)]):
            if self._closing:
                return
            if self._cards[index].rank not in self._gone:
                with suppress(OSError):
                    return self._attach(self._cards[index], _HEAL_SECONDS)

    def _run(self) -> None:
        next_tick = 0.0
        while not self._closing:
            poller = select.poll()
            poller.register(self._alarm, select.POLLIN)
            with self._lock:
                neighbours = {n.socket.fileno(): n for n in self._neighbours}
                for fd, neighbour in neighbours.items():
                    poller.register(fd, select.POLLIN | (select.POLLOUT if neighbour.outbox else 0))
            for fd, _ in poller.poll(max(0.0, next_tick - time.monotonic()) * 1000):
                if fd in neighbours:
                    self._serve(neighbours[fd])
                else:
                    self._alarm.recv(4096)
            if time.monotonic() >= next_tick:
                self._listener.on_tick()
                next_tick = time.monotonic() + TICK_SECONDS

    def _serve(self, neighbour: _Neighbour) -> None:
        with self._lock:
            neighbour.flush()
        try:
            data = neighbour.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            return self._lose(neighbour)
        neighbour.inbox += data
        while (message := take_message(neighbour.inbox)) is not None:
            neighbour.greeted = True
            if "notice" in message:
                self.announce(message["notice"], neighbour)
            elif "report" in message:
                self._listener.on_report(message["report"])

    def _lose(self, neighbour: _Neighbour) -> None:
        with self._lock:
            self._neighbours.remove(neighbour)
            neighbour.socket.close()
            if neighbour is self._parent:
                self._parent = None
                healer = threading.Thread(target=self._heal, name="hetccl-heal", daemon=True)
                healer.start()
                self._healer = healer
        if neighbour.greeted and neighbour.rank not in self._gone:
            self.announce({"type": "died", "rank": neighbour.rank})
