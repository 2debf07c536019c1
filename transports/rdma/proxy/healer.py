"""Keeps a started link alive: it listens to the lifeline, and runs the link's repairs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .blocks import STARTING
from .detour import Buffers, Detour
from .events import Clock, Events, Waits
from .failback import Failback
from .failover import Failover
from .flow import Flow
from .lifeline import Lifeline
from .messages import Message
from .rail import Rail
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
    # Has the rank log a warning.
    warn: Callable[[str], None]
    # Has the proxy's other links check their rails, if they use one of these NICs.
    warn_others: Callable[[set[str]], None]
    # Ends the link, whose peer has gone.
    end: Callable[[], None]


class Healer:
    """One link's lifeline, checks and returns, from the link's start until the rank closes it."""

    def __init__(
        self, order: Message, flow: Flow, rails: RailSet, buffers: Buffers, services: Services
    ) -> None:
        """`order["no_detour"]` says why messages may not go over TCP, or is "" if they may."""
        self._flow, self._rails, self._services = flow, rails, services
        (events, clock, scout), layout = services[:3], buffers.layout
        most_payload = max(layout.slot_bytes, layout.rx_offer - layout.tx_offer)
        self.lifeline = Lifeline(events, most_payload, self._on_frame, services.guarded)
        self._detour = Detour(rails.ports[0], buffers, flow, self.lifeline, order["no_detour"])
        self.failover = Failover(self.lifeline, flow, rails, self._detour, clock, self._on_move)
        self._failback = Failback(self.lifeline, flow, rails, clock, scout)
        # Whether the link has been started without a rail, and has yet to say so.
        self._is_bare = not rails.carrying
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
        self._flow.go_on(self._rails.carrying)
        # A rail may have failed since its test, and a link that has none needs a check.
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
        if not self._rails.carrying and self._detour.prepare() and not self.failover.is_running:
            self.failover.is_wanted = True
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
        elif not (self._has_left or self._detour.ban):
            self._detour.on_frame(frame, data)

    def _on_move(self, lost: Sequence[Rail], gained: Sequence[Rail]) -> None:
        """Tells the rank what a check has changed. The flow still has its earlier paths."""
        obstacle, has_no_rail = self._detour.obstacle, not self._rails.carrying
        if self._is_bare:
            self._is_bare = False
            self._record("failovers", "has found all of its rails down")
        elif lost:
            self._record("failovers", "has lost a rail", f": {lost[0].failure}")
            self._services.warn_others({rail.port["device"] for rail in lost})
        elif has_no_rail and not (obstacle or self._flow.rails):
            self._record("failovers", "has no rail")
        if has_no_rail and obstacle != self._detour.ban and not obstacle.endswith(STARTING):
            self._services.warn(
                f"{obstacle}, so links without an RDMA rail cannot go over TCP, and wait for a "
                "rail until the timeout; with HETCCL_IB_ROUTE=host they need no such process"
            )
        if gained:
            self._record("failbacks", f"has taken back the rail {gained[0].port['path']}")

    def _record(self, repair: str, event: str, cause: str = "") -> None:
        carrying, obstacle = [rail.index for rail in self._rails.carrying], self._detour.obstacle
        if carrying:
            now = f"uses {len(carrying)} of its {len(self._rails.ports)} RDMA rails"
        elif obstacle.endswith(STARTING):
            now = f"will go over TCP in a few seconds, as {obstacle}"
        elif obstacle:
            now = f"waits for a rail until the timeout, and avoids TCP because {obstacle}"
        else:
            now = "goes over TCP until a rail returns"
        self._services.record(repair, f"{event}, and {now}{cause}", carrying)
