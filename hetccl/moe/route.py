"""Where one batch's tokens go. Both modes have this contract.

A rank holds a row for each token that reaches it or passes through. Those rows are its arena.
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
    """What has reached this rank, where the host knows it."""

    tokens: int
    by_expert: list[int]


class Route(ABC):
    # For each row of the arena, the local number of each of its experts; or the number of local
    # experts, for one that is not here. With `unsent_ids`, it is known once those have arrived.
    ids: Tensor
    unsent_ids: Tensor | None = None
    # The arena's rows by their source's rank and then their token, unless they lie so.
    order: Tensor | None = None
    sizes: Sizes | None = None
    # The most tokens that could have arrived.
    capacity: int

    def __init__(self, peers: Peers, placement: Placement, tokens: int) -> None:
        self.peers, self.placement, self.tokens = peers, placement, tokens
        self._last_exchange: int | None = None

    def label(self, op: Operation, row_format: RowFormat) -> Label:
        """Differs between ranks that use different routes, even if all their sizes are the same.

        It names the route by how long ago it was last used. A serial number would do as well, but
        would never repeat, so each call would miss the communicator's cache of plans.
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
    def dispatch(
        self, op: Operation, row_format: RowFormat, fill: Callable[[Tensor], None], send_only: bool
    ) -> AbstractContextManager[Tensor]:
        """Sends the rows that `fill` writes for the rank's tokens. Entering gives the arena."""

    @abstractmethod
    def combine(
        self, op: Operation, terms: Terms, out: Tensor, send_only: bool
    ) -> Callable[[], None]:
        """Sends each arena row's sum back. The call adds those of each token into `out`."""
