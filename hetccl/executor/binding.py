"""A binding ties a plan to a group's links, and to the tensors that a call passes."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate, count

import torch
from torch import Tensor

from ..device.views import window
from ..link.link import Link
from ..planner.call import Call, Counts
from ..planner.steps import SCRATCH, Buffer, Fold, Operand, Part, Plan, Span


class Binding:
    """Says where in a call's tensors each operand of a plan lies.

    The tensors are plain, and in this order: the inputs, the outputs, then the scratch memory.
    A block is the part of the input or output that belongs to one rank. The input or output is one
    tensor with its blocks end to end, or is "listed": a list with a tensor for each block.

    A pairwise plan is "open": it has no block sizes. Each call gives them in `counts`, first the
    elements to send to each rank, and then the elements to receive from each.

    In a call on registered memory, the addresses of the call's tensors are followed by those that
    `planner.registered.address_exchange` describes. If the binding `has_names`, they are followed
    instead by each input's and output's name in the NICs' memory; see csrc/channel.h.
    """

    prelude: Binding | None = None

    def __init__(
        self,
        call: Call,
        plan: Plan,
        links: dict[int, Link],
        rank: int,
        size: int,
        inputs: int,
        outputs: int,
        has_names: bool = False,
    ) -> None:
        self.call, self.plan, self.links, self.size = call, plan, links, size
        self.checksum = zlib.crc32(call.signature().encode())
        self.is_open, self.needs_scratch = plan.algorithm == "pairwise", any(plan.scratch)
        self.uses_library = not all(isinstance(step, Fold) for step in plan.steps)
        # The addresses that the core needs for a call: one for each tensor or, in an open plan,
        # one for each block.
        self.place_count = 2 * size if self.is_open else inputs + outputs + self.needs_scratch
        self.tensor_count, self.input_count = inputs + outputs, inputs
        self.first_name, self.has_names = self.place_count, has_names
        self.place_count += 4 * size * (plan.algorithm == "registered")
        self.place_count += self.tensor_count * has_names
        self.output_bytes = sum(call.output_blocks(rank, size)) * call.itemsize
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

    def tensor_of(self, span: Span) -> int:
        """The index of the call's tensor that holds the span."""
        return self._tensors[span.buffer][span.block if self.is_listed(span.buffer) else 0]

    def locate(self, span: Span) -> tuple[int, int]:
        """Locates the span's first chunk: an index into the core's addresses, and a byte offset."""
        if self.is_open:
            return span.buffer * self.size + span.block, span.offset * self.call.itemsize
        if span.is_peers:
            index = self.tensor_count + 2 * span.block + span.buffer - Buffer.PEER_INPUT
            return index, span.offset * self.call.itemsize
        start = 0 if self.is_listed(span.buffer) else self._starts[span.buffer][span.block]
        return self.tensor_of(span), (start + span.offset) * self.call.itemsize

    def blocks_of_folds(self) -> Iterator[int]:
        """For each fold of an open plan: where in the counts the size of its block is."""
        forwarded = count(2 * self.size)
        for step in self.plan.steps:
            if isinstance(step, Fold):
                spans = [each for each in step.sources + step.targets if isinstance(each, Span)]
                yield self.locate(spans[0])[0] if spans else next(forwarded)

    def set_prelude(self, plan: Plan, links: dict[int, Link], forwarded: int = 0) -> None:
        """Has the host run `plan` before each call; see `Program.prelude` in csrc/program.h."""
        numbers = Call("broadcast", self.place_count + forwarded, "int64", 8)
        self.prelude = Binding(numbers, plan, links, 0, self.size, 0, 1)
        self.prelude.checksum = self.checksum

    def view(self, tensors: Sequence[Tensor], span: Span, chunk: int, length: int) -> Tensor:
        """A view of `length` elements at the span's place in `chunk`. The plan must not be open."""
        index, offset = self.locate(span)
        itemsize = self.call.itemsize
        offset += span.advance(chunk) * itemsize
        return window(tensors[index], offset, length * itemsize, self.dtype)

    def blocks(self, counts: Counts) -> Iterator[tuple[int, int, int]]:
        """For each block of an open plan: its tensor's index, and its offset and size in bytes."""
        for buffer in (Buffer.INPUT, Buffer.OUTPUT):
            offset = 0
            for block in range(self.size):
                nbytes = counts[buffer * self.size + block] * self.call.itemsize
                # A rank that gathers or scatters nothing has no tensor for these empty blocks.
                yield self.tensor_of(Span(buffer, block, 0)) if nbytes else 0, offset, nbytes
                offset += 0 if self.is_listed(buffer) else nbytes

    def is_halved(self, operand: Operand) -> bool:
        return isinstance(operand, Part) and operand.peer in self.plan.halved

    def only_copies(self, step: Fold) -> bool:
        """Whether the fold's targets get its source's very bytes."""
        return step.copies and not any(map(self.is_halved, step.sources + step.targets))

    def itemsize_to(self, peer: int) -> int:
        return self.plan.itemsize_to(peer, self.call.itemsize)

    def is_listed(self, buffer: Buffer) -> bool:
        return len(self._tensors[buffer]) > 1
