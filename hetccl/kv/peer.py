"""The communication between one prefill rank and one decode rank.

Each pair has its own communicator, so a rank's death fails only the pairs that it belongs to. KV
travels over the communicator's bulk links, and JSON messages over a separate connection.

A message announces each send of KV. The other rank always posts the matching receive, even for a
cancelled request, so no send is ever left unmatched.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..bootstrap.connection import Message, encode
from ..comm.communicator import Communicator
from ..common.worker import Then, Worker
from ..device.contract import Event
from ..errors import HetcclError, PeerError
from .copier import Copier


class Peer:
    """The other rank of a pair, and the four threads that communicate with that rank."""

    def __init__(self, group: Communicator, rank: int, copier: Copier) -> None:
        """`rank` is the peer's rank in the group that the user gave the connector."""
        self.rank, self._group, self._copier, self._other = rank, group, copier, 1 - group.rank
        self.info, self.health = group.peer_infos[self._other], group.health
        self._connection = group.links.connection(self._other)
        self._tags, self._lost_lock = itertools.count(), threading.Lock()
        # `lost` says why the peer can no longer be used. `has_left` is true if the reason is only
        # that one of the two ranks closed its connector.
        self.lost: HetcclError | None = None
        self.has_left = False

    def start(
        self, on_message: Callable[[Peer, Message], None], on_lost: Callable[[Peer], None]
    ) -> None:
        """Starts the threads. `on_message` runs on the receiver thread, and `on_lost` on any."""
        self._on_message, self._on_lost = on_message, on_lost
        # Each direction has its own waiting thread. Otherwise a long send would delay the callback
        # of a finished receive.
        self._sender, self._receiver, *self._waiters = (
            Worker(name, self._copier.enter_thread)
            for name in ("send", "receive", "wait-in", "wait-out")
        )
        self._receiver.submit(self._receive_messages, self._lose_on)

    def send_message(self, kind: str, number: int, attached: bytes = b"", **fields: Any) -> None:
        """Queues a message about request `number`. The `attached` bytes follow the JSON."""
        message = encode({"type": kind, "number": number, "attached": len(attached), **fields})
        write = partial(self._connection.write, message + attached, lambda: self.lost)
        self._sender.submit(write, self._lose_on)

    def send_layer(self, number: int, layer: int, rows: Tensor, then: Then) -> None:
        """Announces and sends a layer's KV. Calls `then` when the send has ended."""
        tag = next(self._tags)
        self.send_message("layer", number, layer=layer, tag=tag, nbytes=rows.nbytes)
        self._sender.submit(partial(self._transfer, rows, True, tag, then), self._lose_on)

    def receive_layer(
        self, message: Message, target: Tensor, event: Event | None, then: Then
    ) -> None:
        """Receives the layer that `message` announces. Call it on the receiver thread.

        `target` is written only after `event`.
        """
        with self._copier.after(event):
            self._transfer(target, False, message["tag"], then)

    def discard(self, message: Message) -> None:
        """Ignores a message about an ended request, but still receives any KV that it announces."""
        if message["type"] == "layer":
            nowhere = torch.empty(message["nbytes"], dtype=torch.uint8, device="cpu")
            self.receive_layer(message, nowhere, None, lambda error: None)

    def close(self) -> None:
        self._lose(self.health.local_error(HetcclError, "the KV connector was closed"), True)
        self._sender.close(self.health.timeout)
        self._group.leave()
        self._connection.hang_up()
        self._receiver.close(self.health.timeout)
        for waiter in self._waiters:
            waiter.close(2 * self.health.timeout)
        self._connection.close()

    def _transfer(self, tensor: Tensor, sends: bool, tag: int, then: Then) -> None:
        def ended(error: Exception | None) -> None:
            self._lose_on(error)
            then(error and self.lost)

        try:
            pending = self._group.transfer(tensor, sends, self._other, tag)
        except Exception as error:
            return ended(error)
        self._waiters[sends].submit(pending[0].finish if pending else lambda: None, ended)

    def _receive_messages(self) -> None:
        self._connection.timeout = math.inf
        while True:
            message = self._connection.receive()
            message["attached"] = self._connection.read(message["attached"])
            self._on_message(self, message)

    def _lose_on(self, error: Exception | None) -> None:
        """On an error, marks the peer as lost, and works out whether the peer closed or failed."""
        if not error or self.lost:
            return
        health, rank = self.health, self.info.rank
        if not isinstance(error, OSError | HetcclError):
            health.fail_on(error, f"moving KV with {self.info}")
        # `failed` is checked again afterwards, because a crashing rank first reports its failure
        # and then also says goodbye.
        if not health.failed and health.hears_that_it_left(rank) and not health.failed:
            cause = f"{self.info} has closed its KV connector"
            return self._lose(health.local_error(PeerError, cause, [rank]), True)
        self._lose(health.fail_unless_explained(f"{health.me} lost {self.info}", [rank]), False)

    def _lose(self, error: HetcclError, has_left: bool) -> None:
        with self._lost_lock:
            if self.lost:
                return
            self.has_left, self.lost = has_left, error
        self._on_lost(self)
