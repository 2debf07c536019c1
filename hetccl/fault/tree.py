"""The control tree: one tree of connections over all of a job's processes. It needs no store.

Two kinds of message travel on it. A *notice*, such as a group's failure, floods the whole tree. A
*report* climbs towards the root. The connections heal, so one ends only when a rank has gone. A
rank that leaves says goodbye with an "exited" notice, and one that went without that has died.
Either way, that rank's children find a new parent. The earliest rank that is left is the *root*.
"""

from __future__ import annotations

import json
import math
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ..bootstrap.address import refuses
from ..bootstrap.connection import MAX_MESSAGE_BYTES, Connection, Message, encode, own, take_message
from ..bootstrap.line_socket import HealingConnection, LineSocket
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import Contact
from ..common.log import log
from . import goodbyes
from .rulings import Docket
from .tripwires import Tripwires

FAN_OUT = 4
HOUSEKEEPING_SECONDS = 0.2
_REMEMBERED_NOTICES = 1 << 15
_REMEMBERED_GROUPS = 1024
_GOODBYE_SECONDS = 1.0
_HEAL_SECONDS = 10.0
_PROBE_DELAY_SECONDS, _PROBE_SECONDS = 0.2, 3.0
# Other ranks' goodbyes are passed to a neighbour at most this often, and packed together.
_GOODBYES_EVERY_SECONDS = 0.02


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
    socket: LineSocket
    inbox: bytearray = field(default_factory=bytearray)
    # The goodbyes that are yet to be passed on, and when that is next allowed.
    goodbyes: list[Message] = field(default_factory=list)
    goodbyes_due: float = 0.0
    # By group: the number and signature of the last call that the neighbour reported making.
    progress: dict[str, tuple[int, str]] = field(default_factory=dict)
    # Whether any message has arrived. If the connection ends before that, the neighbour may have
    # been leaving just as we connected, so it is not reported dead.
    greeted: bool = False

    def send(self, message: Message) -> None:
        # A failed send is not taken for a death: only reading shows whether a goodbye came first.
        with suppress(ConnectionError):
            self.socket.sendall(encode(message))

    def pass_on(self, notice: Message, may_wait: bool) -> None:
        """Sends a notice after all earlier ones. With `may_wait`, it only queues a goodbye."""
        if may_wait and goodbyes.is_goodbye(notice):
            return self.goodbyes.append(notice)
        self.send_goodbyes()
        self.send({"notice": notice})

    def send_goodbyes(self) -> None:
        if self.goodbyes:
            waiting, self.goodbyes = self.goodbyes, []
            self.goodbyes_due = time.monotonic() + _GOODBYES_EVERY_SECONDS
            for message in goodbyes.pack(waiting):
                self.send(message)


def neighbours_of(index: int, size: int) -> list[int]:
    """The parent, if any, and then the children of a position, in a tree that has lost no rank."""
    children = range(index * FAN_OUT + 1, min(size, (index + 1) * FAN_OUT + 1))
    return [*[(index - 1) // FAN_OUT] * bool(index), *children]


def seems_gone(other: Contact, listener: Listener) -> bool:
    """Whether a listener refuses one dial. That is quick, but alone is no proof of a death."""
    always_refuses = other.network in listener.mender.reach.refusing
    return not always_refuses and refuses(other.address, other.port, other.network)


def _ancestors_of(index: int) -> Iterator[int]:
    while index:
        index = (index - 1) // FAN_OUT
        yield index


class Tree:
    """This process's node of the control tree, with the thread that serves its connections."""

    def __init__(self, me: Contact, listener: Listener, observer: TreeObserver) -> None:
        self._me, self._listener, self._observer = me, listener, observer
        self._everyone: Sequence[Contact] = ()
        self._index_of: dict[int, int] = {}
        self._lock = threading.RLock()
        self._neighbours: list[_Neighbour] = []
        self._parent: _Neighbour | None = None
        self._tripwires = Tripwires(listener)
        self.ever_joined: set[int] = set()
        # Recent notices, by their JSON. They stop repeats, and bring new neighbours up to date.
        self._notices: dict[str, Message] = {}
        self._reach = listener.mender.reach
        self._gone = self._reach.gone
        self._probed: set[int] = set()
        self._docket, self._is_root = Docket(), False
        self._closing = False
        self._healer: threading.Thread | None = None
        # A byte written to the second socket wakes the tree's thread from its poll.
        self._wake_reader, self._wake_writer = map(own, socket.socketpair())
        self._wake_writer.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="hetccl-control", daemon=True)

    def start(self) -> None:
        self._listener.handlers.update(tree=self._adopt, probe=self._answer_probe)
        self._reach.announce_refusing = lambda name: self.announce(
            {"type": "refusing", "network": name}
        )
        self._thread.start()

    @property
    def has_parent(self) -> bool:
        return self._parent is not None

    def attach(self, parent: Contact, timeout: float) -> None:
        """Connects to `parent`, and becomes its child."""
        hello: Message = {"to": "tree", "rank": self._me.rank, "host": self._me.host}
        connection = self._listener.dial_tcp(parent, None, timeout, **hello)
        self._add(connection, parent.rank, parent.host, is_parent=True)

    def meet(self, everyone: Sequence[Contact]) -> None:
        """Takes every rank's address. The tree needs them in order to heal around a lost rank."""
        self._index_of = {contact.rank: index for index, contact in enumerate(everyone)}
        self._everyone = everyone
        if everyone[0].rank == self._me.rank:
            self._become_root()

    def ask_to_call_back(self, peer: Contact, request: Message) -> None:
        """Sends a request to the mender of a rank that this one cannot dial. It may be lost."""
        self._route({"call": request, "to": peer.rank}, None)

    def tell_neighbours(self, group: str, last_call: tuple[int, str]) -> None:
        """Tells the neighbours this rank's last call, so that they can report it if it freezes."""
        with self._lock:
            for neighbour in self._neighbours:
                if not neighbour.socket.backlog:
                    neighbour.send({"progress": [group, *last_call]})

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
            elif notice["type"] == "refusing":
                self._reach.refusing.add(notice["network"])
            for neighbour in self._neighbours:
                if neighbour is not origin:
                    neighbour.pass_on(notice, may_wait=origin is not None)
            if self._docket.note(notice):
                self._wake()
        self._observer.on_notice(notice)

    def report(self, report: Message) -> None:
        """Sends a report to the parent. The report is dropped if the parent has stopped reading."""
        with self._lock:
            if self._parent and self._parent.socket.backlog < MAX_MESSAGE_BYTES:
                self._parent.send({"report": report})

    def close(self) -> None:
        """Says goodbye, and closes every connection."""
        if self._is_root:
            self._rule(by=math.inf)
        self.announce({"type": "exited", "rank": self._me.rank})
        # Wait for a new parent, or the goodbye would not reach the rest of the tree.
        if self._healer and self._everyone:
            self._healer.join(_GOODBYE_SECONDS)
        with self._lock:
            self._closing = True
        self._wake()
        if self._thread.is_alive():
            self._thread.join()
        for neighbour in self._neighbours:
            neighbour.send_goodbyes()
            neighbour.socket.close()
        self._neighbours.clear()
        self._tripwires.close()
        self._parent = None
        self._wake_reader.close()
        self._wake_writer.close()

    def _wake(self) -> None:
        with suppress(OSError):
            self._wake_writer.send(b"\0")

    def _adopt(self, connection: Connection, hello: Message) -> None:
        assert isinstance(connection, HealingConnection)
        connection.is_kept = True
        self._add(connection, hello["rank"], hello["host"], is_parent=False)

    def _add(self, connection: HealingConnection, rank: int, host: str, is_parent: bool) -> None:
        with self._lock:
            if self._closing:
                return connection.close()
            neighbour = _Neighbour(rank, host, connection.socket)
            self._neighbours.append(neighbour)
            self.ever_joined.add(rank)
            if is_parent:
                self._parent, self._is_root = neighbour, False
            neighbour.socket.listen(self._wake)
            for notice in self._notices.values():
                neighbour.pass_on(notice, may_wait=True)
            neighbour.send_goodbyes()
            # The empty message is the greeting.
            neighbour.send({})
        self._wake()
        self._tripwires.lay_beside(connection.line)

    def _route(self, message: Message, origin: _Neighbour | None) -> None:
        """Passes a message one step towards the rank that it is for."""
        if message["to"] == self._me.rank:
            return self._listener.mender.call_back(message["call"])
        if (index := self._index_of.get(message["to"])) is None:
            return
        above = {self._everyone[at].rank for at in (index, *_ancestors_of(index))}
        with self._lock:
            children = (each for each in self._neighbours if each is not self._parent)
            onward = next((each for each in children if each.rank in above), self._parent)
            if onward and onward is not origin and not onward.socket.backlog:
                onward.send(message)

    def _become_root(self) -> None:
        self._is_root = True
        self._wake()

    def _rule(self, by: float) -> float:
        """Announces the rulings that are due by a time. Returns when the next are due."""
        with self._lock:
            rulings = self._docket.rule() if self._docket.due(self._is_root) <= by else []
        for ruling in rulings:
            _despite_errors(partial(self.announce, ruling))
        with self._lock:
            return self._docket.due(self._is_root)

    def _heal(self, parent_has_exited: bool) -> None:
        """Finds a new parent: the nearest ancestor that is left, or else any earlier rank.

        A parent always comes earlier in the job than its child, so no loop can form.
        """
        # At the end of a job all ranks leave at about the same time. Waiting a moment saves them
        # from reconnecting.
        time.sleep(0.05 * parent_has_exited)
        while not self._everyone:
            if self._closing:
                return
            time.sleep(0.05)
        own_index = self._index_of[self._me.rank]
        candidates = deque(dict.fromkeys([*_ancestors_of(own_index), *range(own_index)]))
        # A dial takes over a second to be sure that a rank has gone, and a lost host takes many
        # ranks with it. So ranks that refuse are tried last, and are meanwhile taken for gone.
        refusing: deque[int] = deque()
        while not self._closing:
            if not candidates:
                self._become_root()
                if not refusing:
                    return
            queue = candidates or refusing
            other = self._everyone[index := queue.popleft()]
            if other.rank in self._gone:
                continue
            if queue is candidates and seems_gone(other, self._listener):
                refusing.append(index)
                continue
            with suppress(OSError):
                try:
                    return self.attach(other, _HEAL_SECONDS)
                except TimeoutError:
                    queue.append(index)  # The rank may only be busy.

    def _probe_neighbours_of(self, dead: int, notice: Message) -> None:
        """Probes a dead rank's other neighbours, each on a thread of its own.

        A rank that died together with all its neighbours has nobody else to report its death.
        And a live neighbour may be cut off from the tree until it has proved the death for itself,
        which can take over a second. So each probe brings the `notice` of the first death.
        """
        if dead not in self._index_of:
            return
        self._probed.add(dead)
        for near in neighbours_of(self._index_of[dead], len(self._everyone)):
            other = self._everyone[near]
            if other.rank not in self._probed and not self._closing:
                threading.Thread(target=self._probe, args=(other, notice), daemon=True).start()

    def _probe(self, other: Contact, notice: Message) -> None:
        try:
            self._listener.dial(other, False, _PROBE_SECONDS, to="probe", notice=notice).close()
        except ConnectionRefusedError:
            if other.rank not in self._gone and not self._closing:
                self.announce({"type": "died", "rank": other.rank, "host": other.host})
            self._probe_neighbours_of(other.rank, notice)
        except OSError:
            pass

    def _answer_probe(self, connection: Connection, hello: Message) -> None:
        # After this rank has left, a rank behind a cut may take others that have left for dead.
        if not self._closing:
            self.announce(hello["notice"])

    def _run(self) -> None:
        next_housekeeping = 0.0
        poller = select.poll()
        poller.register(self._wake_reader, select.POLLIN)
        while not self._closing:
            due = min(next_housekeeping, self._rule(time.monotonic()), self._send_due_goodbyes())
            if poller.poll(max(0.0, due - time.monotonic()) * 1000):
                self._wake_reader.recv(4096)
                for neighbour in self._neighbours.copy():
                    _despite_errors(partial(self._serve, neighbour))
            if time.monotonic() >= next_housekeeping:
                _despite_errors(self._observer.keep_house)
                next_housekeeping = time.monotonic() + HOUSEKEEPING_SECONDS

    def _send_due_goodbyes(self) -> float:
        """Returns the time at which more are due."""
        with self._lock:
            for neighbour in self._neighbours:
                if neighbour.goodbyes_due <= time.monotonic():
                    neighbour.send_goodbyes()
            return min((n.goodbyes_due for n in self._neighbours if n.goodbyes), default=math.inf)

    def _serve(self, neighbour: _Neighbour) -> None:
        is_last = neighbour.socket.is_exhausted
        neighbour.inbox += neighbour.socket.take()
        try:
            while (message := take_message(neighbour.inbox)) is not None:
                neighbour.greeted = True
                _despite_errors(partial(self._handle, message, neighbour))
        except ConnectionError:
            is_last = True
        if is_last:
            self._lose(neighbour)

    def _handle(self, message: Message, sender: _Neighbour) -> None:
        if "notice" in message:
            self.announce(message["notice"], sender)
        elif "goodbyes" in message:
            for notice in goodbyes.unpack(message):
                self.announce(notice, sender)
        elif "call" in message:
            self._route(message, sender)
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
                heal = partial(self._heal, parent_has_exited=neighbour.rank in self._gone)
                healer = threading.Thread(target=heal, name="hetccl-heal", daemon=True)
                healer.start()
                self._healer = healer
        if neighbour.greeted and neighbour.rank not in self._gone:
            notice = {"type": "died", "rank": neighbour.rank, "host": neighbour.host}
            self.announce(notice)
            probe = partial(self._probe_neighbours_of, neighbour.rank, notice)
            inquest = threading.Timer(_PROBE_DELAY_SECONDS, probe)
            inquest.name, inquest.daemon = "hetccl-inquest", True
            inquest.start()


def _despite_errors(work: Callable[[], None]) -> None:
    """Logs an error and carries on. If the tree's thread ended, no failure would be reported."""
    try:
        work()
    except Exception:
        log.exception("hetccl: the control thread met an error, and goes on")
