"""Decides whether a graph can capture a collective, and readies the call's routine for that.

A capture makes no call, so it must not need any from the peers. It may still get a lease and make
links, since the peers' listeners answer for those. It cannot join a library.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from torch import Tensor

from .. import _core
from ..device.graph import capturing_graph
from ..executor.captured import (
    NEEDS_WARM_UP,
    capture_library_calls,
    require_on_device,
    require_stream_waits,
    uncapturable,
    usable_graph,
)
from ..executor.halves import Halves
from ..executor.pending import Pending
from ..executor.script import Script
from ..executor.stand_ins import StandIns
from ..executor.stream import StreamExecutor
from ..link.links import Links
from ..planner.call import Counts
from ..planner.topology import Lane
from .lease import Declined, Lease
from .leases import Leases
from .replays import CapturedCollectives
from .routines import Routine

if TYPE_CHECKING:
    from .launcher import Launcher


class Capturer:
    """Adds one group's collectives to graphs."""

    def __init__(self, launcher: Launcher, links: Links, leases: Leases) -> None:
        self._launcher, self._links, self._leases = launcher, links, leases
        # The group's part of each graph that still exists.
        self.parts: WeakSet[CapturedCollectives] = WeakSet()

    def pins(self, lease: Lease) -> bool:
        return any(lease in part.leases for part in list(self.parts))

    def capture(
        self,
        routine: Routine,
        given: list[Tensor],
        counts: Counts | None,
        halves: Halves | None,
        make_plain: Callable[[], tuple[list[Tensor], StandIns | None]],
        wait: bool,
    ) -> list[Pending]:
        """Adds a call to the current stream's graph, or raises ValueError with the reason."""
        launcher, call = self._launcher, routine.call
        executor, blocks = launcher.executor, counts or routine.packed.counts
        assert isinstance(executor, StreamExecutor)
        backend = executor.backend
        if call.kind == "barrier":
            raise uncapturable(call.kind, "a barrier blocks the host")
        require_on_device(call.kind, backend, given)
        if not (routine.lane or routine.binding):
            raise uncapturable(call.kind, NEEDS_WARM_UP)
        graph = capturing_graph()
        if routine.lane or routine.packed.compiled.has_folds:
            graph = usable_graph(call.kind, backend)
        script = self._script_of(routine, len(given), blocks, executor)
        tensors, stand_ins = make_plain()
        if not graph:
            # hetccl will see no replay of this graph, but the library needs nothing of the host.
            capture_library_calls(executor, script, tensors, blocks)
            if stand_ins:
                stand_ins.return_on_stream(backend)
            return []
        part = graph.part_of(launcher, backend, partial(CapturedCollectives, launcher, executor))
        if not part.recording.has_room_for(script):
            why = "the group's calls there use too many links; split the graph"
            raise uncapturable(call.kind, why)
        self.parts.add(part)
        tensors = [*tensors, *(routine.packed.scratch or ())[:1]]
        pending = part.recording.capture(graph, script, tensors, blocks, halves, stand_ins, wait)
        part.add(routine, counts)
        return pending

    def _script_of(
        self, routine: Routine, tensors: int, counts: Counts | None, executor: StreamExecutor
    ) -> Script:
        call, lane = routine.call, routine.lane
        if lane is Lane.GATEWAY:
            why = "on rails the hosts tell each other its sizes at every call"
            raise uncapturable(call.kind, why)
        if lane and not routine.packed.is_ready:
            lease = self._lease_for(routine, lane, counts)
            if not routine.has_libraries(lease, counts, executor.libraries):
                raise uncapturable(call.kind, NEEDS_WARM_UP)
            with executor.backend.beside_capture():
                routine.compile(executor, self._links, lease, True, tensors, counts)
        script: Script = routine.packed.compiled
        if not script.suits_tables:
            # A capture cannot load torch's kernels, which an eager call of the routine would need.
            routine.unbind()
            why = f"it is carried out as {call.op} of {call.dtype}, which hetccl's kernel lacks"
            raise uncapturable(call.kind, why)
        for link in script.binding.links.values():
            require_stream_waits(call.kind, link)
        return script

    def _lease_for(self, routine: Routine, lane: Lane, counts: Counts | None) -> Lease:
        kind, nbytes = routine.call.kind, routine.link_bytes(counts)
        number = _core.launch_state_read(self._launcher.state)[0] + 1
        try:
            if not (lease := self._leases.for_graph(lane, number, nbytes, kind != "all_to_all")):
                raise uncapturable(kind, NEEDS_WARM_UP)
            routine.fit(lease)
        except Declined as declined:
            raise uncapturable(kind, f"its buffers are too small: {declined.error}") from None
        return lease
