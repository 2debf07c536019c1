"""The parts of `hetccl bench kv` that are emulated: LLM agents, a model's KV, and slow storage."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kv.block_folder import BlockFolder
from ...kv.blockfile import Block
from ...kv.layout import Layout


class Means(NamedTuple):
    """The mean numbers of tokens in one turn of an agent's conversation."""

    context: int
    appended: int
    generated: int


# From Table 2 of DualPath (arXiv 2602.21548). Each trace is named for its longest context.
TRACES = {
    "32K": Means(17_183, 608, 148),
    "48K": Means(25_120, 474, 172),
    "64K": Means(32_721, 429, 176),
}
_VOCABULARY = 1 << 17


class Agent:
    """An LLM agent in the middle of a conversation that already has `context` tokens."""

    def __init__(self, number: int, context: int, means: Means, run: int = 0) -> None:
        self.number, self._means = number, means
        self._lengths = np.random.default_rng([number, 0])
        self.tokens = torch.from_numpy(self._lengths.integers(_VOCABULARY, size=context))
        # Every run adds the same numbers of tokens, but different tokens, so that no run finds
        # blocks that an earlier run has cached.
        self._words = np.random.default_rng([number, 1, run])

    def next_turn(self) -> tuple[Tensor, int, list[int]]:
        """Returns the next prompt, how many tokens it appends, and the answer that it will get."""
        appended, answer = (
            self._words.integers(_VOCABULARY, size=1 + int(self._lengths.exponential(mean - 0.5)))
            for mean in self._means[1:]
        )
        prompt = torch.cat([self.tokens, torch.from_numpy(appended)])
        self.tokens = torch.cat([prompt, torch.from_numpy(answer)])
        return prompt, len(appended), answer.tolist()


def agents(count: int, means: Means, run: int = 0) -> list[Agent]:
    """Makes agents whose context lengths are spread evenly around the mean, in shuffled order."""
    places = np.random.default_rng(0).permutation(count)
    return [
        Agent(n, (2 * p + 1) * means.context // count, means, run) for n, p in enumerate(places)
    ]


def kv_of(tokens: Tensor, layout: Layout) -> Tensor:
    """Made-up KV for `tokens`, indexed by layer.

    Values vary with token, position, layer and column.
    """
    (width,) = layout.shape
    rows = (tokens + torch.arange(len(tokens)) * 8191).int()
    return rows[:, None] + torch.arange(layout.layers * width).int().view(-1, 1, width)


class ThrottledBlockFolder(BlockFolder):
    """Block storage whose reads and writes take as long as on a link of `rate` bytes a second."""

    def __init__(self, folder: Path, layout: Layout, rate: float) -> None:
        super().__init__(folder, layout, None)
        self._seconds_a_piece = layout.block_tokens * layout._row_bytes / rate

    def read(self, blocks: Sequence[Block], first: int, targets: Sequence[Tensor]) -> None:
        start = time.monotonic()
        super().read(blocks, first, targets)
        self._wait(start, len(blocks) * len(targets))

    def write(self, keys: Sequence[str], first: int, layers: Sequence[Tensor]) -> int:
        start = time.monotonic()
        written = super().write(keys, first, layers)
        self._wait(start, written * len(layers))
        return written

    def _wait(self, start: float, pieces: int) -> None:
        time.sleep(max(0.0, start + pieces * self._seconds_a_piece - time.monotonic()))
