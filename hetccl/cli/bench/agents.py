"""What `hetccl bench kv` emulates: agents' turns, a model's KV, and a rank's link to storage."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kv.blockfile import Block
from ...kv.layout import Layout
from ...kv.shelf import Shelf


class Means(NamedTuple):
    """Tokens in a turn."""

    context: int
    appended: int
    generated: int


# From Table 2 of DualPath (arXiv 2602.21548), by the longest context.
TRACES = {
    "32K": Means(17_183, 608, 148),
    "48K": Means(25_120, 474, 172),
    "64K": Means(32_721, 429, 176),
}
_VOCABULARY = 1 << 17


class Agent:
    """One that is met in the middle of its work, with `context` tokens behind it."""

    def __init__(self, number: int, context: int, means: Means, run: int = 0) -> None:
        self.number, self._means = number, means
        self._lengths = np.random.default_rng([number, 0])
        self.tokens = torch.from_numpy(self._lengths.integers(_VOCABULARY, size=context))
        # Each run adds tokens of its own, in the same amounts, so that none finds another's blocks.
        self._words = np.random.default_rng([number, 1, run])

    def next_turn(self) -> tuple[Tensor, int, list[int]]:
        """The prompt, how many of its tokens were appended, and the answer that it will get."""
        appended, answer = (
            self._words.integers(_VOCABULARY, size=1 + int(self._lengths.exponential(mean - 0.5)))
            for mean in self._means[1:]
        )
        prompt = torch.cat([self.tokens, torch.from_numpy(appended)])
        self.tokens = torch.cat([prompt, torch.from_numpy(answer)])
        return prompt, len(appended), answer.tolist()


def agents(count: int, means: Means, run: int = 0) -> list[Agent]:
    """Their contexts are spread evenly about the mean, in no order."""
    places = np.random.default_rng(0).permutation(count)
    return [
        Agent(n, (2 * p + 1) * means.context // count, means, run) for n, p in enumerate(places)
    ]


def kv_of(tokens: Tensor, layout: Layout) -> Tensor:
    """By layer. It differs by token, position, layer and column."""
    (width,) = layout.shape
    rows = (tokens + torch.arange(len(tokens)) * 8191).int()
    return rows[:, None] + torch.arange(layout.layers * width).int().view(-1, 1, width)


class ThrottledShelf(Shelf):
    """Reads and writes each take as long as they would on a link of `rate` bytes a second."""

    def __init__(self, folder: Path, layout: Layout, rate: float) -> None:
        super().__init__(folder, layout, None)
        self._seconds_a_piece = layout.block_tokens * layout._row_bytes / rate

    def read(self, blocks: Sequence[Block], layer: int, rows: Tensor) -> None:
        start = time.monotonic()
        super().read(blocks, layer, rows)
        self._wait(start, len(blocks))

    def write(self, keys: Sequence[str], first: int, layers: Sequence[Tensor]) -> int:
        start = time.monotonic()
        written = super().write(keys, first, layers)
        self._wait(start, written * len(layers))
        return written

    def _wait(self, start: float, pieces: int) -> None:
        time.sleep(max(0.0, start + pieces * self._seconds_a_piece - time.monotonic()))
