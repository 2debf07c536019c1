"""Lets an engine without a cache move the bytes of any contiguous tensor.

The *flat* geometry is the whole address space. A token is one byte, and a block's number is its
address. So a tensor's block table has the addresses of its successive runs of `BLOCK_BYTES`.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor

from ...device.memory import Place
from .copiers import StreamCopier, Table
from .geometry import Geometry, Plane, Share
from .plans import Plan
from .transfers import Blocks, Fetch, Offer, Result, Task

# A slot holds at least one block, so this is small enough for a process with little memory.
BLOCK_BYTES = 16 << 10
_ANY_BYTE = Plane("uint8", 0, block=1, head=1, token=1, element=1, heads=1, width=1, scales=(1,))
GEOMETRY = Geometry("flat", 0, 1, 1 << 63, BLOCK_BYTES, {0: Share(1, range(1), (_ANY_BYTE,))})


def offer(name: str, tensor: Tensor, on_result: Callable[[Result], None]) -> Task:
    """An offer of a tensor's bytes, whose lease never expires."""
    blocks, tokens = _blocks_of(tensor), range(tensor.nbytes)
    return Task(Offer(name, (), tokens, timedelta.max), blocks, tokens, on_result, tensor=tensor)


def fetch(name: str, source: str, tensor: Tensor, on_result: Callable[[Result], None]) -> Task:
    """A fetch, into a tensor, of an offer of as many bytes."""
    blocks, tokens = _blocks_of(tensor), range(tensor.nbytes)
    transfer = Fetch(name, (), tokens, [source])
    return Task(transfer, blocks, tokens, on_result, addresses=(source,), tensor=tensor)


def release(name: str, source: str) -> Task:
    """A fetch of nothing, which only releases the offer."""
    return fetch(name, source, torch.empty(0, device="cpu"), lambda result: None)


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


def _blocks_of(tensor: Tensor) -> Blocks:
    return np.arange(0, tensor.nbytes, BLOCK_BYTES, dtype=np.int64) + tensor.data_ptr()


def _part_of(blocks: Table, tokens: range, span: range) -> tuple[Place, int]:
    """Where some of the wire's bytes are in a tensor, and how many of them are not padding."""
    start = Place(int(blocks.array[0]) + span.start, blocks.on_device)
    return start, min(span.stop, tokens.stop) - span.start
