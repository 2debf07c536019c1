"""The control tree: one tree of connections over all of a job's processes. It needs no store.

Two kinds of message travel on it. A *notice*, such as a group's failure, floods the whole tree. A
*report* climbs towards the root. A rank that leaves says goodbye with an "exited" notice, so a
connection that ends without one means that the rank at its other end has died. Either way, that
rank's children find a new parent.
"""

from __future__ import annotations

import json
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ..bootstrap.address import has_gone
from ..bootstrap.connection import MAX_MESSAGE_BYTES, Connection, Message, encode, own, take_message
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import Contact
from ..common.log import log

FAN_OUT = 4
HOUSEKEEPING_SECONDS = 0.2
_REMEMBERED_NOTICES = 1 << 15
_REMEMBERED_GROUPS = 1024
_GOODBYE_SECONDS = 1.0
_HEAL_SECONDS = 10.0
_PROBE_DELAY_SECONDS = 0.2


class TreeObserver(Protocol):
    """Receives the tree's notices and reports, and keeps house every HOUSEKEEPING_SECONDS."""

    def on_notice(self, notice: Message) -> None: ...

    def on_report(self, report: Message) -> None: ...

    def keep_house(self) -> None: ...


@dataclass(eq=False)
class _Neighbour:
    """The connection to this rank's parent, or to one of its children."""

    rank: int
    host: str
    socket: socket.socket
    inbox: bytearray = field(default_factory=bytearray)
    outbox: bytearray = field(default_factory=bytearray)
    # By group: the number and signature of the last call that the neighbour reported making.
    progress: dict[str, tuple[int, str]] = field(default_factory=dict)
    # Whether any message has arrived. If the connection ends before that, the neighbour may have
    # been leaving just as we connected, so it is not reported dead.
    greeted: bool = False

    def flush(self) -> None:
        # A failed send is not taken for a death: only reading shows whether a goodbye came first.
        try:
            del self.outbox[: self.socket.send(self.outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.outbox.clear()

    def hang_up(self, deadline: float) -> None:
        self.socket.settimeout(max(0.0, deadline - time.monotonic()))
        self.socket.sendall(self.outbox, socket.MSG_NOSIGNAL)
        self.socket.shutdown(socket.SHUT_WR)

    def await_hang_up(self, deadline: float) -> None:
        """Reads until the neighbour closes its end.

        Closing with unread input would reset the connection, and our goodbye could be lost.
        """
        while (left := deadline - time.monotonic()) > 0:
            self.socket.settimeout(left)
            if not self.socket.recv(1 << 16):
                return


def neighbours_of(index: int, size: int) -> list[int]:
    """The parent, if any, and then the children of a position, in a tree that has lost no rank."""
    children = range(index * FAN_OUT + 1, min(size, (index + 1) * FAN_OUT + 1))
    return [*[(index - 1) // FAN_OUT] * bool(index), *children]


class Tree:
    """This process's node of the control tree, with the thread that serves its connections."""

    def __init__(self, me: Contact, listener: Listener, observer: TreeObserver) -> None:
        self._me, self._listener, self._observer = me, listener, observer
        self._everyone: Sequence[Contact] = ()
        self._lock = threading.RLock()
        self._neighbours: list[_Neighbour] = []
        self._parent: _Neighbour | None = None
        self.ever_joined: set[int] = set()
        # Recent notices, by their JSON. They stop repeats, and bring new neighbours up to date.
        self._notices: dict[str, Message] = {}
        self._gone: set[int] = set()
        self._closing = False
        self._healer: threading.Thread | None = None
        # A byte written to the second socket wakes the tree's thread from its poll.
        self._wake_reader, self._wake_writer = map(own, socket.socketpair())
        self._thread = threading.Thread(target=self._run, name="hetccl-control", daemon=True)

    def start(self) -> None:
        self._listener.handlers["tree"] = self._adopt
        self._thread.start()

    @property
    def has_parent(self) -> bool:
        return self._parent is not None

    def attach(self, parent: Contact, timeout: float) -> None:
        """Connects to `parent`, and becomes its child."""
        hello: Message = {"to": "tree", "rank": self._me.rank, "host": self._me.host}
        with self._listener.dial(parent, False, timeout, **hello) as connection:
            self._add(connection, parent.rank, parent.host, is_parent=True)

    def meet(self, everyone: Sequence[Contact]) -> None:
        """Takes every rank's address. The tree needs them in order to heal around a lost rank."""
        self._everyone = everyone

    def tell_neighbours(self, group: str, last_call: tuple[int, str]) -> None:
        """Tells the neighbours this rank's last call, so that they can report it if it freezes."""
        with self._lock:
            for neighbour in self._neighbours:
                if not neighbour.outbox:
                    self._send(neighbour, {"progress": [group, *last_call]})

    def heard_of(self, group: str) -> list[tuple[int, int, str]]:
        """The (rank, call number, signature) of each neighbour that has reported on the group."""
        with self._lock:
            return [(n.rank, *n.progress[group]) for n in self._neighbours if group in n.progress]

    def notices(self) -> list[Message]:
        with self._lock:
            return list(self._notices.values())

    def announce(self, notice: Message, origin: _Neighbour | None = None) -> None:
        """Floods a notice to the whole tree and to this rank's observer, unless it is a repeat."""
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
        self._observer.on_notice(notice)

    def report(self, report: Message) -> None:
        """Sends a report to the parent. The report is dropped if the parent has stopped reading."""
        with self._lock:
            if self._parent and len(self._parent.outbox) < MAX_MESSAGE_BYTES:
                self._send(self._parent, {"report": report})

    def close(self) -> None:
        """Says goodbye, and closes every connection."""
        self.announce({"type": "exited", "rank": self._me.rank})
        # Wait for a new parent, or the goodbye would not reach the rest of the tree.
        if self._healer and self._everyone:
            self._healer.join(_GOODBYE_SECONDS)
        with self._lock:
            self._closing = True
            self._wake_writer.send(b"\0")
        if self._thread.is_alive():
            self._thread.join()
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for step in (_Neighbour.hang_up, _Neighbour.await_hang_up):
            for neighbour in self._neighbours:
                with suppress(OSError):
                    step(neighbour, deadline)
        for neighbour in self._neighbours:
            neighbour.socket.close()
        self._neighbours.clear()
        self._parent = None
        self._wake_reader.close()
        self._wake_writer.close()

    def _send(self, neighbour: _Neighbour, message: Message) -> None:
        neighbour.outbox += encode(message)
        neighbour.flush()

    def _adopt(self, connection: Connection, hello: Message) -> None:
        self._add(connection, hello["rank"], hello["host"], is_parent=False)

    def _add(self, connection: Connection, rank: int, host: str, is_parent: bool) -> None:
        with self._lock:
            if self._closing:
                return
            neighbour = _Neighbour(rank, host, connection.twin())
            neighbour.socket.setblocking(False)
            self._neighbours.append(neighbour)
            self.ever_joined.add(rank)
            if is_parent:
                self._parent = neighbour
            # Replay the known notices. This rank may leave before all are sent, so the ones that
            # matter least, other ranks' goodbyes, go last.
            for notice in sorted(self._notices.values(), key=self._is_anothers_goodbye):
                neighbour.outbox += encode({"notice": notice})
            # The empty message is the greeting.
            self._send(neighbour, {})
            self._wake_writer.send(b"\0")

    def _is_anothers_goodbye(self, notice: Message) -> bool:
        return notice["type"] in ("left", "exited") and notice["rank"] != self._me.rank

    def _heal(self) -> None:
        """Finds a new parent: the nearest ancestor that is left, or else any earlier rank.

        A parent always comes earlier in the job than its child, so no loop can form.
        """
        # At the end of a job all ranks leave at about the same time. Waiting a moment saves them
        # from reconnecting.
        time.sleep(0.05)
        while not self._everyone:
            if self._closing:
                return
            time.sleep(0.05)
        own_index = [contact.rank for contact in self._everyone].index(self._me.rank)
        ancestors, index = [], own_index
        while index:
            index = (index - 1) // FAN_OUT
            ancestors.append(index)
        candidates = deque(dict.fromkeys([*ancestors, *range(own_index)]))
        while candidates and not self._closing:
            index = candidates.popleft()
            with suppress(OSError):
                try:
                    if self._everyone[index].rank not in self._gone:
                        return self.attach(self._everyone[index], _HEAL_SECONDS)
                except TimeoutError:
                    candidates.append(index)  # The rank may only be busy.

    def _probe_neighbours_of(self, dead: int) -> None:
        """Probes a dead rank's other neighbours, and theirs in turn if they are dead too.

        A rank that died together with all its neighbours has nobody else to report its death.
        """
        time.sleep(_PROBE_DELAY_SECONDS)
        everyone = self._everyone
        found = [index for index, contact in enumerate(everyone) if contact.rank == dead]
        for index in found:
            for near in neighbours_of(index, len(everyone)):
                other = everyone[near]
                if self._closing or near in found:
                    continue
                if has_gone(other.address, other.port, other.network):
                    found.append(near)
                    if other.rank not in self._gone:
                        self.announce({"type": "died", "rank": other.rank, "host": other.host})

    def _run(self) -> None:
        next_housekeeping = 0.0
        while not self._closing:
            poller = select.poll()
            poller.register(self._wake_reader, select.POLLIN)
            with self._lock:
                neighbours = {n.socket.fileno(): n for n in self._neighbours}
                for fd, neighbour in neighbours.items():
                    poller.register(fd, select.POLLIN | (select.POLLOUT if neighbour.outbox else 0))
            for fd, _ in poller.poll(max(0.0, next_housekeeping - time.monotonic()) * 1000):
                if fd in neighbours:
                    _despite_errors(partial(self._serve, neighbours[fd]))
                else:
                    self._wake_reader.recv(4096)
            if time.monotonic() >= next_housekeeping:
                _despite_errors(self._observer.keep_house)
                next_housekeeping = time.monotonic() + HOUSEKEEPING_SECONDS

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
        try:
            while (message := take_message(neighbour.inbox)) is not None:
                neighbour.greeted = True
                _despite_errors(partial(self._handle, message, neighbour))
        except ConnectionError:
            self._lose(neighbour)

    def _handle(self, message: Message, sender: _Neighbour) -> None:
        if "notice" in message:
            self.announce(message["notice"], sender)
        elif "report" in message:
            self._observer.on_report(message["report"])
        elif "progress" in message:
            group, number, signature = message["progress"]
            with self._lock:
                sender.progress.pop(group, None)
                sender.progress[group] = number, signature
                if len(sender.progress) > _REMEMBERED_GROUPS:
                    del sender.progress[next(iter(sender.progress))]

    def _lose(self, neighbour: _Neighbour) -> None:
        """Drops a neighbour whose connection has ended. Without a goodbye, that is a death."""
        with self._lock:
            self._neighbours.remove(neighbour)
            neighbour.socket.close()
            if neighbour is self._parent:
                self._parent = None
                healer = threading.Thread(target=self._heal, name="hetccl-heal", daemon=True)
                healer.start()
                self._healer = healer
        if neighbour.greeted and neighbour.rank not in self._gone:
            self.announce({"type": "died", "rank": neighbour.rank, "host": neighbour.host})
            probe = partial(self._probe_neighbours_of, neighbour.rank)
            threading.Thread(target=probe, name="hetccl-inquest", daemon=True).start()


def _despite_errors(work: Callable[[], None]) -> None:
    """Logs an error and carries on. If the tree's thread ended, no failure would be reported."""
    try:
        work()
    except Exception:
        log.exception("hetccl: the control thread met an error, and goes on")
