"""A plan tied to a group's links and to the way a call's tensors are passed."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..device.views import window
from ..link.link import Link
from ..planner.call import Call
from ..planner.steps import SCRATCH, Buffer, Operand, Part, Plan, Span


class Binding:
    """A call runs on a list of plain tensors: the inputs, the outputs, and last the scratch.

    A buffer is one tensor with its blocks end to end, or one tensor a block.
    """

    def __init__(
        self,
        call: Call,
        plan: Plan,
        links: dict[int, Link],
        rank: int,
        size: int,
        inputs: int,
        outputs: int,
    ) -> None:
        self.call, self.plan, self.links, self.size = call, plan, links, size
        self.signature = zlib.crc32(call.signature().encode())
        self.tensor_count = inputs + outputs + any(plan.scratch)
        # Data that is only moved is moved as bytes, which every library and device has.
        self.dtype: torch.dtype = getattr(torch, call.dtype) if call.op else torch.uint8
        self._tensors = {
            Buffer.INPUT: range(inputs),
            Buffer.OUTPUT: range(inputs, inputs + outputs),
        }
        self._starts = {
            Buffer.INPUT: list(accumulate(call.input_blocks(rank, size), initial=0)),
            Buffer.OUTPUT: list(accumulate(call.output_blocks(rank, size), initial=0)),
        }
        for buffer, start in zip(SCRATCH, accumulate(plan.scratch, initial=0), strict=False):
            self._tensors[buffer] = range(inputs + outputs, inputs + outputs + 1)
            self._starts[buffer] = [start]

    def locate(self, span: Span) -> tuple[int, int]:
        """Which tensor, and the offset there in bytes, for the first chunk."""
        tensors = self._tensors[span.buffer]
        if len(tensors) > 1:
            return tensors[span.block], span.offset * self.call.itemsize
        return tensors[0], (
            self._starts[span.buffer][span.block] + span.offset
        ) * self.call.itemsize

    def view(self, tensors: Sequence[Tensor], span: Span, chunk: int, length: int) -> Tensor:
        index, offset = self.locate(span)
        itemsize = self.call.itemsize
        offset += span.advance(chunk) * itemsize
        return window(tensors[index], offset, length * itemsize, self.dtype)

    def is_halved(self, operand: Operand) -> bool:
        return isinstance(operand, Part) and operand.peer in self.plan.halved

    def itemsize_to(self, peer: int) -> int:
        return self.plan.itemsize_to(peer, self.call.itemsize)

    def salt(self, operand: Operand, sends: bool) -> int:
        """An all-to-all's signature has no sizes, so each pair adds its own to the stamp."""
        if self.call.kind != "all_to_all" or isinstance(operand, Span):
            return 0
        return (self.call.sends if sends else self.call.receives)[operand.peer] & 0xFFFFFFFF

    def is_listed(self, buffer: Buffer) -> bool:
        return len(self._tensors[buffer]) > 1
