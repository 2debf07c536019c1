"""A group's collectives in a CUDA graph, as its executor enqueues them.

A captured call's tables count from *bases*, which the host sets before each replay; see
csrc/table.h. So the same tables serve whatever calls and replays have come between.
"""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.futures import Future

from .. import _core
from ..bootstrap.peer_info import PeerInfo
from ..common.log import warn_once
from ..device.contract import Backend, DeviceBackend, Event, Stream
from ..device.graph import Graph, capturing_graph
from ..fault.health import Health
from ..link.link import Link
from ..planner.call import Counts
from .base import MASK
from .futures import Completer
from .halves import Halves
from .pending import Pending
from .script import Script
from .stand_ins import StandIns
from .stream import StreamExecutor

# The words of bases for a link, which has two channels.
_BASES_A_LINK = 4
# How long a replay waits for the process's transfers to be enqueued, and how often it looks.
_TRANSFER_SECONDS, _POLL_SECONDS = 0.5, 1e-4
NEEDS_WARM_UP = "it must first connect; make the same call once before the capture"


def uncapturable(what: str, why: str) -> ValueError:
    return ValueError(f"hetccl cannot capture this {what} in a graph, as {why}")


def usable_graph(what: str, backend: Backend) -> Graph:
    """The graph that is being captured. Raises unless hetccl's kernels can go into it."""
    if not (isinstance(backend, DeviceBackend) and backend.driver_calls):
        raise uncapturable(what, f"hetccl has no kernels for {backend.device.type} devices")
    if not backend.driver_calls.kernels:
        raise uncapturable(what, "hetccl's kernels could not be built; see the earlier warning")
    if not (graph := capturing_graph()):
        why = "the capture did not begin in torch.cuda.CUDAGraph, after init_process_group"
        raise uncapturable(what, why)
    return graph


def require_on_device(what: str, backend: Backend, tensors: Iterable[Tensor]) -> None:
    if any(tensor.device != backend.device for tensor in tensors):
        raise uncapturable(what, f"it has a tensor that is not on {backend.device}")


def require_stream_waits(what: str, link: Link) -> None:
    if not link.allows_stream_waits:
        why = f"the proxy for {link.peer} is a thread, which a replay could keep from running"
        raise uncapturable(what, f"{why}; use a driver that has dma-buf")


def await_eager_transfers(me: PeerInfo, receives_too: bool) -> None:
    """A replay cannot be deferred, so it gives the transfers that it could hold up time to go."""
    deadline = time.monotonic() + _TRANSFER_SECONDS
    while _core.streams_must_not_wait(not receives_too):
        if time.monotonic() > deadline:
            return warn_once(
                f"{me} replays a graph while a send or receive is waiting for its peer. That costs "
                f"{_TRANSFER_SECONDS} s, and the graph may hold the transfer up; wait for the "
                "transfer first, or post it after the replay"
            )
        time.sleep(_POLL_SECONDS)


class _Booking(NamedTuple):
    """A replay's messages, calls and bytes on one link, as a Booking of csrc/booking.h has them."""

    sent: int = 0
    received: int = 0
    calls: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


class CapturedCall(Pending):
    """An async call in a graph. To wait for it adds an edge to the graph, and never blocks."""

    def __init__(
        self,
        graph: Graph,
        backend: DeviceBackend,
        health: Health,
        completer: Completer,
        end: Callable[[], Event],
        tensors: list[Tensor],
    ) -> None:
        """`end` gives the event at the call's end. `tensors` are held until it is waited for."""
        self.health, self._graph, self._backend = health, graph, backend
        self._completer, self._end, self._tensors = completer, end, tensors
        graph.held.append(tensors)

    def ended(self) -> bool:
        return True

    def wait(self, limit: float) -> None:
        if self._graph.is_capturing:
            self._backend.wait_event(self._end())
            self._tensors.clear()

    def is_on_stream(self) -> bool:
        return self._graph.is_capturing

    def stream_future(self, result: list[Tensor]) -> Future[list[Tensor]]:
        self._end()
        with self._graph.own_stream().current():
            return self._completer.completed(result)


class Recording:
    """The collectives that one executor has put into one graph."""

    def __init__(self, executor: StreamExecutor) -> None:
        self._executor, self.calls = executor, 0
        # What a replay does on each link, and the same as the core takes it.
        self._messages: dict[Link, _Booking] = {}
        self._bookings: list[tuple[_core.Link, int, int, int, int, int]] = []
        # For each call, its Opening; see csrc/call_log.h.
        self._openings = b""
        # How many calls have tables, where the library makes the others alone; and the position of
        # the last call whose table shows it as finished.
        self._tabled = self._last_finished = 0

    def has_room_for(self, script: Script) -> bool:
        links = len(self._messages.keys() | script.binding.links.values())
        return _core.FIRST_CHANNEL_BASE + _BASES_A_LINK * links <= _core.MOST_BASES

    def capture(
        self,
        graph: Graph,
        script: Script,
        tensors: list[Tensor],
        counts: Counts | None,
        halves: Halves | None,
        stand_ins: StandIns | None,
        wait: bool,
    ) -> list[Pending]:
        """Adds a call to the graph, and returns what is left to wait for."""
        executor, backend = self._executor, self._executor.backend
        callers = backend.callers_stream()
        assert callers
        stream = callers if wait else graph.own_stream()
        graph.follow(stream)
        if stream is not callers:
            stream.wait_stream(callers)
        self.calls += 1
        with executor.using_torch(stream):
            self._enqueue(script, tensors, counts, halves, stream, is_last_step=not stand_ins)
            if stand_ins:
                stand_ins.return_on_stream(backend)
        end = graph.note_call(stream)
        if wait:
            return []
        graph.held.append(stand_ins)
        health, completer = executor.health, executor.completer
        held = halves.tensors if halves else tensors
        return [CapturedCall(graph, backend, health, completer, lambda: end, held)]

    def begin_replay(self, last_number: int) -> None:
        """Prepares the current stream for a replay whose last call has that number."""
        executor = self._executor
        if self._messages:
            await_eager_transfers(executor.health.me, receives_too=False)
        first = (last_number - self.calls + 1) & MASK
        stream = executor.begin_replay(first, last_number & MASK)
        if self._tabled:
            bases, before = executor.bases.data_ptr(), (first - 1) & MASK
            _core.queue_bases(
                executor.launch_table, stream.handle, bases, before, self._bookings,
                executor.health.guard, self._openings,
            )  # fmt: skip

    def end_replay(self, is_launched: bool) -> None:
        self._executor.end_replay(is_finished=is_launched and self._last_finished == self.calls)

    def _enqueue(
        self,
        script: Script,
        tensors: list[Tensor],
        counts: Counts | None,
        halves: Halves | None,
        stream: Stream,
        is_last_step: bool,
    ) -> None:
        """Unless the script `is_last_step` of its call, it must not show the call as finished."""
        executor, links = self._executor, script.binding.links.values()
        if not script.has_folds:
            return capture_library_calls(executor, script, tensors, counts)
        for link in links:
            self._messages.setdefault(link, _Booking())
        positions = {link: position for position, link in enumerate(self._messages)}
        channels = array("Q")
        for link in links:
            base = _core.FIRST_CHANNEL_BASE + _BASES_A_LINK * positions[link]
            booked = self._messages[link]
            channels.extend((base, booked.sent, booked.bytes_sent))
            channels.extend((base + _BASES_A_LINK // 2, booked.received, booked.bytes_received))
        opening = array("B", bytes(_core.OPENING_BYTES))
        to_fill = channels.buffer_info()[0], opening.buffer_info()[0]
        capture = executor.bases.data_ptr(), executor.alarm, self._tabled, *to_fill
        self._tabled += 1
        self._last_finished = self.calls if is_last_step else self._last_finished
        finished = executor.finished_on_device if is_last_step else executor.unwatched
        addresses = [tensor.data_ptr() for tensor in tensors]
        task = script, tensors, addresses, counts, halves, self.calls
        executor.run_script(task, stream, False, False, finished, capture)
        for index, link in enumerate(links):
            _, sent, bytes_sent, _, received, bytes_received = channels[6 * index : 6 * index + 6]
            calls = self._messages[link].calls + 1
            self._messages[link] = _Booking(sent, received, calls, bytes_sent, bytes_received)
        # Calls that the library makes alone have empty openings.
        earlier = self._openings.ljust((self.calls - 1) * _core.OPENING_BYTES, b"\0")
        self._openings = earlier + opening.tobytes()
        self._bookings = [(link.core, *messages) for link, messages in self._messages.items()]
        return None


def capture_library_calls(
    executor: StreamExecutor, script: Script, tensors: list[Tensor], counts: Counts | None
) -> None:
    """Records a call that has no folds on the current stream. It needs nothing of a replay."""
    stream = executor.backend.callers_stream()
    assert stream
    task = script, tensors, [tensor.data_ptr() for tensor in tensors], counts, None, 0
    with torch.inference_mode():
        executor.run_script(task, stream, False, False, 0)
