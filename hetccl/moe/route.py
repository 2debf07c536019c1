"""Where one batch's tokens go. Both modes have this contract.

A rank holds a row for each token that reaches it or passes through. Those rows are its arena.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch import Tensor

from .peers import Peers
from .placement import Placement
from .rows import Terms
from .wire import Wire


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

    @abstractmethod
    def spread(
        self, wire: Wire, fill: Callable[[Tensor], None], send_only: bool
    ) -> AbstractContextManager[Tensor]:
        """Sends the rows that `fill` writes for the rank's tokens. Entering gives the arena."""

    @abstractmethod
    def collect(self, terms: Terms, out: Tensor, send_only: bool) -> Callable[[], None]:
        """Sends each arena row's sum back. The call adds those of each token into `out`."""
