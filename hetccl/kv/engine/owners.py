"""Which transfers own which blocks, so that none reads or writes the KV that another is writing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .transfers import Blocks, Task, cells_of


class Owners:
    """The tasks that own their blocks. Only the caller's thread uses it."""

    def __init__(self, blocks: int, block_tokens: int) -> None:
        self._block_tokens, self._owned = block_tokens, dict[Task, Blocks]()
        # For each block, how many tasks use it, and how many of those write to it.
        self._users, self._writers = np.zeros(blocks, np.int32), np.zeros(blocks, np.int32)

    def add(self, tasks: Sequence[Task]) -> None:
        """Adds all the tasks, or raises ValueError and adds none."""
        try:
            for task in tasks:
                self._add(task)
        except ValueError:
            for task in tasks:
                self.discard(task)
            raise

    def discard(self, task: Task) -> None:
        if (blocks := self._owned.pop(task, None)) is not None:
            self._count(task, blocks, -1)

    def _add(self, task: Task) -> None:
        cells = cells_of(task.touched, self._block_tokens)
        blocks = task.blocks[cells.start : cells.stop]
        if task.writes and len(set(blocks.tolist())) < len(blocks):
            raise ValueError(f"{task.transfer!r} would write twice to a block; name each only once")
        if (self._users if task.writes else self._writers)[blocks].any():
            for other in self._owned:
                if task.writes or other.writes:
                    self._require_apart(task, blocks, other)
        self._owned[task] = blocks
        self._count(task, blocks, 1)

    def _count(self, task: Task, blocks: Blocks, change: int) -> None:
        self._users[blocks] += change
        if task.writes:
            self._writers[blocks] += change

    def _require_apart(self, task: Task, blocks: Blocks, other: Task) -> None:
        """Two tasks may share a block if they use different tokens of it."""
        shared = np.intersect1d(blocks, self._owned[other], return_indices=True)
        for block, own, others in zip(*shared, strict=True):
            if not set(self._offsets(task, own)).isdisjoint(self._offsets(other, others)):
                raise ValueError(
                    f"{task.transfer!r} and {other.transfer!r} use the same tokens of block "
                    f"{block}, and one of them writes there; poll for the result of the second "
                    "before you submit the first"
                )

    def _offsets(self, task: Task, index: int) -> range:
        """The places that a task uses in one of its blocks, which count from its first."""
        size, tokens = self._block_tokens, task.touched
        start = (tokens.start // size + index) * size
        return range(max(tokens.start - start, 0), min(tokens.stop - start, size))
