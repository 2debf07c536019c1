"""What a caller asks of an endpoint, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Blocks = NDArray[np.int64]
CANCELLED = "it was cancelled"


@dataclass(frozen=True, eq=False)
class Transfer:
    """Some tokens of a request. `blocks` is the request's block table, from token 0."""

    name: str
    blocks: Sequence[int] = field(repr=False)
    tokens: range


@dataclass(frozen=True, eq=False)
class Offer(Transfer):
    """Lets one server fetch the tokens under `name`, until the lease expires."""

    lease: timedelta = timedelta(minutes=2)


@dataclass(frozen=True, eq=False)
class Fetch(Transfer):
    """Copies tokens from the offer `name`, and then releases the offer.

    `sources` has the addresses of all the workers of the server that makes the offer.
    """

    sources: Sequence[str] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Load(Transfer):
    """Reads tokens from the store. `keys` has one key for each stored block, from token 0.

    With `via`, one of the endpoints at those addresses reads the store, and forwards the KV.
    """

    keys: Sequence[Any] = field(repr=False)
    via: Sequence[str] = field(default=(), repr=False)


@dataclass(frozen=True, eq=False)
class Save(Transfer):
    """Writes the stored blocks that end within the tokens. `keys` is as for `Load`."""

    keys: Sequence[Any] = field(repr=False)


class Result(NamedTuple):
    """How a transfer has ended. The endpoint uses its blocks no more.

    `tokens` are the first of the transfer's tokens, as far as they were moved. After a fetch or a
    load, `bad_blocks` are the blocks that hold the others.
    """

    transfer: Transfer
    tokens: range
    bad_blocks: list[int]
    error: str | None


@dataclass(eq=False)
class Task:
    """A submitted transfer, with copies of the lists that its caller may go on to change."""

    transfer: Transfer
    blocks: Blocks
    # The tokens whose places it reads or writes. A save's are whole stored blocks.
    touched: range
    # Gets the task's result, on the engine's thread. It must not block.
    on_result: Callable[[Result], None]
    keys: tuple[Any, ...] = ()
    addresses: tuple[str, ...] = ()
    # The tensor that the blocks lie in, for an engine without a cache; see flat.py.
    tensor: Tensor | None = None
    # The caller's thread sets this, and may then overwrite the blocks of an offer or a save. So a
    # copy out of those blocks counts only if this is still False when the copy has completed.
    is_cancelled: bool = False
    has_ended: bool = False
    # Ends the task early, for the given reason. It is set when the task starts.
    abort: Callable[[str], None] | None = None

    @property
    def tokens(self) -> range:
        return self.transfer.tokens

    @property
    def writes(self) -> bool:
        return isinstance(self.transfer, Fetch | Load)


def are_below(blocks: Blocks, count: int) -> bool:
    """Whether all the blocks, of which there is at least one, are among a cache's `count`."""
    # Without their sign, negative numbers are too large as well.
    return int(blocks.view(np.uint64).max()) < count


def cells_of(tokens: range, cell_tokens: int) -> range:
    """The runs of `cell_tokens` tokens, counted from token 0, that hold any of `tokens`."""
    return (
        range(tokens.start // cell_tokens, -(-tokens.stop // cell_tokens)) if tokens else range(0)
    )
