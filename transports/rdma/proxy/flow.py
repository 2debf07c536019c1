"""Moves one link's messages, with flow control.

A message is sent once the rank has filled its slot, and the peer has read the slot in which it will
land. The peer reports slots that it has read as credits. A long message is cut into stripes, one
for each rail.

Each stripe or credit ends with a WRITE whose immediate value says what it was: `stripes *
RING_SLOTS + slot` for a stripe, and `_CREDIT + allowed` for a credit. Messages are numbered from 0,
and `allowed` is the number of the first that may not yet be sent, modulo 256. So a lost credit is
made good by the next one. Larger values are the markers of failover.py.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_uint32
from functools import partial
from itertools import pairwise

from hetccl import _core
from hetccl._core import IS_LENT, RING_SLOTS, relay_drain, relay_fill

from .in_place import InPlace
from .messages import VerbsError
from .rail import CREDITED, FLUSHED, RECEIVED, SENT, Path, Rail

# Handles a completion, given its immediate value.
Handler = Callable[[int], None]

_CREDIT = 1 << 8
FENCE, PROBE = 2 * _CREDIT, 2 * _CREDIT + 1
_LEAST_STRIPE_BYTES = 512 << 10
_STRIPE_ALIGNMENT = 4096
# Credits are sent two at a time, which halves their cost. The peer cannot stall on that, since it
# still has the ring's other slots to write to.
_LEAST_CREDIT = 2
# In place of a slot's count of unacknowledged stripes, so that no acknowledgement frees the slot.
_NEVER = 1 << 20


class Flow:
    """The state of a link's two channels. Messages stay in order, whatever their rails."""

    def __init__(
        self,
        relay: _core.Relay,
        lengths: Sequence[c_uint32],
        flushes: bool,
        is_bulk: bool,
        in_place: InPlace,
    ) -> None:
        """`lengths` has the length field of each outgoing slot's descriptor, set by the rank."""
        self.rails: Sequence[Path] = []
        # A bulk flow posts a message only when `Precedence` gives it a turn.
        self.is_bulk = is_bulk
        self._relay, self._lengths, self._flushes = relay, lengths, flushes
        self._in_place = in_place
        # Running counts of outgoing messages: filled by the rank, allowed by the peer's credits,
        # posted to a NIC, and acknowledged.
        self._filled, self._allowed, self._posted, self.sent = 0, RING_SLOTS, 0, 0
        self.received = 0
        # By slot: outgoing stripes not yet acknowledged, incoming stripes that have arrived, and
        # whether the incoming message is complete.
        self._unacknowledged = [0] * RING_SLOTS
        self._arrived = [0] * RING_SLOTS
        self._whole = [False] * RING_SLOTS
        # Slots that the rank has read but that are not yet credited, and whether a credit is in
        # flight. Only one is in flight at a time.
        self._owed, self._crediting = 0, False
        # The `allowed` of the last credit that this end gave.
        self._granted = RING_SLOTS
        # A flow posts nothing while it has no path, nor ever again once it has been stopped.
        self.may_post = self._is_stopped = False

    def handlers(self, rail: Rail, on_marker: Handler) -> dict[int, Handler]:
        """The handlers for a rail's completions, by kind."""
        flushing = rail.flushing

        def on_received(immediate: int) -> None:
            if immediate >= _CREDIT:
                rail.expect()
                return self.on_credit(immediate) if immediate < FENCE else on_marker(immediate)
            # The stripe is noted first, since its sender may already have let go of it, and a rail
            # that has failed may refuse a request.
            if self._flushes:
                flushing.append(immediate)
                rail.flushes[immediate % RING_SLOTS]()
            else:
                self.on_arrived(immediate)
            rail.expect()

        return {
            RECEIVED: on_received,
            FLUSHED: lambda _: self.on_arrived(flushing.popleft()),
            CREDITED: self.on_credited,
            **{SENT + slot: partial(self.on_sent, slot) for slot in range(RING_SLOTS)},
        }

    def on_credit(self, immediate: int) -> None:
        self._allowed += (immediate - self._allowed) % _CREDIT
        if self._posted < self._filled and not self.is_bulk:
            self._post(self._filled)

    def on_rank(self, filled: int, read: int) -> None:
        """Acts on the number of slots that the rank has filled, and read, since the last call."""
        # Both are counted first, since a NIC may refuse a request, and the rank tells only once.
        self._filled += filled
        self._owed += read
        if filled and not self.is_bulk:
            self._post(self._filled)
        if read and self._owed >= _LEAST_CREDIT and not self._crediting:
            self._credit()

    @property
    def has_chunk(self) -> bool:
        return self.may_post and self._posted < min(self._filled, self._allowed)

    @property
    def in_flight(self) -> int:
        return (self._posted - self.sent) * self.may_post

    @property
    def stripes_in_flight(self) -> int:
        return sum(self._unacknowledged)

    @property
    def awaited(self) -> tuple[str, int] | None:
        """The acknowledgement that the flow waits for, or None."""
        if self._posted > self.sent:
            return "message", self.sent
        return ("credit", self._granted) if self._crediting else None

    def post_one(self) -> None:
        self._post(self._posted + 1)

    def _post(self, stop: int) -> None:
        """Posts the messages before number `stop`, as far as the peer's credits allow."""
        rails, number = self.rails, self._posted
        while number < stop and number < self._allowed and self.may_post:
            slot = number % RING_SLOTS
            length = self._lengths[slot].value
            stripes = length // _LEAST_STRIPE_BYTES or 1
            if stripes > len(rails):
                # Any flag makes a length very long, so other messages pay nothing for this test.
                if length >= IS_LENT:
                    self._post_in_place(number)
                    number = self._posted
                    continue
                stripes = len(rails)
            self._unacknowledged[slot] = stripes
            immediate, start = stripes * RING_SLOTS + slot, 0
            # The rails rotate with the message's number, so that short messages use them all too.
            while stripes > 1:
                end = (start + (length - start) // stripes) & -_STRIPE_ALIGNMENT
                stripes -= 1
                rails[(number + stripes) % len(rails)].write(slot, (start, end, immediate))
                start = end
            rails[number % len(rails)].write(slot, (start, length, immediate))
            self._posted = number = number + 1

    def _post_in_place(self, number: int) -> None:
        rails, slot = self.rails, number % RING_SLOTS
        length = self._in_place.take(number)
        if length is None:
            # The peer is in another call. The ranks compare their calls, and will name the two.
            return self.stop()
        self._unacknowledged[slot] = stripes = min(length // _LEAST_STRIPE_BYTES or 1, len(rails))
        edges = [length * stripe // stripes & -_STRIPE_ALIGNMENT for stripe in range(stripes)]
        for stripe, (start, end) in enumerate(pairwise([*edges, length])):
            aim = start, end, stripes * RING_SLOTS + slot
            self._in_place.write(rails[(number + stripe) % len(rails)], slot, aim)
        self._posted = number + 1

    def halt(self) -> None:
        """Posts nothing more until `go_on`."""
        self.may_post = False

    def stop(self) -> None:
        """Posts nothing ever again."""
        self.may_post, self._is_stopped = False, True

    def freeze(self) -> int:
        """Ignores further acknowledgements, and returns how many messages have had theirs."""
        self._unacknowledged = [_NEVER] * RING_SLOTS
        return self.sent

    def restart_receiving(self) -> tuple[int, int]:
        """Forgets incomplete messages, and returns the arguments for the peer's `rewind`.

        No write that the peer has posted so far may still be able to land.
        """
        self._arrived, self._whole = [0] * RING_SLOTS, [False] * RING_SLOTS
        self._granted += self._owed
        self._owed = 0
        return self.received, self._granted

    def rewind(self, received: int, allowed: int) -> None:
        """Makes the first message that the peer lacks the next one to post."""
        if not self.sent <= received <= self._filled:
            raise VerbsError(f"the peer counts {received} messages, where {self.sent} were sent")
        # A NIC may have carried out a request that it seemed to refuse.
        self._posted = max(self._posted, received)
        self.confirm(received)
        self._in_place.put_back(self.sent)
        self._posted, self._crediting = self.sent, False
        # The peer may have sent a newer credit, on a rail.
        self._allowed = max(self._allowed, allowed)

    def go_on(self, paths: Sequence[Path]) -> None:
        self.rails, self.may_post = paths, bool(paths) and not self._is_stopped
        if not self.is_bulk:
            self._post(self._filled)
        self.on_credited(0)

    def confirm(self, received: int) -> None:
        """Counts as sent all that the peer says it has received.

        The NIC may never see the last acknowledgements, and a rank waits for what it has lent.
        """
        while self.sent < min(received, self._posted):
            self.sent += 1
            relay_drain(self._relay)

    def on_sent(self, slot: int, _: int) -> None:
        unacknowledged = self._unacknowledged
        unacknowledged[slot] -= 1
        while self.sent < self._posted and not unacknowledged[self.sent % RING_SLOTS]:
            self.sent += 1
            relay_drain(self._relay)

    def on_arrived(self, immediate: int) -> None:
        slot, arrived, whole = immediate % RING_SLOTS, self._arrived, self._whole
        arrived[slot] += 1
        if arrived[slot] == immediate // RING_SLOTS:
            arrived[slot], whole[slot] = 0, True
            while whole[slot := self.received % RING_SLOTS]:
                whole[slot] = False
                self.received += 1
                relay_fill(self._relay)

    def _credit(self) -> None:
        if self.may_post:
            self._granted += self._owed
            self._owed, self._crediting = 0, True
            self.rails[0].signal(_CREDIT + self._granted % _CREDIT)

    def on_credited(self, _: int) -> None:
        self._crediting = False
        if self._owed >= _LEAST_CREDIT:
            self._credit()
