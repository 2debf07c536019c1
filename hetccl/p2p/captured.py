"""Sends and receives in a CUDA graph; csrc/p2p/captured.h says how their data moves.

The transfers that are posted with no wait or collective between them are a *batch*, which one
kernel carries out. As with NCCL's, a batch starts once all of its tensors are ready, and to wait
for one transfer is to wait for all. Each replay posts them all to their mailboxes again.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from .. import _core
from ..device.contract import DeviceBackend, Event
from ..device.graph import Graph, Part
from ..device.memory import PAGE, HostMemory
from ..executor.captured import CapturedCall, await_eager_transfers, uncapturable
from ..executor.futures import Completer
from ..executor.pending import Pending
from ..executor.stand_ins import StandIns

if TYPE_CHECKING:
    from .mailbox import Mailbox


class Placement(NamedTuple):
    """Pinned memory through which the mailbox and the kernel talk, and where the device sees it."""

    memory: HostMemory
    on_device: int


class Placements:
    """A mailbox's placements. They are reused, since to unpin memory waits for the device.

    A placement's counts go on from one graph to the next, as the mailbox may still be reading them.
    """

    def __init__(self, backend: DeviceBackend, resources: ExitStack, guard: _core.Guard) -> None:
        self._backend, self._resources = backend, resources
        self._spare: defaultdict[int, list[Placement]] = defaultdict(list)
        alarm = self.take(0)
        _core.guard_watch_alarm(guard, alarm.memory.address, alarm.memory)
        self.alarm = alarm.on_device

    def take(self, room: int) -> Placement:
        nbytes = max(PAGE, 1 << (_core.PLACEMENT_BYTES + room - 1).bit_length())
        spare = self._spare[nbytes]
        for placement in spare.copy():
            if _core.placement_is_idle(placement.memory.address):
                spare.remove(placement)
                return placement
        memory = HostMemory(nbytes)
        with self._backend.beside_capture():
            return Placement(memory, self._resources.enter_context(self._backend.pinned(memory)))

    def give_back(self, placements: list[Placement]) -> None:
        for placement in placements:
            self._spare[placement.memory.nbytes].append(placement)


class _Batch:
    """The transfers, of any groups, that one launch of the kernel carries out."""

    def __init__(self, graph: Graph, backend: DeviceBackend) -> None:
        self._graph, self._backend = graph, backend
        # The arguments of `_core.transfers_launch` for each transfer.
        self.entries: list[tuple[_core.Mailbox, bool, int, int, int, int, int]] = []
        self.stand_ins: list[StandIns] = []
        self._end: Event | None = None

    def __call__(self) -> None:
        graph, backend = self._graph, self._backend
        assert backend.driver_calls and backend.driver_calls.kernels
        graph.follow(stream := graph.own_stream())
        with backend.active(), stream.current():
            launch = backend.driver_calls.kernels.transfers.packed()
            _core.transfers_launch(launch, stream.handle, self.entries)
            for stand_ins in self.stand_ins:
                stand_ins.return_on_stream(backend)
        self._end = graph.note_call(stream)

    def end(self) -> Event:
        if not self._end:
            self._graph.follow(self._graph.own_stream())
        assert self._end
        return self._end


class _CapturedTransfer(CapturedCall):
    peer: int | None = None

    def source(self) -> int | None:
        return self.peer


class CapturedTransfers(Part):
    """One group's sends and receives in one graph."""

    def __init__(
        self, mailbox: Mailbox, backend: DeviceBackend, completer: Completer, placements: Placements
    ) -> None:
        self._mailbox, self._backend = mailbox, backend
        self._completer, self._placements = completer, placements
        # For each transfer: whether it sends, its peer, tag and bytes, and its placement's address.
        self._transfers: list[tuple[bool, int, int, int, int]] = []
        self._taken: list[Placement] = []
        weakref.finalize(self, placements.give_back, self._taken).atexit = False

    def capture(
        self, graph: Graph, stand_ins: StandIns, sends: bool, peer: int, tag: int
    ) -> Pending:
        backend, mailbox, tensor = self._backend, self._mailbox, stand_ins.plain[0]
        batch = graph.launch_posted
        if not isinstance(batch, _Batch):
            batch = _Batch(graph, backend)
        # All transfers must run at once, and each may need a multiprocessor.
        if len(batch.entries) == (
            most := min(_core.MOST_CAPTURED_TRANSFERS, backend.multiprocessors)
        ):
            why = f"a batch may have only {most}; wait for some first"
            raise uncapturable("send or receive", why)
        may_be_kept = not sends and tensor.nbytes <= _core.EAGER_BYTES
        self._taken.append(placement := self._placements.take(tensor.nbytes * may_be_kept))
        callers = backend.callers_stream()
        assert callers
        graph.own_stream().wait_stream(callers)
        places = tensor.data_ptr(), tensor.nbytes, placement.on_device, self._placements.alarm
        batch.entries.append((mailbox.core, sends, peer, *places))
        batch.stand_ins.append(stand_ins)
        graph.launch_posted = batch
        if tensor is not stand_ins.originals[0]:
            graph.held.append(stand_ins)
        self._transfers.append((sends, peer, tag, tensor.nbytes, placement.memory.address))
        held: list[Tensor] = [tensor]
        call = _CapturedTransfer(graph, backend, mailbox.health, self._completer, batch.end, held)
        call.peer = peer
        return call

    def check(self) -> None:
        self._mailbox.refuse()

    def begin_replay(self) -> None:
        try:
            await_eager_transfers(self._mailbox.health.me, not self._backend.isolates_streams)
            for transfer in self._transfers:
                self._mailbox.post_captured(*transfer)
        except BaseException as error:
            self.end_replay(error)
            raise

    def end_replay(self, error: BaseException | None) -> None:
        if error:
            self._mailbox.health.fail_on(error, "replaying a graph")
