"""Keeps a started link alive: it listens to the lifeline, and runs the link's repairs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .detour import Detour
from .events import Clock, Events, Waits
from .failback import Failback
from .failover import Failover
from .flow import Flow
from .in_place import InPlace
from .lifeline import Lifeline
from .messages import Message
from .rail import Layout, Rail
from .rail_set import RailSet
from .scout import Scout


class Services(NamedTuple):
    """What the proxy's loop does for a link."""

    events: Events
    clock: Clock
    scout: Scout
    # Runs a function, and fails the link if that raises.
    guarded: Callable[[Callable[[], None]], None]
    # Tells the rank of a repair: its kind, what happened, and which rails now carry messages.
    record: Callable[[str, str, list[int]], None]
    # Has the proxy's other links check their rails, if they use one of these NICs.
    warn_others: Callable[[set[str]], None]
    # Ends the link, whose peer has gone.
    end: Callable[[], None]


class Healer:
    """One link's lifeline, checks and returns, from the link's start until the rank closes it."""

    def __init__(
        self,
        order: Message,
        flow: Flow,
        rails: RailSet,
        layout: Layout,
        in_place: InPlace,
        services: Services,
    ) -> None:
        """`order["no_detour"]` says why messages may not go over TCP, or is "" if they may."""
        self._flow, self._rails, self._services = flow, rails, services
        self._no_detour: str = order["no_detour"]
        events, clock, scout = services[:3]
        most_payload = max(layout.slot_bytes, layout.rx_offer - layout.tx_offer)
        self.lifeline = Lifeline(events, most_payload, self._on_frame, services.guarded)
        self.failover = Failover(self.lifeline, flow, rails, clock, self._on_move)
        self._failback = Failback(self.lifeline, rails, clock, scout, not self._no_detour)
        self._detour = Detour(rails.ports[0], layout, flow, in_place, self.lifeline)
        self.failover.last_resort = [] if self._no_detour else [self._detour]
        self.peer_has_gone = self._has_left = self._has_failed = False
        self._parting: Waits = iter(())

    @property
    def needs_clock(self) -> bool:
        return bool(
            self.failover.awaited
            or self._rails.missing
            or self.failover.is_running
            or self.failover.is_wanted
            or self._failback.is_running
            or self.peer_has_gone
        )

    @property
    def owes_a_farewell(self) -> bool:
        """Whether the peer may still need our farewell, which a broken socket would lose.

        On working rails, the peer learns what has arrived from its NICs.
        """
        has_rails = self._rails.carrying and not self.failover.is_running
        is_over = self.peer_has_gone or self._has_failed
        return not is_over and not (has_rails and self.lifeline.is_connected)

    def start(self) -> None:
        self._flow.go_on(self._rails.carrying or self.failover.last_resort)
        if not self._rails.carrying:
            self._record("failovers", "has found all of its rails down")
        # A rail may have failed since its test.
        self.advance()

    def on_tick(self) -> None:
        self.failover.on_tick()
        self.advance()

    def advance(self) -> None:
        if self._has_left:
            return
        if self.peer_has_gone:
            for _ in self._parting:
                return
            return self._services.end()
        # A return can make a check due.
        self._failback.advance()
        self.failover.advance()

    def on_hang_up(self) -> None:
        """Acts on the rank's word that the peer has closed the lifeline, or has died."""
        self._services.guarded(self.lifeline.read)
        self._services.guarded(self._on_peer_gone)

    def _on_peer_gone(self, sent: int = 0, received: int = 0) -> None:
        """A peer that leaves in good order gives its counts, since messages may be on their way."""
        if not self.peer_has_gone:
            self.peer_has_gone = True
            self._flow.stop()
            self._flow.confirm(received)
            self._parting = self.failover.wind_up(sent)
            self.advance()

    def leave(self, failed: bool) -> None:
        self._has_left, self._has_failed = True, failed
        sent, received = (0, 0) if failed else (self._flow.sent, self._flow.received)
        self.lifeline.send("farewell", sent=sent, received=received)

    def _on_frame(self, frame: Message, data: memoryview) -> None:
        dialogues = {each.kind: each for each in (self.failover, self._failback)}
        if frame["kind"] == "farewell":
            self._on_peer_gone(frame["sent"], frame["received"])
        elif dialogue := dialogues.get(frame["kind"]):
            dialogue.inbox.append(frame)
            self.advance()
        elif not (self._has_left or self._no_detour):
            self._detour.on_frame(frame, data)

    def _on_move(self, lost: Sequence[Rail], gained: Sequence[Rail]) -> None:
        if lost:
            self._record("failovers", "has lost a rail", f": {lost[0].failure}")
            self._services.warn_others({rail.port["device"] for rail in lost})
        if gained:
            self._record("failbacks", f"has taken back the rail {gained[0].port['path']}")

    def _record(self, repair: str, event: str, cause: str = "") -> None:
        carrying = [rail.index for rail in self._rails.carrying]
        if carrying:
            now = f"uses {len(carrying)} of its {len(self._rails.ports)} RDMA rails"
        elif self._no_detour:
            now = f"waits for a rail until the timeout, and avoids TCP because {self._no_detour}"
        else:
            now = "goes over TCP until a rail returns"
        self._services.record(repair, f"{event}, and {now}{cause}", carrying)
