"""The proxy's one thread: it takes the rank's orders, and keeps every link moving."""

from __future__ import annotations

import os
import select
import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

import pyverbs
from pyverbs.pyverbs_error import PyverbsError

from hetccl import _core

from . import messages
from .connection import Connection
from .flow import Handler
from .messages import Message, VerbsError
from .precedence import Precedence
from .rail import IDS_A_RAIL, Rail
from .trial import try_out
from .verbs import RAILS_A_NIC, Memory, Nic

_BATCH = 32
# How long traffic can keep an order or a hang-up waiting.
_SLICE_SECONDS = 0.002
_RANKS_DOORBELL_BYTES = 8


class Loop:
    def __init__(self, control: socket.socket) -> None:
        self._control, self._serving, self._spin_seconds = control, True, 0.0
        self._events = select.epoll()
        self._on_readable: dict[int, Callable[[], object]] = {}
        self._nics: list[Nic] = []
        self._connections: dict[int, Connection] = {}
        self._rails: dict[int, tuple[Connection, Rail]] = {}
        self._on_completion: dict[int, Handler] = {}
        # Those whose peer has gone, with messages that are still to be handed over.
        self._parting: set[Connection] = set()
        self._started: list[Connection] = []
        self._relays: tuple[_core.Relay, ...] = ()
        self._precedence = Precedence([])
        self._doorbell = -1
        self._watch(control.fileno(), self._obey)

    def serve(self) -> None:
        """Until the rank hangs up."""
        where = {"pyverbs": pyverbs.__file__, "python": sys.implementation.cache_tag}
        self._tell({"request": 0, "result": where})
        try:
            while self._serving:
                self._work()
                for fd, _ in self._events.poll(0):
                    if handler := self._on_readable.get(fd):
                        handler()
        finally:
            for connection in list(self._connections.values()):
                self._end(connection, failed=True)
            for nic in self._nics:
                nic.close()
            self._events.close()
            if self._doorbell >= 0:
                os.close(self._doorbell)

    def step(self) -> bool:
        """Acts on whatever has happened. Returns whether anything had."""
        moved = False
        for nic in self._nics:
            for completion in nic.poll(_BATCH)[1]:
                moved = True
                handler = self._on_completion.get(completion.wr_id)
                try:
                    if completion.status:
                        self._on_error(completion.wr_id, completion.status)
                    elif handler:
                        handler(completion.imm_data)
                except PyverbsError as error:
                    self._refused(self._owner(completion.wr_id)[0], error)
        if self._parting:
            for connection in [each for each in self._parting if each.exhausted]:
                self._end(connection, failed=False)
        started = self._started
        for index, filled, read, failed in _core.relays_news(self._relays):
            moved = True
            try:
                if failed:
                    self._end(started[index], failed=True)
                else:
                    started[index].flow.on_rank(filled, read)
            except PyverbsError as error:
                self._refused(started[index], error)
        if self._precedence.bulk:
            moved |= self._send_bulk()
        return moved

    def _send_bulk(self) -> bool:
        moved = False
        while flow := self._precedence.next_to_send():
            moved = True
            try:
                flow.post_one()
            except PyverbsError as error:
                self._refused(next(each for each in self._started if each.flow is flow), error)
        return moved

    def _owner(self, completion: int) -> tuple[Connection, Rail]:
        return self._rails[completion - completion % IDS_A_RAIL]

    def _on_error(self, completion: int, status: int) -> None:
        # A queue can still hold completions for a link that has ended.
        if completion in self._on_completion:
            connection, rail = self._owner(completion)
            if rail in connection.flow.rails:
                # A peer that has closed its queue pairs will have said so first.
                self._listen(connection)
            if cause := connection.on_error(rail, status):
                self._fail(connection, cause)

    def _refused(self, connection: Connection, error: Exception) -> None:
        self._fail(connection, f"the NIC refused a work request: {error}")

    def _work(self) -> None:
        """Returns after a slice of traffic, or after a sleep."""
        start = moved_at = now = time.monotonic()
        while now - start < _SLICE_SECONDS:
            moved = self.step()
            now = time.monotonic()
            if moved:
                moved_at = now
            elif now - moved_at >= self._spin_seconds:
                for nic in self._nics:
                    nic.arm()
                # What completed before the queues were armed wakes nobody.
                if not self.step():
                    _core.relays_sleep(self._relays, self._events.fileno())
                    self.step()
                return

    def _watch(self, fd: int, handler: Callable[[], object]) -> None:
        self._on_readable[fd] = handler
        self._events.register(fd, select.EPOLLIN)

    def _unwatch(self, fd: int) -> None:
        if self._on_readable.pop(fd, None):
            self._events.unregister(fd)

    def _tell(self, message: Message) -> None:
        with suppress(ConnectionError):
            messages.send(self._control, message)

    def _nic(self, name: str) -> Nic:
        for nic in self._nics:
            if nic.name == name and nic.rails + messages.MOST_RAILS <= RAILS_A_NIC:
                return nic
        self._nics.append(nic := Nic(name))
        self._watch(nic.fd, nic.take_event)
        return nic

    def _listen(self, connection: Connection) -> None:
        assert connection.lifeline
        connection.listen()
        if connection.exhausted:
            self._end(connection, failed=False)
        elif not connection.flow.peer_listens:
            self._parting.add(connection)
            self._unwatch(connection.lifeline.fileno())

    def _fail(self, connection: Connection, cause: str) -> None:
        if not connection.ended:
            self._tell({"link": connection.number, "failure": cause})
            self._end(connection, failed=True)

    def _end(self, connection: Connection, failed: bool) -> None:
        if self._connections.pop(connection.number, None):
            if connection.lifeline:
                self._unwatch(connection.lifeline.fileno())
            for rail in connection.rails:
                del self._rails[rail.first_id]
                for completion in range(rail.first_id, rail.first_id + IDS_A_RAIL):
                    del self._on_completion[completion]
            self._parting.discard(connection)
            self._set_started([other for other in self._started if other is not connection])
            connection.end(failed)

    def _set_started(self, started: list[Connection]) -> None:
        self._started, self._relays = started, tuple(each.relay for each in started)
        self._precedence = Precedence(each.flow for each in started)

    def _obey(self) -> None:
        order, fds = messages.receive(self._control)
        if order is None:
            self._serving = False
            return
        try:
            if len(fds) < order["fds"]:
                raise VerbsError("the RDMA proxy has no descriptors left; raise ulimit -n")
            reply = {"result": getattr(self, f"_on_{order['verb']}")(order, fds)}
        except (VerbsError, PyverbsError, OSError) as error:
            reply = {"error": str(error)}
        finally:
            for fd in fds:
                os.close(fd)
        self._tell({"request": order["request"], **reply})

    # The rank's orders.

    def _on_prepare(self, order: Message, fds: list[int]) -> None:
        self._spin_seconds, self._doorbell = order["spin_seconds"], os.dup(fds[0])
        self._watch(self._doorbell, partial(os.read, self._doorbell, _RANKS_DOORBELL_BYTES))

    def _on_try(self, order: Message, fds: list[int]) -> None:
        with closing(Nic(order["port"]["device"])) as nic:
            device = Memory(order["start"], order["nbytes"], *fds) if "start" in order else None
            try_out(nic, order["port"], device)

    def _on_open(self, order: Message, fds: list[int]) -> list[Message]:
        connection = Connection(order, fds, [self._nic(port["device"]) for port in order["ports"]])
        self._connections[connection.number] = connection
        for rail in connection.rails:
            self._rails[rail.first_id] = connection, rail
            self._on_completion.update(connection.handlers(rail))
        return [rail.address for rail in connection.rails]

    def _on_connect(self, order: Message, fds: list[int]) -> list[str | None]:
        self._connections[order["link"]].connect(order["addresses"])
        return self._on_problems(order, fds)

    def _on_prove(self, order: Message, fds: list[int]) -> None:
        self._connections[order["link"]].prove(order["rails"])

    def _on_problems(self, order: Message, fds: list[int]) -> list[str | None]:
        return self._connections[order["link"]].problems()

    def _on_start(self, order: Message, fds: list[int]) -> None:
        connection = self._connections[order["link"]]
        connection.start(order["rails"], fds[0])
        assert connection.lifeline
        self._watch(connection.lifeline.fileno(), partial(self._listen, connection))
        self._set_started([*self._started, connection])

    def _on_close(self, order: Message, fds: list[int]) -> None:
        if connection := self._connections.get(order["link"]):
            self._end(connection, failed=False)
