"""The low-latency mode, made of torch's operations. fused_route.py has it as a GPU's kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from .fixed_buffers import FixedBuffers
from .operation import Operation
from .route import PackingRoute
from .row_format import RowFormat
from .rows import Holes, Terms


class LatencyRoute(PackingRoute):
    """A low-latency route. Its token buffer has one block from each rank."""

    def __init__(self, fixed: FixedBuffers, ids: Tensor) -> None:
        super().__init__(fixed.peers, fixed.placement, len(ids))
        fixed.check_count(len(ids))
        self.fixed, self.capacity = fixed, fixed.peers.size * fixed.most_tokens
        self._pick(ids)
        fixed.report()

    def dispatch(
        self, op: Operation, row_format: RowFormat, fill: Callable[[Tensor], None], send_only: bool
    ) -> AbstractContextManager[Tensor]:
        def pack(outgoing: Tensor) -> None:
            fill(own := row_format.empty(self.tokens, outgoing.device))
            self.peers.rows.gather(own, self._outgoing, outgoing, Holes.SKIP)
            self.fixed.write_heads(outgoing, self._sent, op.needs)

        sent = self.fixed.send(op, self.label(op, row_format), row_format, pack, send_only)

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
            self.fixed.write_heads(outgoing, self._received, op.needs)

        sent = self.fixed.send(op, self.label(op, row_format), row_format, add, send_only)

        @torch.no_grad()
        def finish() -> None:
            with sent as returned:
                rows.sum([Terms(row_format.values_of(returned), self._returns)], out)
            if self._is_bad is not None:
                # A bad id may be raised only by a later call. Until then, a NaN shows that the
                # token's result is wrong.
                out[:, 0].masked_fill_(self._is_bad, torch.nan)
            self.fixed.check()

        return finish

    def _pick(self, ids: Tensor) -> None:
        """Finds the token for each outgoing row, and the rows that will return for each token."""
        fixed, size = self.fixed, self.peers.size
        fixed.watch(ids)
        self.unsent_ids = self.placement.safe(ids)
        wanted = ids.new_zeros((len(ids), size + 1), dtype=torch.bool)
        wanted = wanted.scatter_(1, self.placement.owners[self.unsent_ids], True)[:, :size]
        places = torch.where(wanted, wanted.cumsum(0) + (fixed.firsts - 1), -1)
        # Writes to index -1 land in the extra last entry, which is dropped.
        outgoing = places.new_full((size * fixed.block + 1,), -1)
        outgoing[places] = torch.arange(len(ids), device=ids.device)[:, None]
        self._returns = places.topk(ids.shape[1]).values.flip(1) if size > ids.shape[1] else places
        self._outgoing, self._sent = outgoing[:-1], wanted.sum(0)
        self._is_bad = None if ids.is_cpu else ((ids < -1) | (ids >= self.placement.count)).any(1)

    def _read_ids(self, token_buffer: Tensor, ids: Tensor) -> None:
        """Reads each block's row count, and converts the received ids to local expert numbers."""
        fixed, placement, size = self.fixed, self.placement, self.peers.size
        self.unsent_ids = None
        self._received = token_buffer.view(size, -1).view(torch.int32)[:, 0].long()
        is_filled = (fixed.places >= 0) & (fixed.places < self._received[:, None])
        self.ids = placement.local[placement.safe(ids.where(is_filled.view(-1, 1), -1))]
