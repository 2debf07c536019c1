"""The low-latency mode's all-to-all, in which each row goes straight to its rank.

A rank sends one block of fixed size to every rank. The host never learns how many rows a block
holds, so it never waits for the device. Instead each block starts with a header of int32 words: the
number of rows, the bytes in use in each slot-sized chunk of the block, and the sender's
`Operation.needs`. A network link moves only the bytes in use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from ..c10d.own_group import wait_for
from ..device.contract import DeviceBackend, Event
from ..device.graph import Part, capturing_graph
from ..errors import PeerError
from ..executor.captured import uncapturable
from ..executor.halves import Halves
from ..planner.topology import Lane
from .hops import too_many_tokens
from .operation import Operation
from .peers import Label, Peers, all_to_all_rows, request_for
from .placement import Placement
from .row_format import RowFormat

_IN_FLIGHT = 2


class FixedBuffers:
    """Send and receive buffers for two calls in flight, and the record of bad input.

    A block has `head` rows for its header, and `block` rows in all. The device records bad input in
    `seen`, on the host, or in `extremes`, which is copied there without waiting. So the error may
    be raised only by a later call.
    """

    # Ordinary tensors, since the buffers may be made in inference mode and written outside it.
    @torch.inference_mode(False)
    def __init__(
        self, peers: Peers, placement: Placement, most_tokens: int, widest: RowFormat
    ) -> None:
        self.peers, self.placement, self.most_tokens = peers, placement, most_tokens
        self.slot, device = peers.everyone.slot_bytes(Lane.MESH), peers.device
        self.head = 8 * most_tokens // self.slot + 1
        self.block = self.head + most_tokens
        self._free: list[tuple[Tensor, Event | None]] = [
            (widest.empty(2 * peers.size * self.block, device).view(2, -1), None)
            for _ in range(_IN_FLIGHT)
        ]
        # The `Meeting` of ports.cu for calls in halves, which run one after another.
        self.meeting = torch.zeros(4, dtype=torch.int32, device=device)
        self._unused = [widest.empty(1, device) for _ in range(2)]
        self.places = torch.arange(self.block, device=device) - self.head
        self.firsts = torch.arange(peers.size, device=device) * self.block + self.head
        self._starts = torch.arange(0, self.block * widest.nbytes, self.slot, device=device)
        # Three running maxima: the least id with its bits inverted (-2**63 cannot be negated), the
        # greatest id, and the most rows by which an expert has overflowed.
        self.extremes = torch.zeros(3, dtype=torch.int64, device=device)
        self._backend = peers.backend if isinstance(peers.backend, DeviceBackend) else None
        self.seen = (
            self._backend.host_tensor(self.extremes).zero_() if self._backend else self.extremes
        )

    def watch(self, ids: Tensor) -> None:
        """Records the least and greatest of `ids` on the device."""
        if len(ids):
            least, most = ids.aminmax()
            self.extremes[:2].clamp_(min=torch.stack([~least, most]))

    def check_count(self, tokens: int) -> None:
        if tokens > self.most_tokens:
            self._fail(too_many_tokens(self.peers.name(), tokens, self.most_tokens))

    def report(self) -> None:
        """Starts copying `extremes` to the host, and checks the values that are already there."""
        self.seen.copy_(self.extremes, non_blocking=True)
        self.check()

    def watch_overflow(self, rows: Tensor) -> None:
        self.extremes[2].clamp_(min=rows)
        self.report()

    def check(self) -> None:
        """Raises for any bad input that the device has reported so far."""
        least, most, overflow = self.seen.tolist()
        if range_error := self.placement.range_error(self.peers.name(), ~least, most):
            self._fail(range_error)
        if overflow:
            self._fail(f"an expert of {self.peers.name()} has no room; give no token one id twice")

    def send(
        self,
        op: Operation,
        label: Label,
        row_format: RowFormat,
        fill: Callable[[Tensor], None],
        send_only: bool,
    ) -> AbstractContextManager[Tensor]:
        """Starts the all-to-all of the blocks that `fill` writes.

        Entering the returned context waits for the peers' blocks, and leaving it frees the buffers.
        """
        peers, is_captured = self.peers, self._begin(op)
        peers.in_flight[is_captured][call := object()] = self
        if is_captured:
            # The graph's own memory, so that its replays share none with eager calls.
            buffers = row_format.empty(2 * peers.size * self.block, peers.device).view(2, -1)
        else:
            buffers, last_use = self._free.pop()
            if self._backend and last_use:
                self._backend.wait_event(last_use)
        outgoing, incoming = buffers[:, : peers.size * self.block * row_format.nbytes].view(
            2, -1, row_format.nbytes
        )
        fill(outgoing)
        splits = [self.block] * peers.size
        parts = all_to_all_rows(
            peers.everyone, label, outgoing, incoming, splits, splits, send_only, counted=True
        )

        @contextmanager
        def arrival() -> Iterator[Tensor]:
            wait_for(parts)
            if op.reads_needs:
                op.merge_needs(self._heads(incoming)[:, 1 + self._chunks(incoming)].tolist())
            yield incoming
            peers.in_flight[is_captured].pop(call, None)
            if not is_captured:
                last_use = self._backend.record_event() if self._backend else None
                self._free.append((buffers, last_use))

        return arrival()

    def suits_halves(self, op: Operation, row_format: RowFormat, send_only: bool) -> bool:
        """Whether kernels can write a call's rows straight into the slots, and read them there."""
        # The caller's stream follows the first half, and would so wait for the call in flight.
        if op.reads_needs or (send_only and self.peers.in_flight[self.peers.backend.capturing()]):
            return False
        return self.peers.everyone.suits_halves(self.block * row_format.nbytes, send_only)

    def send_halves(
        self, op: Operation, label: Label, row_format: RowFormat, halves: Halves
    ) -> Callable[[], None]:
        """As `send`, with no buffers. The returned function waits for the second half."""
        peers, is_captured = self.peers, self._begin(op)
        counts = (self.block * row_format.nbytes,) * (2 * peers.size)
        request, (unread, unwritten) = request_for(label, counted=True), self._unused
        parts = peers.everyone.collective(
            request, [unread], [unwritten], not halves.overlaps, None, counts, None, halves
        )
        # Once the first half has read the caller's tensors, the caller may change them.
        if self._backend and halves.sent:
            self._backend.wait_event(halves.sent)
        else:
            wait_for(parts)
        peers.in_flight[is_captured][call := object()] = self

        def finish() -> None:
            wait_for(parts)
            peers.in_flight[is_captured].pop(call, None)

        return finish

    def write_heads(self, outgoing: Tensor, counts: Tensor, needs: int) -> None:
        """Writes the headers of blocks that have `counts` rows."""
        size, row, chunks = self.peers.size, outgoing.shape[1], self._chunks(outgoing)
        lengths = (counts[:, None] + self.head) * row - self._starts[:chunks]
        heads = [counts[:, None], lengths.clamp_(0, self.slot), counts.new_full((size, 1), needs)]
        self._heads(outgoing)[:, : 2 + chunks] = torch.cat(heads, 1)

    def _begin(self, op: Operation) -> bool:
        """Raises if the call cannot be made now. Returns whether a graph captures it."""
        if not self.peers.backend.capturing():
            if [*self.peers.in_flight[False].values()].count(self) == _IN_FLIGHT:
                who = self.peers.name()
                raise ValueError(
                    f"{who} has {_IN_FLIGHT} low-latency calls in flight; complete one"
                )
            return False
        if op.reads_needs:
            why = "an idle rank waits for its device while autograd is enabled; use torch.no_grad()"
            raise uncapturable(op.name, why)
        if self._backend and (graph := capturing_graph()):
            graph.part_of(self, self._backend, lambda: _Checked(self))
        return True

    def _chunks(self, blocks: Tensor) -> int:
        return -(-self.block * blocks.shape[1] // self.slot)

    def _heads(self, blocks: Tensor) -> Tensor:
        return blocks.view(self.peers.size, -1).view(torch.int32)

    def _fail(self, cause: str) -> None:
        # The peers are already in the call, since they do not wait for this check. Fail the group
        # so that they stop waiting.
        health = self.peers.everyone.health
        health.fail(PeerError, cause, [health.me.rank])
        raise ValueError(cause)


class _Checked(Part):
    """The part of a graph that makes a replay raise if an earlier one had bad input."""

    def __init__(self, fixed: FixedBuffers) -> None:
        self._fixed = fixed

    def check(self) -> None:
        self._fixed.check()
