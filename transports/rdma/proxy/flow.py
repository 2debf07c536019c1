"""A link's traffic: credits, stripes, and handing slots back and forth in order.

A message goes once the rank has filled its slot and the peer's rank has read the slot that it will
land in. Each stripe's immediate names the slot and the number of stripes.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_uint32

from hetccl import _core

from .rail import CREDIT, CREDITED, DETAIL, FLUSHED, KIND, RECEIVED, SENT, Rail

_SLOTS = _core.RING_SLOTS
_LEAST_STRIPE_BYTES = 512 << 10
_STRIPE_ALIGNMENT = 4096


class Flow:
    def __init__(self, relay: _core.Relay, lengths: Sequence[c_uint32], flushes: bool) -> None:
        """`lengths` are the length fields of the descriptors that the rank writes."""
        self.rails: list[Rail] = []
        self._relay, self._lengths, self._flushes = relay, lengths, flushes
        # Messages, counted from the first: filled by the rank, allowed by the peer, and so on.
        self._filled, self._allowed, self._posted, self.sent = 0, _SLOTS, 0, 0
        self.received = 0
        # By slot: stripes that the peer has yet to acknowledge, and that have arrived here.
        self._unacknowledged = [0] * _SLOTS
        self._arrived = [0] * _SLOTS
        self._whole = [False] * _SLOTS
        # Slots that the rank has read and the peer has not heard of. One credit flies at a time.
        self._owed, self._crediting = 0, False
        self.peer_listens = True

    def on_rank(self, filled: int, read: int) -> None:
        if filled:
            self._filled += filled
            self._post()
        if read:
            self._owed += read
            self._credit()

    def on_completion(self, rail: Rail, event: int, immediate: int) -> None:
        kind = event & KIND
        if kind == RECEIVED:
            rail.expect()
            if immediate & CREDIT:
                self._allowed += immediate & DETAIL
                self._post()
            elif self._flushes:
                rail.flush(immediate % _SLOTS, FLUSHED | immediate)
            else:
                self._arrive(immediate)
        elif kind == SENT:
            self._unacknowledged[(event & DETAIL) % _SLOTS] -= 1
            first = sent = self.sent
            while sent < self._posted and not self._unacknowledged[sent % _SLOTS]:
                sent += 1
            if sent > first:
                self.sent = sent
                _core.relay_drain(self._relay, sent - first)
        elif kind == CREDITED:
            self._crediting = False
            if self._owed:
                self._credit()
        else:
            self._arrive(event & DETAIL)

    def _post(self) -> None:
        rails, number = self.rails, self._posted
        while number < self._filled and number < self._allowed and self.peer_listens:
            slot = number % _SLOTS
            length = self._lengths[slot].value
            stripes = length // _LEAST_STRIPE_BYTES or 1
            if stripes > len(rails):
                stripes = len(rails)
            self._unacknowledged[slot] = stripes
            detail, start = stripes * _SLOTS + slot, 0
            # The first rail turns with the number, so that short messages spread out too.
            for stripe in range(1, stripes):
                end = length * stripe // stripes & -_STRIPE_ALIGNMENT
                rails[(number + stripe) % len(rails)].write(slot, start, end, detail)
                start = end
            rails[number % len(rails)].write(slot, start, length, detail)
            self._posted = number = number + 1

    def _arrive(self, detail: int) -> None:
        stripes, slot = divmod(detail, _SLOTS)
        self._arrived[slot] += 1
        if self._arrived[slot] < stripes:
            return
        self._arrived[slot], whole = 0, self._whole
        whole[slot] = True
        first = received = self.received
        while whole[received % _SLOTS]:
            whole[received % _SLOTS] = False
            received += 1
        if received > first:
            self.received = received
            _core.relay_fill(self._relay, received - first)

    def _credit(self) -> None:
        if not self._crediting and self.peer_listens:
            self.rails[0].credit(self._owed)
            self._owed, self._crediting = 0, True
