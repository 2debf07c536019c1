"""The proxy's event loop, which serves the rank's requests and keeps every link moving."""

from __future__ import annotations

import json
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

import pyverbs
from pyverbs.pyverbs_error import PyverbsError

from hetccl import _core
from hetccl._core import relays_glance, relays_news

from . import messages
from .blocks import Block, DeviceBlock
from .copier import Copier
from .events import Clock, Events
from .healer import Healer, Services
from .helper import Helper
from .in_place import Segment
from .link import ProxyLink
from .messages import HOST, Message, VerbsError
from .precedence import Precedence
from .rail import Rail
from .rail_set import Completions
from .scout import Scout
from .trial import find_route, try_out
from .verbs import RAILS_A_NIC, Memory, Nic

# The longest that steady traffic can delay a request from the rank, or a peer's departure.
_POLLING_SECONDS = 0.002
_RANKS_DOORBELL_BYTES = 8


class Loop:
    """The whole proxy, on one thread. `control` is its socket to the rank."""

    def __init__(self, control: socket.socket) -> None:
        self._control, self._serving, self._spin_seconds = control, True, 0.0
        self._events = Events()
        self._clock, self._has_ticked = Clock(self._events, self._on_tick), False
        self._scout = Scout(self._events, self._clock)
        # By command, which names a device.
        self._copiers: dict[tuple[str, ...], Copier] = {}
        # The messages for which the rank's socket has had no room.
        self._untold: deque[bytes] = deque()
        self._nics: list[Nic] = []
        self._links: dict[int, ProxyLink] = {}
        self._segments: dict[int, Segment] = {}
        self._completions = Completions()
        self._on_completion = self._completions.handlers
        # By link number. A healer outlives its link, whose farewell may have to be sent again.
        self._healers: dict[int, Healer] = {}
        self._started: list[ProxyLink] = []
        self._relays = _core.relays_new(())
        self._precedence = Precedence([])
        self._doorbell = -1
        self._events.watch(control.fileno(), self._serve_request)

    @property
    def _helpers(self) -> list[Helper]:
        return [self._scout, *self._copiers.values()]

    def serve(self) -> None:
        """Greets the rank, and then runs until the rank closes the control socket."""
        where = {"pyverbs": pyverbs.__file__, "python": sys.implementation.cache_tag}
        self._tell({"request": 0, "result": {**where, "executable": sys.executable}})
        try:
            while self._serving:
                self._work()
                self._events.dispatch()
        finally:
            for link in list(self._links.values()):
                self._end(link, failed=True)
            for nic in self._nics:
                nic.close()
            for healer in self._healers.values():
                healer.lifeline.close()
            for helper in self._helpers:
                helper.close()
            self._clock.close()
            self._events.close()
            if self._doorbell >= 0:
                os.close(self._doorbell)

    def step(self) -> bool:
        """Handles new completions and moved counters once. Returns whether there were any."""
        moved = False
        for nic in self._nics:
            for completion, status, immediate in nic.poll():
                moved = True
                if status:
                    self._on_error(completion, status)
                elif handler := self._on_completion.get(completion):
                    try:
                        handler(immediate)
                    except (PyverbsError, VerbsError) as error:
                        if owner := self._completions.owner(completion):
                            self._refused(self._links[owner[0]], error, owner[1])
        started = self._started
        news = relays_glance(self._relays) if moved else relays_news(self._relays)
        for index, filled, read, failed in news:
            moved = True
            try:
                if failed:
                    self._end(started[index], failed=True)
                else:
                    started[index].flow.on_rank(filled, read)
            except (PyverbsError, VerbsError) as error:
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
            except (PyverbsError, VerbsError) as error:
                self._refused(next(each for each in self._started if each.flow is flow), error)
        return moved

    def _on_error(self, completion: int, status: int) -> None:
        # A queue can still hold completions for a rail that has been closed.
        if owner := self._completions.owner(completion):
            link = self._links[owner[0]]
            self._guarded(link, partial(link.on_error, owner[1], status))

    def _refused(self, link: ProxyLink, error: Exception, rail: Rail | None = None) -> None:
        if isinstance(error, VerbsError):
            self._fail(link, str(error))
        else:
            self._guarded(link, partial(link.on_refusal, error, rail))

    def _guarded(self, link: ProxyLink, function: Callable[[], None]) -> None:
        try:
            function()
        except (PyverbsError, VerbsError) as error:
            self._fail(link, str(error))

    def _warn_others(self, link: ProxyLink, devices: set[str]) -> None:
        """Has idle links find a failed rail now, so that a call does not stall on each in turn."""
        for other in self._started:
            shares_one = any(rail.port["device"] in devices for rail in other.rails.carrying)
            if other is not link and other.healer and shares_one:
                other.healer.failover.is_wanted = True

    def _work(self) -> None:
        """Polls for a short while or, if the links go idle first, sleeps until an event."""
        start = moved_at = now = time.monotonic()
        while now - start < _POLLING_SECONDS:
            moved = self.step()
            now = time.monotonic()
            if moved:
                moved_at = now
            elif now - moved_at >= self._spin_seconds:
                for nic in self._nics:
                    nic.arm()
                # A completion from before the queues were armed raises no event, so poll once more.
                if not self.step():
                    self._sleep()
                    self.step()
                return

    def _sleep(self) -> None:
        if self._has_ticked:
            self._has_ticked = False
            busy = (link.healer and link.healer.needs_clock for link in self._started)
            has_helper = any(helper.is_running for helper in self._helpers)
            self._clock.run(has_helper or bool(self._untold) or any(busy))
        _core.relays_sleep(self._relays, self._events.fd)
        self._clock.run(True)

    def _on_tick(self) -> None:
        self._has_ticked = True
        self._tell_what_fits()
        for helper in self._helpers:
            helper.on_tick()
        for link in self._started:
            assert link.healer
            if link.healer.needs_clock:
                self._guarded(link, link.healer.on_tick)

    def _tell(self, message: Message) -> None:
        """Never blocks, since the rank may hold the GIL while it waits for the links."""
        self._untold.append(json.dumps(message).encode())
        self._tell_what_fits()

    def _tell_what_fits(self) -> None:
        with suppress(ConnectionError, BlockingIOError):
            while self._untold:
                self._control.send(self._untold[0], socket.MSG_DONTWAIT)
                self._untold.popleft()

    def _block(self, order: Message) -> Block:
        """The memory of an order to open a link or register a segment, for the detour."""
        # Device memory has no export only if the link may not take the detour.
        if order["route"] == HOST or not (export := order["export"]):
            return Block()
        if (command := tuple(export["command"])) not in self._copiers:
            self._copiers[command] = Copier(self._events, self._clock, command)
        return DeviceBlock(self._copiers[command], export, order["start"])

    def _nic(self, name: str, rails: int) -> Nic:
        """An open handle on the NIC whose completion queue has room for `rails` more rails."""
        handles = [nic for nic in self._nics if nic.name == name]
        for nic in handles:
            if nic.rails + rails <= RAILS_A_NIC:
                return nic
        self._nics.append(nic := Nic(name, *handles[:1]))
        self._events.watch(nic.fd, nic.take_event)
        return nic

    def _healer(self, order: Message) -> Healer:
        if order["link"] not in self._healers:
            raise VerbsError("the link has been closed")
        return self._healers[order["link"]]

    def _fail(self, link: ProxyLink, cause: str) -> None:
        if not link.ended:
            self._tell({"link": link.number, "failure": cause})
            self._end(link, failed=True)

    def _end(self, link: ProxyLink, failed: bool) -> None:
        if self._links.pop(link.number, None):
            self._set_started([other for other in self._started if other is not link])
            link.end(failed)

    def _set_started(self, started: list[ProxyLink]) -> None:
        self._started = started
        self._relays = _core.relays_new(tuple(each.relay for each in started))
        self._precedence = Precedence(each.flow for each in started)

    def _serve_request(self) -> None:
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
            # The rank ends a lifeline that cannot go on, which would look like the peer's death.
            if order["verb"] == "resume" and (link := self._links.get(order["link"])):
                self._fail(link, str(error))
        finally:
            for fd in fds:
                os.close(fd)
        self._tell({"request": order["request"], **reply})

    # One method for each request that the rank can make; see `Proxy.request`.

    def _on_prepare(self, order: Message, fds: list[int]) -> None:
        if order["cores"]:
            os.sched_setaffinity(0, order["cores"])
        self._spin_seconds, self._doorbell = order["spin_seconds"], os.dup(fds[0])
        self._scout.python, self._clock.tick_seconds = order["python"], order["tick_seconds"]
        self._clock.run(False)
        self._events.watch(self._doorbell, partial(os.read, self._doorbell, _RANKS_DOORBELL_BYTES))

    def _on_try(self, order: Message, fds: list[int]) -> Message:
        with closing(Nic(order["port"]["device"])) as nic:
            device = Memory(order["start"], order["nbytes"], *fds) if "start" in order else None
            try_out(nic, order["port"], device)
            longest = nic.longest_write(order["port"]["number"])
            return {"longest_write": longest, "polls_natively": nic.polls_natively}

    def _on_route(self, order: Message, fds: list[int]) -> None:
        find_route(self._nic(order["port"]["device"], 0), order["port"])

    def _on_open(self, order: Message, fds: list[int]) -> list[Message]:
        nics = [self._nic(port["device"], len(order["ports"])) for port in order["ports"]]
        link = ProxyLink(order, fds, nics, self._segments, self._completions, self._block(order))
        self._links[link.number] = link
        return [rail.address for rail in link.rails.open.values()]

    def _on_connect(self, order: Message, fds: list[int]) -> list[str | None]:
        self._links[order["link"]].connect(order["addresses"], order["is_last_try"])
        return self._on_problems(order, fds)

    def _on_prove(self, order: Message, fds: list[int]) -> None:
        self._links[order["link"]].prove(order["rails"], order["is_flush"])

    def _on_problems(self, order: Message, fds: list[int]) -> list[str | None]:
        return self._links[order["link"]].problems()

    def _on_start(self, order: Message, fds: list[int]) -> None:
        link = self._links[order["link"]]

        def record(repair: str, text: str, rails: list[int]) -> None:
            self._tell({"link": link.number, "repair": repair, "text": text, "rails": rails})

        services = Services(
            self._events,
            self._clock,
            self._scout,
            partial(self._guarded, link),
            record,
            lambda text: self._tell({"warning": text}),
            partial(self._warn_others, link),
            partial(self._end, link, failed=False),
        )
        self._healers[link.number] = link.start(order, services)
        self._set_started([*self._started, link])
        self._guarded(link, self._healers[link.number].start)

    def _on_suspend(self, order: Message, fds: list[int]) -> int:
        return self._healer(order).lifeline.suspend()

    def _on_resume(self, order: Message, fds: list[int]) -> None:
        self._healer(order).lifeline.resume(fds[0], order["peer_received"])

    def _on_hang_up(self, order: Message, fds: list[int]) -> None:
        self._healer(order).on_hang_up()

    def _on_register(self, order: Message, fds: list[int]) -> None:
        nics = [self._nic(device, 0) for device in order["devices"]]
        self._segments[order["segment"]] = Segment(order, fds, nics, self._block(order))

    def _on_deregister(self, order: Message, fds: list[int]) -> None:
        self._segments.pop(order["segment"]).close()

    def _on_close(self, order: Message, fds: list[int]) -> bool:
        """Ends a link. Returns False if its lifeline is still needed, and the rank may wait."""
        if link := self._links.get(order["link"]):
            self._end(link, failed=False)
        if healer := self._healers.get(order["link"]):
            if healer.owes_a_farewell and order["may_wait"]:
                return False
            self._healers.pop(order["link"]).lifeline.close()
        return True
