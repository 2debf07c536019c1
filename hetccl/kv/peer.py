"""The communication between one prefill rank and one decode rank.

KV moves through the rank's engine, and messages over the pair's own line. A message announces each
offer of KV. The other rank always fetches or releases the offer, even for a cancelled request.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..bootstrap.connection import Message
from ..bootstrap.peer_info import PeerInfo
from ..common.log import log
from ..common.worker import Then
from ..device.contract import Event
from ..errors import CallTimeoutError, HetcclError, PeerError
from ..fault.health import EXPLANATION_SECONDS, Health
from .engine.assembly import Engine
from .engine.flat import Flat
from .engine.transfers import Result, Task, Transfer
from .pair_line import PairLine


class Peer:
    """The other rank of a pair. If it is lost, this rank's other pairs go on."""

    def __init__(
        self,
        rank: int,
        info: PeerInfo,
        line: PairLine,
        engine: Engine,
        flat: Flat,
        health: Health,
        on_lost: Callable[[Peer], None],
    ) -> None:
        """`rank` is the peer's rank in the group that the user gave the connector.

        `health` is that of this rank alone. `on_lost` may be called on any thread.
        """
        self.rank, self.info, self.line, self._flat = rank, info, line, flat
        self._engine, self._health, self._on_lost = engine, health, on_lost
        self._numbers, self._lock = itertools.count(), threading.Lock()
        # The transfers under way, and when one last succeeded or the pair stopped being idle.
        self._tasks: dict[Transfer, Task] = {}
        self._quiet_since = 0.0
        # The time, error and callback of each failed transfer. The callback waits a moment, since
        # the line may yet say why the transfer failed: the peer may have closed, or crashed.
        self._unexplained: list[tuple[float, str, Then]] = []
        # `lost` says why the peer can no longer be used. `has_left` is true if the reason is only
        # that one of the two ranks closed its connector.
        self.lost: HetcclError | None = None
        self.has_left = False

    def send_message(self, kind: str, number: int, attached: bytes = b"", **fields: Any) -> None:
        """Sends a message about request `number`. Only the connector's threads may call this."""
        self.line.send(kind, attached, number=number, **fields)

    def post_message(self, kind: str, number: int, attached: bytes = b"", **fields: Any) -> None:
        """Has the engine's thread send a message, after what it has been given so far.

        The program's threads must not write to the line themselves. A signal handler could
        interrupt the write, and a forked child does not have the line's socket.
        """
        self.call_soon(partial(self.send_message, kind, number, attached, **fields))

    def call_soon(self, job: Callable[[], object]) -> None:
        """Has the engine's thread run `job`, which must not block. An exception ends the pair."""
        self._engine.loop.post(partial(self._run, job))

    def send_layer(self, number: int, layer: int, rows: Tensor, then: Then) -> None:
        """Offers and announces a layer's KV. Calls `then` when the offer has ended."""
        name = f"{self.info.rank} {next(self._numbers)}"
        self._start(self._flat.offer(name, rows, partial(self._on_result, then)), None)
        # The engine would forget a release that came before the offer. So the announcement goes
        # from the engine's thread, after that thread has started the offer.
        self.post_message("layer", number, layer=layer, name=name)

    def receive_layer(
        self, message: Message, target: Tensor, event: Event | None, then: Then
    ) -> None:
        """Fetches the layer that `message` announces. `target` is written only after `event`."""
        source, on_result = str(self.info.rank), partial(self._on_result, then)
        self._start(self._flat.fetch(message["name"], source, target, on_result), event)

    def discard(self, message: Message) -> None:
        """Ignores a message about an ended request, but releases any offer that it announces."""
        if message["type"] == "layer":
            self._engine.start([self._flat.release(message["name"], str(self.info.rank))], None)

    def take_messages(self, on_message: Callable[[Peer, Message], None]) -> None:
        """Passes on the messages that have arrived. Only the engine's thread may call this."""
        try:
            for message in self.line.take():
                if self.lost:
                    return
                if message["type"] != "goodbye":
                    on_message(self, message)
                elif cause := message["cause"]:
                    self._blame(PeerError, cause)
                else:
                    cause = f"{self.info} has closed its KV connector"
                    self.lose(self._health.local_error(PeerError, cause, [self.info.rank]), None)
        except ConnectionError:
            self.note_death()

    def expire(self, now: float) -> None:
        """Gives the peer up if its KV has stood still for the timeout, or has failed to move."""
        me, timeout = self._health.me, self._health.timeout
        with self._lock:
            is_quiet = (self._tasks or self._unexplained) and now - self._quiet_since > timeout
            failed = [error for at, error, _ in self._unexplained if now - at > EXPLANATION_SECONDS]
        # No transfer has ended for the timeout, but a long one may still be moving.
        if is_quiet and now - self._engine.moved_at(self.info.rank) > timeout:
            self._blame(CallTimeoutError, f"{me} waited {timeout:g} s to move KV with {self.info}")
        elif failed:
            self._blame(PeerError, f"{me} cannot move KV with {self.info}: {failed[0]}")

    def note_death(self) -> None:
        self._blame(PeerError, f"{self.info} died; its own output may say why")

    def lose(self, error: HetcclError, cause: str | None) -> bool:
        """Ends the pair, unless it has ended, and returns whether this call did that.

        The peer is told the `cause`. None means that a connector was closed in good order.
        """
        with self._lock:
            if self.lost:
                return False
            self.has_left, self.lost = cause is None, error
            tasks, failed, self._unexplained = [*self._tasks.values()], self._unexplained, []
        self.line.send("goodbye", cause=cause)
        self.line.close()
        for task in tasks:
            self._engine.cancel(task)
        for *_, then in failed:
            then(error)
        self._on_lost(self)
        return True

    def _run(self, job: Callable[[], object]) -> None:
        try:
            job()
        except Exception as error:
            cause = f"{self._health.me} stopped while moving KV with {self.info}: {error!r}"
            self.lose(self._health.local_error(HetcclError, cause, [self._health.me.rank]), cause)

    def _blame(self, kind: type[HetcclError], cause: str) -> None:
        if self.lose(self._health.local_error(kind, cause, [self.info.rank]), cause):
            log.warning("hetccl: the KV connector of %s lost a peer: %s", self._health.me, cause)

    def _start(self, task: Task, event: Event | None) -> None:
        with self._lock:
            if not self._tasks and not self._unexplained:
                self._quiet_since = time.monotonic()
            # A task that is already cancelled ends at once, and its callback gets `lost`.
            self._tasks[task.transfer], task.is_cancelled = task, bool(self.lost)
        self._engine.start([task], event)

    def _on_result(self, then: Then, result: Result) -> None:
        with self._lock:
            del self._tasks[result.transfer]
            if not result.error:
                self._quiet_since = time.monotonic()
            elif not self.lost:
                return self._unexplained.append((time.monotonic(), result.error, then))
        then(self.lost if result.error else None)
