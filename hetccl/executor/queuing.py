"""Queues one call's steps on a stream: waits for slots, folds, and the counters that follow."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .. import _core
from ..contracts import Stream
from ..health import Health
from ..link import Link
from ..memory import Place
from ..planner.steps import Fold, Part
from ..topology import RING_SLOTS
from .binding import Binding
from .device_fold import DeviceFolder
from .vendor import VendorCalls
from .workspace import Workspace

_MASK = 0xFFFFFFFF


class Compiled(NamedTuple):
    binding: Binding
    # The messages that the plan sends to and takes from each peer.
    messages: dict[int, tuple[int, int]]
    folds_on_host: bool


class Means(NamedTuple):
    """What a group lends each of its calls."""

    health: Health
    vendor: VendorCalls
    workspace: Workspace


class Queuing:
    """With `by_host`, this thread waits for each slot, and the stream never does."""

    def __init__(
        self,
        means: Means,
        stream: Stream,
        compiled: Compiled,
        tensors: list[Tensor],
        number: int,
        by_host: bool,
    ) -> None:
        self._health, self._vendor, self._stream = means.health, means.vendor, stream
        self._folder = DeviceFolder(stream, means.workspace)
        self._folds_on_host = compiled.folds_on_host
        self._binding, self._tensors, self._by_host = compiled.binding, tensors, by_host
        self._stamp = _core.call_stamp(self._binding.signature, number)
        # Booked first: a long plan can fill the driver's queue, and movers must be emptying it.
        self._sent: dict[int, int] = {}
        self._taken: dict[int, int] = {}
        for peer, counts in compiled.messages.items():
            link = self._binding.links[peer]
            self._sent[peer], self._taken[peer] = _core.link_announce(link.core, *counts)

    def run(self) -> None:
        binding = self._binding
        for index, chunk in binding.plan.schedule():
            step = binding.plan.steps[index]
            if isinstance(step, Fold):
                self._fold(step, chunk)
            else:
                self._health.check()
                self._vendor.run(step, chunk, binding, self._tensors)

    def _fold(self, step: Fold, chunk: int) -> None:
        binding, stream, itemsize = self._binding, self._stream, self._binding.call.itemsize
        sides: tuple[list[Place], list[Place]] = [], []
        for sends, operands in enumerate((step.sources, step.targets)):
            for operand in operands:
                if isinstance(operand, Part):
                    sides[sends].append(self._open(operand, bool(sends)))
                    continue
                index, offset = binding.locate(operand)
                tensor = self._tensors[index]
                address = tensor.data_ptr() + offset + operand.advance(chunk) * itemsize
                sides[sends].append(Place(address, tensor))
        on_host = self._folds_on_host and not step.copies
        (self._folder.fold_on_host if on_host else self._folder.fold)(binding, step, *sides)
        for part in step.targets:
            if isinstance(part, Part) and part.last:
                link, number = binding.links[part.peer], self._sent[part.peer]
                if link.needs_descriptors:
                    descriptor = link.descriptors + number % RING_SLOTS * link.descriptor_stride
                    length = (part.offset + step.length) * binding.itemsize_to(part.peer)
                    stamp = (self._stamp + binding.salt(part, sends=True)) & _MASK
                    stream.write_64(descriptor + link.device_shift, stamp << 32 | length)
                self._sent[part.peer] = number = (number + 1) & _MASK
                stream.set_counter(link.tx_filled + link.device_shift, number)
        for part in step.sources:
            if isinstance(part, Part) and part.last:
                link = binding.links[part.peer]
                self._taken[part.peer] = number = (self._taken[part.peer] + 1) & _MASK
                stream.set_counter(link.rx_drained + link.device_shift, number)

    def _open(self, part: Part, sends: bool) -> Place:
        link = self._binding.links[part.peer]
        number = (self._sent if sends else self._taken)[part.peer]
        if not part.offset:
            if sends:
                self._await(link, link.tx_drained, number + 1 - RING_SLOTS)
            else:
                self._await(link, link.rx_filled, number + 1)
        slot = (link.tx if sends else link.rx).plus(number % RING_SLOTS * link.slot_bytes)
        return slot.plus(part.offset * self._binding.itemsize_to(part.peer))

    def _await(self, link: Link, counter: int, target: int) -> None:
        health, target = self._health, target & _MASK
        if self._by_host:
            if not _core.guard_wait_link(health.guard, link.core, counter, target):
                raise health.error()
        else:
            self._stream.wait_counter(counter + link.device_shift, target)
