"""The low-latency mode: each row goes straight to its rank, in one all-to-all of fixed size.

A rank sends one block to every rank. The host never learns how many rows a block holds, so it never
waits for the device. Instead each block starts with a header of int32 words: the number of rows,
the bytes in use in each slot-sized chunk of the block, and the sender's `Operation.needs`. A
network link moves only the bytes in use.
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
from ..planner.topology import Lane
from .hops import too_many_tokens
from .kernels import MOST_LANES
from .operation import Operation
from .peers import Label, Peers, all_to_all_rows
from .placement import Placement
from .route import Route
from .row_format import RowFormat
from .rows import Holes, Terms

_IN_FLIGHT = 2


class FixedBuffers:
    """Send and receive buffers for two calls in flight, and the record of bad input.

    A block has `head` rows for its header, and `block` rows in all. The device records bad input in
    `extremes`, which is copied to the host without waiting. So the error may be raised only by a
    later call.
    """

    # Ordinary tensors, since the buffers may be made in inference mode and written outside it.
    @torch.inference_mode(False)
    def __init__(
        self, peers: Peers, placement: Placement, most_tokens: int, widest: RowFormat
    ) -> None:
        self.peers, self.placement, self.most_tokens = peers, placement, most_tokens
        self._slot, device = peers.everyone.slot_bytes(Lane.MESH), peers.device
        self.head = 8 * most_tokens // self._slot + 1
        self.block = self.head + most_tokens
        self._free: list[tuple[Tensor, Event | None]] = [
            (widest.empty(2 * peers.size * self.block, device).view(2, -1), None)
            for _ in range(_IN_FLIGHT)
        ]
        self.places = torch.arange(self.block, device=device) - self.head
        self.firsts = torch.arange(peers.size, device=device) * self.block + self.head
        self._starts = torch.arange(0, self.block * widest.nbytes, self._slot, device=device)
        # Three running maxima: the least id with its bits inverted (-2**63 cannot be negated), the
        # greatest id, and the most rows by which an expert has overflowed.
        self.extremes = torch.zeros(3, dtype=torch.int64, device=device)
        self._backend = peers.backend if isinstance(peers.backend, DeviceBackend) else None
        self._seen = (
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
        self._seen.copy_(self.extremes, non_blocking=True)
        self.check()

    def watch_overflow(self, rows: Tensor) -> None:
        self.extremes[2].clamp_(min=rows)
        self.report()

    def check(self) -> None:
        """Raises for any bad input that the device has reported so far."""
        least, most, overflow = self._seen.tolist()
        if range_error := self.placement.range_error(self.peers.name(), ~least, most):
            self._fail(range_error)
        if overflow:
            self._fail(f"an expert of {self.peers.name()} has no room; give no token one id twice")

    def send(
        self,
        op: Operation,
        label: Label,
        row_format: RowFormat,
        counts: Tensor,
        fill: Callable[[Tensor], None],
        send_only: bool,
    ) -> AbstractContextManager[Tensor]:
        """Starts the all-to-all of the rows that `fill` writes, with `counts` rows for each rank.

        Entering the returned context waits for the peers' blocks, and leaving it frees the buffers.
        """
        peers = self.peers
        is_captured = peers.backend.capturing()
        if is_captured and op.reads_needs:
            why = "an idle rank waits for its device while autograd is enabled; use torch.no_grad()"
            raise uncapturable(op.name, why)
        buffers = self._take_in_graph(row_format) if is_captured else self._take()
        outgoing, incoming = buffers[:, : peers.size * self.block * row_format.nbytes].view(
            2, -1, row_format.nbytes
        )
        fill(outgoing)
        chunks = -(-self.block * row_format.nbytes // self._slot)
        self._write_heads(outgoing, counts, chunks, op.needs)
        splits = [self.block] * peers.size
        parts = all_to_all_rows(
            peers.everyone, label, outgoing, incoming, splits, splits, send_only, counted=True
        )

        @contextmanager
        def arrival() -> Iterator[Tensor]:
            wait_for(parts)
            if op.reads_needs:
                op.merge_needs(self._heads(incoming)[:, 1 + chunks].tolist())
            yield incoming
            if not is_captured:
                last_use = self._backend.record_event() if self._backend else None
                self._free.append((buffers, last_use))

        return arrival()

    def _take(self) -> Tensor:
        if not self._free:
            raise ValueError(
                f"{self.peers.name()} has {_IN_FLIGHT} low-latency calls in flight; complete one"
            )
        buffers, last_use = self._free.pop()
        if self._backend and last_use:
            self._backend.wait_event(last_use)
        return buffers

    def _take_in_graph(self, row_format: RowFormat) -> Tensor:
        """Buffers from the graph's own memory, so that its replays share none with eager calls."""
        if self._backend and (graph := capturing_graph()):
            graph.part_of(self, self._backend, lambda: _Checked(self))
        return row_format.empty(2 * self.peers.size * self.block, self.peers.device).view(2, -1)

    def _heads(self, blocks: Tensor) -> Tensor:
        return blocks.view(self.peers.size, -1).view(torch.int32)

    def _write_heads(self, outgoing: Tensor, counts: Tensor, chunks: int, needs: int) -> None:
        size, row = self.peers.size, outgoing.shape[1]
        if fused := self.peers.fused:
            sizes = size, self.head, self.block, row, self._slot, chunks
            return fused("heads", size * (2 + chunks), counts, *sizes, needs, outgoing)
        lengths = (counts[:, None] + self.head) * row - self._starts[:chunks]
        heads = [counts[:, None], lengths.clamp_(0, self._slot), counts.new_full((size, 1), needs)]
        self._heads(outgoing)[:, : 2 + chunks] = torch.cat(heads, 1)

    def _fail(self, cause: str) -> None:
        # The peers are already in the call, since they do not wait for this check. Fail the group
        # so that they stop waiting.
        health = self.peers.everyone.health
        health.fail(PeerError, cause, [health.me.rank])
        raise ValueError(cause)


class _Checked(Part):
    """Has each replay of a graph raise for the bad input of earlier ones."""

    def __init__(self, fixed: FixedBuffers) -> None:
        self._fixed = fixed

    def check(self) -> None:
        self._fixed.check()


class LatencyRoute(Route):
    """A low-latency route. Its token buffer has one block from each rank."""

    def __init__(self, fixed: FixedBuffers, ids: Tensor) -> None:
        super().__init__(fixed.peers, fixed.placement, len(ids))
        fixed.check_count(len(ids))
        self._fixed, self.capacity = fixed, fixed.peers.size * fixed.most_tokens
        (self._pick_fused if fixed.peers.fused else self._pick)(ids)
        fixed.report()

    def dispatch(
        self, op: Operation, row_format: RowFormat, fill: Callable[[Tensor], None], send_only: bool
    ) -> AbstractContextManager[Tensor]:
        def pack(outgoing: Tensor) -> None:
            fill(own := row_format.empty(self.tokens, outgoing.device))
            self.peers.rows.gather(own, self._outgoing, outgoing, Holes.SKIP)

        sent = self._fixed.send(
            op, self.label(op, row_format), row_format, self._sent, pack, send_only
        )

        @contextmanager
        def arrival() -> Iterator[Tensor]:
            with sent as token_buffer:
                if self.unsent_ids is not None:
                    self._read_ids(
                        token_buffer,
                        row_format.tail_of(token_buffer)[:, -self.unsent_ids.shape[1] :],
                    )
                yield token_buffer

        return arrival()

    def combine(
        self, op: Operation, terms: Terms, out: Tensor, send_only: bool
    ) -> Callable[[], None]:
        rows, row_format = self.peers.rows, RowFormat(out.shape[1], out.dtype)

        def add(outgoing: Tensor) -> None:
            rows.sum([terms], row_format.values_of(outgoing))

        label = self.label(op, row_format)
        sent = self._fixed.send(op, label, row_format, self._received, add, send_only)

        @torch.no_grad()
        def finish() -> None:
            with sent as returned:
                rows.sum([Terms(row_format.values_of(returned), self._returns)], out)
            if self._is_bad is not None:
                # A bad id may be raised only by a later call. Until then, a NaN shows that the
                # token's result is wrong.
                out[:, 0].masked_fill_(self._is_bad, torch.nan)
            self._fixed.check()

        return finish

    def _pick(self, ids: Tensor) -> None:
        """Finds the token for each outgoing row, and the rows that will return for each token."""
        fixed, size = self._fixed, self.peers.size
        fixed.watch(ids)
        self.unsent_ids = self.placement.safe(ids)
        wanted = ids.new_zeros((len(ids), size + 1), dtype=torch.bool)
        wanted = wanted.scatter_(1, self.placement.owners[self.unsent_ids], True)[:, :size]
        places = torch.where(wanted, wanted.cumsum(0) + (fixed.firsts - 1), -1)
        # Writes to index -1 land in the extra last entry, which is dropped.
        outgoing = places.new_full((size * fixed.block + 1,), -1)
        outgoing[places] = torch.arange(len(ids), device=ids.device)[:, None]
        self._returns = places.topk(ids.shape[1]).values if size > ids.shape[1] else places
        self._outgoing, self._sent = outgoing[:-1], wanted.sum(0)
        self._is_bad = None if ids.is_cpu else ((ids < -1) | (ids >= self.placement.count)).any(1)

    def _pick_fused(self, ids: Tensor) -> None:
        """As `_pick`, in one kernel."""
        fixed, size, ids = self._fixed, self.peers.size, ids.long().contiguous()
        self.unsent_ids, self._returns = torch.empty_like(ids), torch.empty_like(ids)
        self._outgoing, self._sent = ids.new_empty(size * fixed.block), ids.new_empty(size)
        self._is_bad = ids.new_empty(len(ids), dtype=torch.bool)
        assert self.peers.fused
        self.peers.fused(
            "outbound", max(MOST_LANES * size, len(ids)), ids, *ids.shape, self.placement.owners,
            self.placement.count, size, fixed.head, fixed.block, self.unsent_ids, self._outgoing,
            self._returns, self._sent, self._is_bad, fixed.extremes,
        )  # fmt: skip

    def _read_ids(self, token_buffer: Tensor, ids: Tensor) -> None:
        """Reads each block's row count, and converts the received ids to local expert numbers."""
        fixed, placement, size = self._fixed, self.placement, self.peers.size
        self.unsent_ids = None
        if fused := self.peers.fused:
            self._received, self.ids = self._sent.new_empty(size), self._sent.new_empty(ids.shape)
            return fused(
                "inbound", ids.numel(), token_buffer, ids.data_ptr(), token_buffer.shape[1], size,
                fixed.head, fixed.block, ids.shape[1], placement.local, placement.count,
                self._received, self.ids,
            )  # fmt: skip
        self._received = token_buffer.view(size, -1).view(torch.int32)[:, 0].long()
        is_filled = (fixed.places >= 0) & (fixed.places < self._received[:, None])
        self.ids = placement.local[placement.safe(ids.where(is_filled.view(-1, 1), -1))]
