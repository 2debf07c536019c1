"""Makes new queue pairs for a link's missing rails, and tests them while messages go on."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import suppress

from pyverbs.pyverbs_error import PyverbsError

from . import port_state
from .dialogue import Dialogue
from .events import Clock, Waits
from .failover import PATIENCE_TICKS
from .flow import PROBE, Flow
from .lifeline import Lifeline
from .messages import Message
from .rail import Rail
from .rail_set import RailSet
from .scout import Scout

# The pause between two tries for a rail. It is a tenth of the time for which the rail has been
# missing, within these bounds.
_LEAST_PAUSE_TICKS, _MOST_PAUSE_TICKS = 5, 300
# A rail that fails within this time of its return is left alone for twice as long as before.
_PROBATION_TICKS = 300


class Failback(Dialogue):
    """Puts rails that work again into `RailSet.returned`, from which a check takes them."""

    kind = "return"

    def __init__(
        self, lifeline: Lifeline, flow: Flow, rails: RailSet, clock: Clock, scout: Scout
    ) -> None:
        super().__init__(lifeline)
        self._flow, self._rails, self._clock, self._scout = flow, rails, clock, scout
        # By index: the ticks at which the rail was found missing, was last tried, and last
        # returned; and the least pause that its failures have earned it.
        self._missing_since: dict[int, int] = {}
        self._tried_at: dict[int, int] = {}
        self._returned_at: dict[int, int] = {}
        self._penalty: dict[int, int] = {}

    def _is_due(self) -> bool:
        return bool(self._due())

    def _due(self) -> list[int]:
        now, due = self._clock.ticks, []
        for index in self._rails.missing:
            if index not in self._missing_since:
                self._missing_since[index] = self._tried_at[index] = now
                relapsed = now < self._returned_at.get(index, -_PROBATION_TICKS) + _PROBATION_TICKS
                doubled = min(self._penalty.get(index, 0) * 2, _MOST_PAUSE_TICKS)
                self._penalty[index] = doubled * relapsed or 1
            pause = _LEAST_PAUSE_TICKS
            # A link that is standing still has nothing to lose.
            if self._flow.rails:
                pause = max(pause * self._penalty[index], (now - self._missing_since[index]) // 10)
            if now >= self._tried_at[index] + min(pause, _MOST_PAUSE_TICKS):
                due.append(index)
        return due

    def _run(self) -> Waits:
        rails, mine = self._rails, self._due()
        theirs = yield from self._exchange(rails=mine)
        wanted = sorted({*mine, *theirs["rails"]}.intersection(rails.missing))
        ports = {i: port for i in wanted if (port := port_state.as_it_is_now(rails.ports[i]))}
        theirs = yield from self._exchange(rails=list(ports))
        fresh = yield from self._open({i: ports[i] for i in theirs["rails"] if i in ports})
        theirs = yield from self._exchange(rails=[[rail.index, rail.address] for rail in fresh])
        addresses = dict(theirs["rails"])
        fresh = self._only(fresh, addresses)
        fresh = yield from self._together(fresh, lambda rail: rail.connect(addresses[rail.index]))
        # A packet for a queue pair that is not yet connected would be lost.
        fresh = yield from self._together(fresh, lambda rail: rail.mark(PROBE))
        yield from self._clock.until(
            lambda: all(rail.is_answered or rail.failure for rail in fresh), PATIENCE_TICKS
        )
        fresh = self._only(fresh, [rail.index for rail in fresh if rail.is_answered])
        fresh = yield from self._together(fresh, lambda rail: None)
        self._tried_at.update(dict.fromkeys(wanted, self._clock.ticks))
        for rail in fresh:
            self._missing_since.pop(rail.index, None)
            self._returned_at[rail.index] = self._clock.ticks
        rails.returned += fresh

    def _open(self, ports: dict[int, Message]) -> Generator[None, None, list[Rail]]:
        """Makes a rail on each of the ports that has a route to the peer."""
        found: dict[int, bool | None] = dict.fromkeys(ports)
        while unknown := [index for index in ports if found[index] is None]:
            found.update((index, self._scout.finds_route(ports[index])) for index in unknown)
            if None in found.values():
                yield
        fresh = []
        for index in filter(found.get, ports):
            with suppress(PyverbsError):
                fresh.append(self._rails.add(index, ports[index]))
        return fresh

    def _together(
        self, fresh: list[Rail], step: Callable[[Rail], None]
    ) -> Generator[None, None, list[Rail]]:
        """Takes a step on each rail, and keeps the rails on which it succeeds at both ends."""
        done = []
        for rail in fresh:
            with suppress(PyverbsError):
                step(rail)
                done.append(rail.index)
        theirs = yield from self._exchange(rails=done)
        return self._only(fresh, set(done).intersection(theirs["rails"]))

    def _only(self, fresh: list[Rail], indices: Iterable[int]) -> list[Rail]:
        kept = set(indices)
        for rail in fresh:
            if rail.index not in kept:
                self._rails.drop(rail)
        return [rail for rail in fresh if rail.index in kept]
