"""A prefill rank's attempts that are under way, and the news that comes for each."""

from __future__ import annotations

import itertools

from ..bootstrap.connection import Message
from .attempt import Attempt
from .layout import Ids
from .peer import Peer
from .site import Site


class Dispatcher:
    def __init__(self, site: Site) -> None:
        self.site, self._numbers = site, itertools.count()
        self._attempts: dict[int, Attempt] = {}

    def __len__(self) -> int:
        return len(self._attempts)

    def begin(self, peer: Peer | None, ids: Ids, keys: list[str], hit: int, path: str) -> Attempt:
        attempt = Attempt(self.site, peer, next(self._numbers), ids, keys, hit)
        self._attempts[attempt.number] = attempt
        try:
            attempt.lose_peer(peer.lost if peer else None)
            attempt.start(path if hit else "prefill")
        except BaseException:
            self.end(attempt)
            raise
        return attempt

    def end(self, attempt: Attempt) -> None:
        if self._attempts.pop(attempt.number, None):
            attempt.close()

    def hear(self, peer: Peer, message: Message) -> None:
        if attempt := self._attempts.get(message["number"]):
            attempt.hear(message)
        else:
            peer.drop(message)

    def on_lost(self, peer: Peer) -> None:
        for attempt in list(self._attempts.values()):
            if attempt.peer is peer:
                attempt.lose_peer(peer.lost)

    def close(self) -> None:
        for attempt in list(self._attempts.values()):
            self.end(attempt)
