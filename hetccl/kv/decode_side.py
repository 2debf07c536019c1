"""The decode rank's side of a connector.

A prefill rank sends these messages: "start" opens a request, "want" asks for cached layers, "layer"
announces a layer's KV, "finish" carries the user's note, and "close" cancels. The decode rank
answers with "started" or "refused", "layer" or "missed", and finally "received".
"""

from __future__ import annotations

import copy
import json
import threading
from collections import deque
from collections.abc import Collection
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
from .reader import ReadJob
from .resources import Resources
from .scheduler import choose_path


class Handover(NamedTuple):
    """A prefilled prompt. `layers` holds all of its KV on this rank's device.

    `note` is the value given to `wait_for_saves`, and `source` is the prefill rank.
    """

    tokens: list[int]
    layers: list[Tensor]
    note: Any
    source: int


@dataclass(eq=False)
class _Incoming:
    """A request whose KV is being collected in this rank's host memory."""

    peer: Peer
    number: int
    ids: Ids
    lease: Lease
    # How many of the first tokens this rank reads from the store. The prefill rank sends the rest.
    read_here: int
    read_job: ReadJob | None = None
    whole_layers: int = 0
    note: str | None = None


class DecodeSide:
    """Reads the store for prefill ranks, and collects each prompt's KV until it is accepted.

    All but `accept` and `close` runs on the connector's threads, so the program can go on decoding.
    """

    def __init__(self, resources: Resources, peers: Collection[Peer]) -> None:
        self._resources, self._peers, self._changed = resources, peers, threading.Condition()
        self._incoming: dict[tuple[Peer, int], _Incoming] = {}
        self._ready: deque[_Incoming] = deque()
        # The requests that are waiting for memory.
        self._waiting: set[tuple[Peer, int]] = set()

    def __len__(self) -> int:
        return len(self._incoming) + len(self._ready)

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
            incoming = self._ready.popleft()
        try:
            device = self._resources.copier.device
            layers = [rows.to(device, copy=True) for rows in incoming.lease.layers]
        except BaseException:
            # Keep the prompt for a later call, when the device may have enough free memory.
            self._ready.appendleft(incoming)
            raise
        incoming.lease.close()
        note = json.loads(incoming.note or "null")
        return Handover(incoming.ids.tolist(), layers, note, incoming.peer.rank)

    def on_message(self, peer: Peer, message: Message) -> None:
        kind, incoming = message["type"], self._incoming.get((peer, message["number"]))
        if kind == "start":
            self._start(peer, message)
        elif incoming and kind == "want" and incoming.read_job:
            self._resources.reader.want(incoming.read_job, message["layers"])
        elif incoming and kind == "close":
            self._forget(incoming)
        elif kind == "close":
            self._waiting.discard((peer, message["number"]))
        elif incoming and kind == "finish":
            with self._changed:
                incoming.note = message["note"]
                self._complete_if_whole(incoming)
        elif incoming and kind == "layer":
            with self._changed:
                if incoming.lease.is_closed:
                    return peer.discard(message)
                arrived = incoming.lease.held_until(partial(self._on_layer, incoming))
            peer.receive_layer(
                message,
                incoming.lease.layers[message["layer"]][incoming.read_here :],
                None,
                arrived,
            )
        else:
            peer.discard(message)

    def on_lost(self, peer: Peer) -> None:
        with self._changed:
            for incoming in [each for each in self._incoming.values() if each.peer is peer]:
                self._forget(incoming)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            while self._ready:
                self._ready.pop().lease.close()

    def _start(self, peer: Peer, message: Message) -> None:
        """Borrows memory for a new request, and then opens or refuses the request."""
        ids, number = np.frombuffer(message["attached"], "<i8"), message["number"]
        try:
            lease = self._resources.arena.lend_at_once(len(ids))
        except NoRoomError as error:
            return peer.send_message("refused", number, cause=str(error))
        if lease:
            return self._open(peer, message, ids, lease)
        # This thread serves every peer, so the writer waits. A decode rank has nothing to write.
        self._waiting.add((peer, number))
        self._resources.writer.submit(partial(self._await_memory, peer, message, ids))

    def _await_memory(self, peer: Peer, message: Message, ids: Ids) -> None:
        key = peer, message["number"]

        def resume(lease: Lease) -> None:
            if key not in self._waiting:
                return lease.close()
            self._waiting.remove(key)
            self._open(peer, message, ids, lease)

        try:
            if key in self._waiting and not peer.lost:
                lease = self._resources.arena.lend(len(ids))
                if key in self._waiting:
                    return peer.call_soon(partial(resume, lease))
                # The next request would be refused if this lease were still open.
                lease.close()
        except NoRoomError as error:
            peer.send_message("refused", message["number"], cause=str(error))
        self._waiting.discard(key)

    def _open(self, peer: Peer, message: Message, ids: Ids, lease: Lease) -> None:
        """Chooses a new request's path, and answers the prefill rank."""
        resources, number, path = self._resources, message["number"], message["path"]
        if path == "auto":
            path = choose_path(message["queue"], resources.reader.queued_tokens)
        incoming = _Incoming(peer, number, ids, lease, message["hit"] if path == "decode" else 0)
        # This goes before the read, whose "missed" would otherwise be raised by `start_load`.
        peer.send_message("started", number, path=path)
        if incoming.read_here:
            send, fail = partial(self._send, incoming), partial(self._on_read_error, incoming)
            incoming.read_job = ReadJob(
                resources.layout._keys(ids[: incoming.read_here]), lease, send, fail
            )
            resources.reader.add(incoming.read_job)
        with self._changed:
            self._incoming[peer, number] = incoming
        if peer.lost:
            self._forget(incoming)

    def _send(self, incoming: _Incoming, layer: int) -> None:
        """Sends a layer that was read from the store to the prefill rank."""
        with self._changed:
            if not incoming.lease.is_closed:
                sent = incoming.lease.held_until(lambda error: None)
                rows = incoming.lease.layers[layer][: incoming.read_here]
                incoming.peer.send_layer(incoming.number, layer, rows, sent)

    def _on_read_error(self, incoming: _Incoming, error: Exception) -> None:
        tokens = error.tokens if isinstance(error, CacheMiss) else 0
        cause = f"on {self._resources.health.me}, {error}"
        incoming.peer.send_message("missed", incoming.number, tokens=tokens, cause=cause)

    def _on_layer(self, incoming: _Incoming, error: Exception | None) -> None:
        with self._changed:
            incoming.whole_layers += not error
            self._complete_if_whole(incoming)

    def _complete_if_whole(self, incoming: _Incoming) -> None:
        """Queues a request for `accept` once its note and all of its layers have arrived."""
        is_whole = (
            incoming.note is not None and incoming.whole_layers == self._resources.layout.layers
        )
        if is_whole and (key := (incoming.peer, incoming.number)) in self._incoming:
            del self._incoming[key]
            incoming.peer.send_message("received", incoming.number)
            self._ready.append(incoming)
            self._changed.notify_all()

    def _forget(self, incoming: _Incoming) -> None:
        with self._changed:
            if self._incoming.pop((incoming.peer, incoming.number), None):
                incoming.lease.close()
