"""Lets an engine without a cache move the bytes of any contiguous tensor.

The *flat* geometry is the whole address space. A token is one byte, and a block's number is its
address. So a tensor's block table lists addresses in the tensor that are one block apart.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor

from ...device.memory import Place
from ...planner.topology import RING_SLOTS
from .copiers import StreamCopier, Table
from .geometry import Geometry, Plane, Share
from .plans import Plan
from .transfers import Blocks, Fetch, Offer, Result, Task

# Large blocks are copied faster. But each of a link's slots holds at least one block.
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 1 << 10, 16 << 10
# Links whose slots hold one block each take at most this part of the free memory.
_LINKS_SHARE = 1 / 8
_ANY_BYTE = Plane("uint8", 0, block=1, head=1, token=1, element=1, heads=1, width=1, scales=(1,))


def block_bytes_for(links: int, free_bytes: int) -> int:
    """The size of block that lets a process make `links` links in its free buffer memory."""
    slots = max(1, links) * 2 * RING_SLOTS
    units = int(free_bytes * _LINKS_SHARE) // slots // _LEAST_BLOCK_BYTES
    return min(max(1, units) * _LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES)


class Flat:
    """The flat geometry with one size of block, and the tasks of an engine that has it."""

    def __init__(self, block_bytes: int) -> None:
        share = Share(1, range(1), (_ANY_BYTE,))
        self.geometry = Geometry("flat", 0, 1, 1 << 63, block_bytes, {0: share})

    def offer(self, name: str, tensor: Tensor, on_result: Callable[[Result], None]) -> Task:
        """An offer of a tensor's bytes, whose lease never expires."""
        blocks, tokens = self._blocks_of(tensor), range(tensor.nbytes)
        transfer = Offer(name, (), tokens, timedelta.max)
        return Task(transfer, blocks, tokens, on_result, tensor=tensor)

    def fetch(
        self, name: str, source: str, tensor: Tensor, on_result: Callable[[Result], None]
    ) -> Task:
        """A fetch, into a tensor, of an offer of as many bytes."""
        blocks, tokens = self._blocks_of(tensor), range(tensor.nbytes)
        transfer = Fetch(name, (), tokens, [source])
        return Task(transfer, blocks, tokens, on_result, addresses=(source,), tensor=tensor)

    def release(self, name: str, source: str) -> Task:
        """A fetch of nothing, which only releases the offer."""
        return self.fetch(name, source, torch.empty(0, device="cpu"), lambda result: None)

    def _blocks_of(self, tensor: Tensor) -> Blocks:
        step = self.geometry.block_tokens
        return np.arange(0, tensor.nbytes, step, dtype=np.int64) + tensor.data_ptr()


class FlatCopier(StreamCopier):
    """A device's copier for the flat geometry, where each task's tensor is on the host or device.

    The wire has a tensor's bytes in their own order, so no kernel is needed.
    """

    @property
    def can_read(self) -> bool:
        return False

    def blocks_of(self, task: Task) -> Table:
        assert task.tensor is not None
        return Table(0, task.blocks, None if task.tensor.is_cpu else task.tensor)

    def gather(self, plan: Plan, blocks: Table, tokens: range, span: range, to: Place) -> None:
        self.copy(to, *_part_of(blocks, tokens, span))

    def scatter(self, plan: Plan, blocks: Table, tokens: range, span: range, at: Place) -> None:
        target, nbytes = _part_of(blocks, tokens, span)
        self.copy(target, at, nbytes)


def _part_of(blocks: Table, tokens: range, span: range) -> tuple[Place, int]:
    """Where some of the wire's bytes are in a tensor, and how many of them are not padding."""
    start = Place(int(blocks.array[0]) + span.start, blocks.on_device)
    return start, min(span.stop, tokens.stop) - span.start
