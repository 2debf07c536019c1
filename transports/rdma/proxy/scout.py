"""Finds out whether a RoCE port has a route to a peer, without blocking the proxy.

Connecting a queue pair blocks for a second if the peer's address does not resolve, and pyverbs
holds the GIL meanwhile. So a second proxy process, the *scout*, tries first. It runs only while a
rail is down.
"""

from __future__ import annotations

from . import messages
from .events import Clock, Events
from .helper import Helper
from .messages import Message

# How long an answer holds, and how long an idle scout is kept.
_FRESH_TICKS, _IDLE_TICKS = 5, 100

# Our GID and its index, and the peer's GID.
_Route = tuple[str, int, str]


class Scout(Helper):
    """The proxy's handle on its scout. All links share the answers."""

    def __init__(self, events: Events, clock: Clock) -> None:
        super().__init__(events, clock, _IDLE_TICKS)
        self.python = ""
        # The routes to try, of which the scout has been sent the first.
        self._asked: dict[_Route, Message] = {}
        # By route: whether it was found, and at which tick.
        self._answers: dict[_Route, tuple[bool, int]] = {}

    def finds_route(self, port: Message) -> bool | None:
        """Whether the port's peer can be addressed, or None until the scout has answered."""
        if port["infiniband"]:
            return True
        route = port["gid"], port["gid_index"], port["peer_gid"]
        found, tick = self._answers.get(route, (None, 0))
        if found is not None and self._clock.ticks <= tick + _FRESH_TICKS:
            return found
        if route not in self._asked:
            self._asked[route] = port
            if len(self._asked) == 1:
                self._ask()
        return None

    def on_tick(self) -> None:
        if not self._asked:
            super().on_tick()

    def _ask(self) -> None:
        try:
            if not self.is_running:
                self._spawn(messages.proxy_command(self.python))
        except OSError:
            return self._answer(False)
        port = next(iter(self._asked.values()))
        self._send({"verb": "route", "request": 1, "fds": 0, "port": port})

    def _on_reply(self, reply: Message | None) -> None:
        if self._asked and (reply is None or reply["request"]):
            self._answer(reply is not None and "error" not in reply)

    def _answer(self, found: bool) -> None:
        route, self._used_at = next(iter(self._asked)), self._clock.ticks
        del self._asked[route]
        self._answers[route] = found, self._used_at
        if self._asked:
            self._ask()
