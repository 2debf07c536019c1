"""The high-throughput mode: a token crosses to each domain once, and is distributed there.

A combine runs the same hops backwards, and adds up rows inside each domain before they cross.
hops.py works out the hops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from ..c10d.own_group import wait_for
from ..comm.requests import ALL_GATHER
from ..executor.pending import Pending
from .hops import Hop, HopTable
from .operation import GRAD_MODE, Operation
from .peers import Peers, all_to_all_rows
from .placement import Placement
from .route import PackingRoute
from .row_format import RowFormat
from .rows import Holes, Terms


class ThroughputRoute(PackingRoute):
    """A high-throughput route.

    Its token buffer holds this rank's own tokens, then the tokens received over the border, then
    the tokens received from ranks of its own domain.
    """

    def __init__(self, peers: Peers, placement: Placement, hop_table: HopTable) -> None:
        super().__init__(peers, placement, hop_table.tokens)
        self.ids, self.order, self.sizes = hop_table.ids, hop_table.order, hop_table.sizes
        self.capacity, self._hop_table = hop_table.sizes.tokens, hop_table
        # A combine must exchange needs only if the experts alone could make it need a gradient.
        # That is not so if no rank has autograd enabled, or if the dispatch already needs a
        # gradient.
        self._combine_sends_needs = hop_table.needs == GRAD_MODE

    def dispatch(
        self, op: Operation, row_format: RowFormat, fill: Callable[[Tensor], None], send_only: bool
    ) -> AbstractContextManager[Tensor]:
        peers, hop_table = self.peers, self._hop_table
        token_buffer, packed = (
            row_format.empty(len(of), peers.device) for of in (self.ids, hop_table.outgoing)
        )
        overlaps = send_only or len(hop_table.chunks) > 1
        label, is_new = self.label(op, row_format), self._last_exchange is None
        # A new route received the ranks' needs together with their ids.
        op.merge_needs([hop_table.needs] * is_new)
        self._combine_sends_needs |= op.sends_needs and not is_new
        merge_needs = self._send_needs(op, not is_new)
        fill(token_buffer[: self.tokens])

        def send(hop: Hop | None) -> tuple[Pending, ...]:
            if not hop:
                return ()
            peers.rows.gather(
                token_buffer, hop_table.outgoing[hop.out], packed[hop.out], Holes.NONE
            )
            ends = packed[hop.out], token_buffer[hop.into]
            return all_to_all_rows(hop.group, label, *ends, hop.sends, hop.receives, overlaps)

        crossings, last = [send(border) for border, _ in hop_table.chunks], list[Pending]()
        for crossing, (_, home) in zip(crossings, hop_table.chunks, strict=True):
            if home:
                wait_for(crossing)
            last += send(home) if home else crossing

        @contextmanager
        def arrival() -> Iterator[Tensor]:
            wait_for(last)
            merge_needs()
            yield token_buffer

        return arrival()

    def combine(
        self, op: Operation, terms: Terms, out: Tensor, send_only: bool
    ) -> Callable[[], None]:
        peers, hop_table, row_format = (
            self.peers,
            self._hop_table,
            RowFormat(out.shape[1], out.dtype),
        )
        sums = row_format.empty(len(self.ids) - self.tokens, peers.device)
        returned = row_format.empty(len(hop_table.outgoing), peers.device)
        both = terms, Terms(row_format.values_of(returned), hop_table.returns)
        overlaps = send_only or len(hop_table.chunks) > 1
        label, merge_needs = (
            self.label(op, row_format),
            self._send_needs(op, self._combine_sends_needs),
        )

        def send_back(hop: Hop | None, taken: tuple[Terms, ...]) -> tuple[Pending, ...]:
            if not hop:
                return ()
            own = sums[hop.into.start - self.tokens : hop.into.stop - self.tokens]
            peers.rows.sum([each.part(hop.into) for each in taken], row_format.values_of(own))
            ends = own, returned[hop.out]
            return all_to_all_rows(hop.group, label, *ends, hop.receives, hop.sends, overlaps)

        last: list[Pending] = []
        homes = [home for _, home in hop_table.chunks[1:]]
        gathering = send_back(hop_table.chunks[0][1], both[:1])
        for (border, _), following in zip(hop_table.chunks, [*homes, None], strict=True):
            # Start the next chunk's home hop before waiting for this chunk's, so that the two
            # overlap.
            earlier, gathering = gathering, send_back(following, both[:1])
            if border:
                wait_for(earlier)
            last += send_back(border, both) if border else earlier

        @torch.no_grad()
        def finish() -> None:
            wait_for(last)
            merge_needs()
            peers.rows.sum([each.part(slice(self.tokens)) for each in both], out)

        return finish

    def _send_needs(self, op: Operation, is_needed: bool) -> Callable[[], None]:
        """Starts an all-gather of `op.needs`. The returned function waits, and merges the needs."""
        if not (op.sends_needs and is_needed):
            return lambda: None
        own = torch.full((1,), op.needs, dtype=torch.int32, device=self.peers.device)
        every = own.new_empty(self.peers.size)
        parts = self.peers.everyone.collective(ALL_GATHER, [own], [every], False)

        def merge_needs() -> None:
            wait_for(parts)
            if op.reads_needs:
                op.merge_needs(every.tolist())

        return merge_needs
