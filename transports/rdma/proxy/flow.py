"""A link's traffic: credits, stripes, and handing slots back and forth in order.

A message goes once the rank has filled its slot, and the peer's rank has read the slot that it will
land in. An immediate is a stripe's slot and the number of stripes, or else a credit.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_uint32
from functools import partial

from hetccl import _core
from hetccl._core import RING_SLOTS, relay_drain, relay_fill

from .rail import CREDITED, FLUSHED, RECEIVED, SENT, Rail

# Takes a completion's immediate.
Handler = Callable[[int], None]

_CREDIT = 1 << 8
_LEAST_STRIPE_BYTES = 512 << 10
_STRIPE_ALIGNMENT = 4096
# Credits go in pairs, which halves their cost. The peer always has the other slots to write to.
_LEAST_CREDIT = 2


class Flow:
    def __init__(
        self, relay: _core.Relay, lengths: Sequence[c_uint32], flushes: bool, is_bulk: bool
    ) -> None:
        """`lengths` are the length fields of the descriptors that the rank writes."""
        self.rails: list[Rail] = []
        # Then it posts only when it is told to.
        self.is_bulk = is_bulk
        self._relay, self._lengths, self._flushes = relay, lengths, flushes
        # Messages, counted from the first: filled by the rank, allowed by the peer, and so on.
        self._filled, self._allowed, self._posted, self.sent = 0, RING_SLOTS, 0, 0
        self.received = 0
        # By slot: stripes that the peer has yet to acknowledge, and that have arrived here.
        self._unacknowledged = [0] * RING_SLOTS
        self._arrived = [0] * RING_SLOTS
        self._whole = [False] * RING_SLOTS
        # Slots that the rank has read and the peer has not heard of. One credit flies at a time.
        self._owed, self._crediting = 0, False
        self.peer_listens = True

    def handlers(self, rail: Rail) -> dict[int, Handler]:
        """By the completion's id."""
        flushing: deque[int] = deque()

        def on_received(immediate: int) -> None:
            rail.expect()
            if immediate >= _CREDIT:
                self._allowed += immediate - _CREDIT
                if self._posted < self._filled and not self.is_bulk:
                    self._post(self._filled)
            elif self._flushes:
                flushing.append(immediate)
                rail.flushes[immediate % RING_SLOTS]()
            else:
                self._on_arrived(immediate)

        own: dict[int, Handler] = {
            RECEIVED: on_received,
            FLUSHED: lambda _: self._on_arrived(flushing.popleft()),
            CREDITED: self._on_credited,
            **{SENT + slot: partial(self._on_sent, slot) for slot in range(RING_SLOTS)},
        }
        return {rail.first_id + kind: handler for kind, handler in own.items()}

    def on_rank(self, filled: int, read: int) -> None:
        if filled:
            self._filled += filled
            if not self.is_bulk:
                self._post(self._filled)
        if read:
            self._owed += read
            if self._owed >= _LEAST_CREDIT and not self._crediting:
                self._credit()

    @property
    def has_chunk(self) -> bool:
        return self.peer_listens and self._posted < min(self._filled, self._allowed)

    @property
    def in_flight(self) -> int:
        return (self._posted - self.sent) * self.peer_listens

    def post_one(self) -> None:
        self._post(self._posted + 1)

    def _post(self, stop: int) -> None:
        rails, number = self.rails, self._posted
        while number < stop and number < self._allowed and self.peer_listens:
            slot = number % RING_SLOTS
            length = self._lengths[slot].value
            stripes = length // _LEAST_STRIPE_BYTES or 1
            if stripes > len(rails):
                stripes = len(rails)
            self._unacknowledged[slot] = stripes
            immediate, start = stripes * RING_SLOTS + slot, 0
            # The first rail turns with the number, so that short messages spread out too.
            while stripes > 1:
                end = (start + (length - start) // stripes) & -_STRIPE_ALIGNMENT
                stripes -= 1
                rails[(number + stripes) % len(rails)].write(slot, (start, end, immediate))
                start = end
            rails[number % len(rails)].write(slot, (start, length, immediate))
            self._posted = number = number + 1

    def _on_sent(self, slot: int, _: int) -> None:
        unacknowledged = self._unacknowledged
        unacknowledged[slot] -= 1
        while self.sent < self._posted and not unacknowledged[self.sent % RING_SLOTS]:
            self.sent += 1
            relay_drain(self._relay)

    def _on_arrived(self, immediate: int) -> None:
        slot, arrived, whole = immediate % RING_SLOTS, self._arrived, self._whole
        arrived[slot] += 1
        if arrived[slot] == immediate // RING_SLOTS:
            arrived[slot], whole[slot] = 0, True
            while whole[slot := self.received % RING_SLOTS]:
                whole[slot] = False
                self.received += 1
                relay_fill(self._relay)

    def _credit(self) -> None:
        if self.peer_listens:
            self.rails[0].signal(_CREDIT + self._owed)
            self._owed, self._crediting = 0, True

    def _on_credited(self, _: int) -> None:
        self._crediting = False
        if self._owed >= _LEAST_CREDIT:
            self._credit()
