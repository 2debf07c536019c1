"""Moves a link's messages to the rails that work, so that each message is delivered once.

The two proxies run a *check* when a queue pair fails, when an acknowledgement is late, when a rail
has returned, and when the detour of a link without rails opens or closes. Each does the same:

1. It stops posting, and sends a *fence* on each rail. A fence is a marker: once it is acknowledged
   or has arrived, so has everything before it on that rail.
2. It tells the peer which fences were acknowledged, and how many messages were. From then on it
   frees no slot. The rails that answered at both ends are kept.
3. It waits for the peer's fences, and destroys the other rails' queue pairs. No earlier write can
   now land here, however late its packets come. Only then does it count what it has received.
4. It sends again from the peer's count. So it never repeats a message that the peer's rank has been
   given, whose slot or tensor may be in use for something else.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from pyverbs.pyverbs_error import PyverbsError

from . import port_state
from .detour import Detour
from .dialogue import Dialogue
from .events import Clock, Waits
from .flow import FENCE, Flow
from .lifeline import Lifeline
from .messages import VerbsError
from .rail import Rail
from .rail_set import RailSet

# How late an acknowledgement is before a check begins. A check that finds every rail working costs
# only a few round trips.
_SUSPICION_TICKS = 5
# How long a fence may go unanswered while no stripe is acknowledged either.
PATIENCE_TICKS = 10
# A NIC may acknowledge a write just before it reports the write's arrival.
_REPORT_TICKS = 3
# How long the writes of a destroyed queue pair get to reach the device, when its NIC can no longer
# flush them. They take microseconds.
_SETTLE_SECONDS = 0.05


class Failover(Dialogue):
    """Runs a link's checks."""

    kind = "check"

    def __init__(
        self,
        lifeline: Lifeline,
        flow: Flow,
        rails: RailSet,
        detour: Detour,
        clock: Clock,
        on_move: Callable[[Sequence[Rail], Sequence[Rail]], None],
    ) -> None:
        """`on_move` is told of the rails that a check has lost, and of those that it has gained."""
        super().__init__(lifeline)
        self._flow, self._rails, self._clock, self._on_move = flow, rails, clock, on_move
        self._detour, self.is_wanted = detour, False
        # Why a NIC refused a work request, until a check has found the rail.
        self.refusal = ""
        self._patience = PATIENCE_TICKS
        self._awaited: tuple[str, int] | None = None
        self._awaited_since = 0
        self._moved_at_last_loss = -1
        # Destroyed rails whose last writes may still be on their way to the device.
        self._settling: list[Rail] = []

    @property
    def awaited(self) -> tuple[str, int] | None:
        """The completion that the link waits for, or None."""
        if any(rail.flushing for rail in self._rails.carrying):
            return "flush", self._flow.received
        return self._flow.awaited

    def on_tick(self) -> None:
        awaited, ticks = self.awaited, self._clock.ticks
        if awaited is None or awaited != self._awaited or self.is_running:
            self._awaited, self._awaited_since = awaited, ticks
        elif self._rails.carrying and ticks >= self._awaited_since + _SUSPICION_TICKS:
            self._awaited, self.is_wanted = None, True

    def wind_up(self, peer_sent: int) -> Waits:
        """Gets the last messages of a peer that has gone, even if a rail fails just then."""
        yield from self._clock.until(lambda: self._flow.received >= peer_sent, self._patience)
        if self._flow.received < peer_sent:
            yield from self._abandon(list(self._rails.open.values()))

    def _is_due(self) -> bool:
        rails = self._rails
        has_failure = any(rail.failure for rail in rails.carrying)
        return bool(self.is_wanted or self.refusal or rails.returned or has_failure)

    def _run(self) -> Waits:
        flow, rails, clock = self._flow, self._rails, self._clock
        before, tried = rails.carrying, [*rails.carrying, *rails.returned]
        refusal, self.refusal, self.is_wanted, rails.returned = self.refusal, "", False, []
        flow.halt()
        yield from self._fence(tried)

        theirs = yield from self._exchange(rails=_working(tried), sent=flow.freeze())
        _fail_others(tried, theirs["rails"])
        yield from clock.until(lambda: all(r.is_fenced or r.failure for r in tried), self._patience)
        for rail in tried:
            if (rail.flushing or not rail.is_fenced) and not rail.failure:
                rail.failure = f"nothing arrives on the rail {rail.port['path']}"
            rail.is_fenced = False
        kept = [rail for rail in tried if not rail.failure]
        yield from clock.until(lambda: flow.received >= theirs["sent"], _REPORT_TICKS)
        yield from self._abandon([rail for rail in tried if rail not in kept])
        if flow.received < theirs["sent"]:
            causes = "; ".join(rail.failure for rail in tried if rail.failure)
            raise VerbsError(f"a NIC acknowledged a message, and then lost it: {causes}")

        theirs = yield from self._exchange(
            rails=[rail.index for rail in kept],
            counts=flow.restart_receiving(),
            obstacle=self._detour.announce(),
        )
        last_resort = self._detour.agree(theirs["obstacle"])
        _fail_others(kept, theirs["rails"])
        rails.carrying = [rail for rail in kept if rail.index in theirs["rails"]]
        rails.carrying.sort(key=lambda rail: rail.index)
        for rail in set(kept) - set(rails.carrying):
            rails.drop(rail)
        if refusal and not any(rail.failure for rail in tried):
            raise VerbsError(refusal)
        lost = [rail for rail in before if rail not in rails.carrying]
        self._adapt_patience(bool(lost))
        self._on_move(lost, [rail for rail in rails.carrying if rail not in before])
        flow.rewind(*theirs["counts"])
        try:
            flow.go_on(rails.carrying or last_resort)
        except PyverbsError as error:
            self.refusal = f"the NIC refused a work request: {error}"

    def _fence(self, tried: Sequence[Rail]) -> Waits:
        """Sends the fences, and sets `failure` on each rail whose fence is not acknowledged."""
        for rail in tried:
            if not port_state.is_active(rail.port):
                rail.failure = f"the port of the rail {rail.port['path']} is down"
            try:
                if not rail.failure:
                    rail.mark(FENCE)
            except PyverbsError as error:
                rail.failure = f"the NIC refused a work request {rail.port['path']}: {error}"
        self._say(rails=_working(tried))

        def is_known() -> bool:
            if self.inbox:
                _fail_others(tried, self.inbox[0]["rails"])
            return all(rail.is_answered or rail.failure for rail in tried)

        # A slow rail gets more time for as long as stripes still get through.
        stripes, end = self._flow.stripes_in_flight, self._clock.ticks + self._patience
        while not is_known() and self._clock.ticks < end:
            yield
            if self._flow.stripes_in_flight < stripes:
                stripes, end = self._flow.stripes_in_flight, self._clock.ticks + self._patience
        _fail_others(tried, (yield from self._hear())["rails"])
        seconds = self._patience * self._clock.tick_seconds
        for rail in tried:
            if not (rail.is_answered or rail.failure):
                rail.failure = f"an RDMA write {rail.port['path']} got no answer in {seconds:g} s"

    def _abandon(self, rails: Sequence[Rail]) -> Waits:
        """Destroys rails, and counts the stripes that had arrived on them but were not flushed."""
        for rail in rails:
            self._rails.drop(rail)
        self._settling += [rail for rail in rails if rail.flushes]
        if self._settling:
            settled = time.monotonic() + _SETTLE_SECONDS
            while time.monotonic() < settled:
                yield
        while self._settling:
            for immediate in self._settling.pop().flushing:
                self._flow.on_arrived(immediate)

    def _adapt_patience(self, has_lost_a_rail: bool) -> None:
        """Doubles the patience while rails are lost before one message has got through.

        Otherwise a link would drop a very slow rail and take it back for ever.
        """
        moved = self._flow.sent + self._flow.received
        if moved != self._moved_at_last_loss:
            self._patience = PATIENCE_TICKS
        elif has_lost_a_rail and self._flow.awaited is not None:
            self._patience *= 2
        if has_lost_a_rail:
            self._moved_at_last_loss = moved


def _working(rails: Sequence[Rail]) -> list[int]:
    return [rail.index for rail in rails if not rail.failure]


def _fail_others(rails: Sequence[Rail], working_at_the_peer: Sequence[int]) -> None:
    for rail in rails:
        if not rail.failure and rail.index not in working_at_the_peer:
            rail.failure = f"the rail {rail.port['path']} has failed at its other end"
