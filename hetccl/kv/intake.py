"""A decode rank's side: it reads for prefill ranks, and gathers each prompt's KV, unasked."""

from __future__ import annotations

import copy
import json
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..bootstrap.connection import Message
from .arena import Lease
from .errors import CacheMiss, NoRoomError
from .layout import Ids
from .peer import Peer
from .reader import Reading
from .scheduler import choose_path
from .site import Site


class Handover(NamedTuple):
    """A prompt that has been prefilled. Each layer has all its KV, on this rank's device."""

    tokens: list[int]
    layers: list[Tensor]
    note: Any
    source: int


@dataclass(eq=False)
class _Arrival:
    peer: Peer
    number: int
    ids: Ids
    lease: Lease
    # The tokens that are read here. The prefill rank sends the rest.
    own: int
    reading: Reading | None = None
    whole_layers: int = 0
    note: str | None = None


class Intake:
    def __init__(self, site: Site, peers: Sequence[Peer]) -> None:
        self._site, self._peers, self._changed = site, peers, threading.Condition()
        self._coming: dict[tuple[Peer, int], _Arrival] = {}
        self._ready: deque[_Arrival] = deque()

    def __len__(self) -> int:
        return len(self._coming) + len(self._ready)

    def accept(self, timeout: float | None) -> Handover | None:
        with self._changed:
            peers = self._peers
            if not self._changed.wait_for(
                lambda: self._ready or all(peer.lost for peer in peers), timeout
            ):
                return None
            if not self._ready:
                for peer in peers:
                    if peer.lost and not peer.has_left:
                        raise copy.copy(peer.lost)
                raise EOFError("every prefill rank has closed its connector")
            arrival = self._ready.popleft()
        try:
            device = self._site.ferry.device
            layers = [rows.to(device, copy=True) for rows in arrival.lease.layers]
        except BaseException:
            # The device may have room later.
            self._ready.appendleft(arrival)
            raise
        arrival.lease.close()
        note = json.loads(arrival.note or "null")
        return Handover(arrival.ids.tolist(), layers, note, arrival.peer.rank)

    def hear(self, peer: Peer, message: Message) -> None:
        kind, arrival = message["type"], self._coming.get((peer, message["number"]))
        if kind == "start":
            self._start(peer, message)
        elif arrival and kind == "want" and arrival.reading:
            self._site.reader.want(arrival.reading, message["layers"])
        elif arrival and kind == "close":
            self._forget(arrival)
        elif arrival and kind == "finish":
            with self._changed:
                arrival.note = message["note"]
                self._settle(arrival)
        elif arrival and kind == "layer":
            with self._changed:
                if arrival.lease.is_closed:
                    return peer.drop(message)
                arrived = arrival.lease.held_until(partial(self._on_layer, arrival))
            peer.take(message, arrival.lease.layers[message["layer"]][arrival.own :], None, arrived)
        else:
            peer.drop(message)

    def on_lost(self, peer: Peer) -> None:
        with self._changed:
            for arrival in [each for each in self._coming.values() if each.peer is peer]:
                self._forget(arrival)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            while self._ready:
                self._ready.pop().lease.close()

    def _start(self, peer: Peer, message: Message) -> None:
        site, number, path = self._site, message["number"], message["path"]
        ids = np.frombuffer(message["attached"], "<i8")
        try:
            lease = site.arena.lend(len(ids))
        except NoRoomError as error:
            return peer.tell("refused", number, cause=str(error))
        if path == "auto":
            path = choose_path(message["queue"], site.reader.queued_tokens)
        arrival = _Arrival(peer, number, ids, lease, message["hit"] if path == "decode" else 0)
        if arrival.own:
            send, fail = partial(self._send, arrival), partial(self._on_unread, arrival)
            arrival.reading = Reading(site.layout._keys(ids[: arrival.own]), lease, send, fail)
            site.reader.add(arrival.reading)
        with self._changed:
            self._coming[peer, number] = arrival
        peer.tell("started", number, path=path)
        if peer.lost:
            self._forget(arrival)

    def _send(self, arrival: _Arrival, layer: int) -> None:
        with self._changed:
            if not arrival.lease.is_closed:
                sent = arrival.lease.held_until(lambda error: None)
                rows = arrival.lease.layers[layer][: arrival.own]
                arrival.peer.ship(arrival.number, layer, rows, sent)

    def _on_unread(self, arrival: _Arrival, error: Exception) -> None:
        tokens = error.tokens if isinstance(error, CacheMiss) else 0
        cause = f"on {self._site.health.me}, {error}"
        arrival.peer.tell("missed", arrival.number, tokens=tokens, cause=cause)

    def _on_layer(self, arrival: _Arrival, error: Exception | None) -> None:
        with self._changed:
            arrival.whole_layers += not error
            self._settle(arrival)

    def _settle(self, arrival: _Arrival) -> None:
        is_whole = arrival.note is not None and arrival.whole_layers == self._site.layout.layers
        if is_whole and (key := (arrival.peer, arrival.number)) in self._coming:
            del self._coming[key]
            arrival.peer.tell("received", arrival.number)
            self._ready.append(arrival)
            self._changed.notify_all()

    def _forget(self, arrival: _Arrival) -> None:
        with self._changed:
            if self._coming.pop((arrival.peer, arrival.number), None):
                arrival.lease.close()
