"""High throughput: a token crosses to a domain once, and fans out there. Sums come back so too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from ..c10d.own_group import wait_for
from ..comm.requests import ALL_GATHER
from ..executor.pending import Pending
from .errand import GRAD_MODE, Errand
from .forwarding import Forwarding, Hop
from .peers import Peers, exchange
from .placement import Placement
from .route import Route
from .rows import Holes, Terms
from .wire import Wire


class ThroughputRoute(Route):
    """The arena has this rank's tokens, then those from abroad, then those from its domain."""

    def __init__(self, peers: Peers, placement: Placement, found: Forwarding) -> None:
        super().__init__(peers, placement, found.tokens)
        self.ids, self.order, self.sizes = found.ids, found.order, found.sizes
        self.capacity, self._found = found.sizes.tokens, found
        # Whether it may depend on the experts alone that a combine needs a gradient. If no rank
        # uses autograd, or the dispatch needs a gradient, then a combine has nothing to ask.
        self._experts_decide = found.needs == GRAD_MODE

    def spread(
        self, errand: Errand, wire: Wire, fill: Callable[[Tensor], None], send_only: bool
    ) -> AbstractContextManager[Tensor]:
        peers, found = self.peers, self._found
        arena, packed = (wire.empty(len(of), peers.device) for of in (self.ids, found.outgoing))
        overlaps = send_only or len(found.chunks) > 1
        label, is_new = self.label(errand, wire), self._last_exchange is None
        # A new route has had the ranks' needs along with their ids.
        errand.hear([found.needs] * is_new)
        self._experts_decide |= errand.tells and not is_new
        hear = self._tell(errand, not is_new)
        fill(arena[: self.tokens])

        def send(hop: Hop | None) -> tuple[Pending, ...]:
            if not hop:
                return ()
            peers.rows.gather(arena, found.outgoing[hop.out], packed[hop.out], Holes.NONE)
            ends = packed[hop.out], arena[hop.into]
            return exchange(hop.group, label, *ends, hop.sends, hop.receives, overlaps)

        crossings, last = [send(border) for border, _ in found.chunks], list[Pending]()
        for crossing, (_, home) in zip(crossings, found.chunks, strict=True):
            if home:
                wait_for(crossing)
            last += send(home) if home else crossing

        @contextmanager
        def arrival() -> Iterator[Tensor]:
            wait_for(last)
            hear()
            yield arena

        return arrival()

    def collect(
        self, errand: Errand, terms: Terms, out: Tensor, send_only: bool
    ) -> Callable[[], None]:
        peers, found, wire = self.peers, self._found, Wire(out.shape[1], out.dtype)
        sums = wire.empty(len(self.ids) - self.tokens, peers.device)
        returned = wire.empty(len(found.outgoing), peers.device)
        both = terms, Terms(wire.values_of(returned), found.returns)
        overlaps = send_only or len(found.chunks) > 1
        label, hear = self.label(errand, wire), self._tell(errand, self._experts_decide)

        def send_back(hop: Hop | None, taken: tuple[Terms, ...]) -> tuple[Pending, ...]:
            if not hop:
                return ()
            own = sums[hop.into.start - self.tokens : hop.into.stop - self.tokens]
            peers.rows.sum([each.part(hop.into) for each in taken], wire.values_of(own))
            ends = own, returned[hop.out]
            return exchange(hop.group, label, *ends, hop.receives, hop.sends, overlaps)

        last: list[Pending] = []
        homes = [home for _, home in found.chunks[1:]]
        gathering = send_back(found.chunks[0][1], both[:1])
        for (border, _), following in zip(found.chunks, [*homes, None], strict=True):
            # The next chunk is on its way while this one is waited for.
            earlier, gathering = gathering, send_back(following, both[:1])
            if border:
                wait_for(earlier)
            last += send_back(border, both) if border else earlier

        @torch.no_grad()
        def finish() -> None:
            wait_for(last)
            hear()
            peers.rows.sum([each.part(slice(self.tokens)) for each in both], out)

        return finish

    def _tell(self, errand: Errand, is_needed: bool) -> Callable[[], None]:
        """Sends the errand's needs to every rank. The call gives it those of the others."""
        if not (errand.tells and is_needed):
            return lambda: None
        own = torch.full((1,), errand.needs, dtype=torch.int32, device=self.peers.device)
        every = own.new_empty(self.peers.size)
        parts = self.peers.everyone.collective(ALL_GATHER, [own], [every], False)

        def hear() -> None:
            wait_for(parts)
            if errand.listens:
                errand.hear(every.tolist())

        return hear
