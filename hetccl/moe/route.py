"""The interface that the high-throughput and low-latency modes share.

A rank keeps one row for each token that reaches it or passes through it. These rows are the rank's
token buffer.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch import Tensor

from .operation import Operation
from .peers import Label, Peers
from .placement import Placement
from .row_format import RowFormat
from .rows import Terms


class Sizes(NamedTuple):
    """How many tokens have reached this rank's experts, in all and for each expert."""

    tokens: int
    by_expert: list[int]


class Route(ABC):
    """Where one batch's tokens go. A route can be used for any number of exchanges."""

    # For each row of the token buffer, its experts' local numbers (see Placement). If the route has
    # `unsent_ids`, the ids travel with the first dispatch, and `ids` is set when they arrive.
    ids: Tensor
    unsent_ids: Tensor | None = None
    # The token buffer's rows sorted by source rank and then by token, or None if already sorted.
    order: Tensor | None = None
    # None in low-latency mode, where the host never learns the sizes.
    sizes: Sizes | None = None
    # The most tokens that could have arrived.
    capacity: int

    def __init__(self, peers: Peers, placement: Placement, tokens: int) -> None:
        self.peers, self.placement, self.tokens = peers, placement, tokens
        self._last_exchange: int | None = None

    def label(self, op: Operation, row_format: RowFormat) -> Label:
        """Returns a label that differs between ranks that use different routes of equal sizes.

        The label identifies the route by how many exchanges ago it was last used. A serial number
        would never repeat, so every call would miss the communicator's cache of plans.
        """
        if self._last_exchange is None:
            which = f"with a new handle for {self.placement.count} experts"
        else:
            age = self.peers.exchanges - self._last_exchange
            which = f"with the handle last used {age} exchange{'s' * (age > 1)} ago"
        return row_format.hidden, str(row_format.dtype).removeprefix("torch."), f"{op.name} {which}"

    def note_exchange(self) -> None:
        self._last_exchange = self.peers.exchanges
        self.peers.exchanges += 1

    @abstractmethod
    def combine(
        self, op: Operation, terms: Terms, out: Tensor, send_only: bool
    ) -> Callable[[], None]:
        """Starts sending back the sum of `terms` for each row of the token buffer.

        The returned function waits, and adds up each token's returned rows into `out`.
        """


class PackingRoute(Route):
    """A route whose rows are packed, sent and unpacked in separate steps."""

    @abstractmethod
    def dispatch(
        self, op: Operation, row_format: RowFormat, fill: Callable[[Tensor], None], send_only: bool
    ) -> AbstractContextManager[Tensor]:
        """Starts sending the rows that `fill` writes for this rank's tokens.

        Entering the returned context waits for the peers' rows, and gives the token buffer.
        """
