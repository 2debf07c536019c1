"""Follows the capture and the replays of each CUDA graph that has calls of hetccl's.

A replayed call counts as any other: it has a number, takes slots, and may be answered by a peer's
eager call. So the host must know of each replay, in its order among the eager calls. torch has no
hook for that, and so four methods of `torch.cuda.CUDAGraph` are wrapped. A graph with no call of
hetccl's is left as it is.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any, TypeVar

from .contract import DeviceBackend, Event, Stream

_ATTRIBUTE = "_hetccl_graph"


class Part:
    """Something in a graph that must know of its replays, such as one group's collectives."""

    def check(self) -> None:
        """Raises if the graph cannot be replayed. No part has begun the replay yet."""

    def begin_replay(self) -> None:
        """Called just before the graph is launched on the current stream."""

    def end_replay(self, error: BaseException | None) -> None:
        """Called after every `begin_replay` that has returned, with whatever was raised since."""


_Part = TypeVar("_Part", bound=Part)


class Graph:
    """hetccl's calls in one graph. They run in the order of their capture, whatever their groups.

    CUDA may run a graph's branches one after another, in any order. Two calls on different
    branches could then wait for each other's peers.
    """

    def __init__(self) -> None:
        self.parts: dict[object, Any] = {}
        self.is_capturing, self.thread = True, threading.get_ident()
        # Launches the sends and receives that have been posted since the last call, if any have.
        self.launch_posted: Callable[[], None] | None = None
        # Tensors that a call on hetccl's stream may use until the capture ends.
        self.held: list[object] = []
        self._backend: DeviceBackend | None = None
        self._stream: Stream | None = None
        self._last: tuple[Stream, Event] | None = None
        self._resources = ExitStack()

    def part_of(self, owner: object, backend: DeviceBackend, make: Callable[[], _Part]) -> _Part:
        self._backend = backend
        part: _Part = self.parts.get(owner) or self.parts.setdefault(owner, make())
        return part

    def own_stream(self) -> Stream:
        """The stream for calls that overlap the caller's work. It is lent for the capture only."""
        assert self._backend
        if not self._stream:
            self._stream = self._resources.enter_context(self._backend.copying_stream())
        return self._stream

    def follow(self, stream: Stream) -> None:
        """Orders `stream` after all the calls that have been captured so far."""
        if self.launch_posted:
            launch, self.launch_posted = self.launch_posted, None
            launch()
        self.follow_launched(stream)

    def follow_launched(self, stream: Stream) -> None:
        """As `follow`, but leaves out the sends and receives that may still be joined by others."""
        if self._last and self._last[0] is not stream:
            stream.wait_event(self._last[1])

    def note_call(self, stream: Stream) -> Event:
        """Notes that a call has been captured on `stream`, and returns the event at its end."""
        self._last = stream, stream.record_event()
        return self._last[1]

    def end_capture(self) -> None:
        """Joins the calls that nobody has waited for, since a capture must end on one stream."""
        try:
            if self._backend and self._backend.capturing():
                stream = self._backend.callers_stream()
                assert stream
                self.follow(stream)
        finally:
            self.is_capturing, self._last, self.launch_posted = False, None, None
            _capturing.remove(self)

    def release(self) -> None:
        """Gives back what only the capture needed, once that has ended."""
        self.held.clear()
        # A replay locks its groups, and all graphs must do so in one order.
        self.parts = dict(sorted(self.parts.items(), key=lambda entry: id(entry[0])))
        self._resources.close()

    def replay(self, launch: Callable[[], None]) -> None:
        assert self._backend
        if self._backend.is_active():
            return self._replay(launch)
        with self._backend.active():
            return self._replay(launch)

    def _replay(self, launch: Callable[[], None]) -> None:
        for part in self.parts.values():
            part.check()
        begun: list[Part] = []
        error = None
        try:
            for part in self.parts.values():
                part.begin_replay()
                begun.append(part)
            launch()
        except BaseException as raised:
            error = raised
            raise
        finally:
            while begun:
                begun.pop().end_replay(error)


_capturing: list[Graph] = []


def capturing_graph() -> Graph | None:
    """The graph that the caller is capturing, or None if hetccl did not see that capture begin.

    A backward pass is captured on autograd's thread, so the thread tells only several graphs apart.
    """
    graphs = _capturing.copy()
    if len(graphs) > 1:
        graphs = [graph for graph in graphs if graph.thread == threading.get_ident()]
    return graphs[-1] if graphs else None


@cache
def follow_graphs(kind: Any) -> None:
    """Wraps the methods of `kind`, which is torch's class of graphs."""
    begin, end, replay, reset = kind.capture_begin, kind.capture_end, kind.replay, kind.reset

    @wraps(begin)
    def capture_begin(self: Any, *arguments: Any, **options: Any) -> None:
        begin(self, *arguments, **options)
        _capturing.append(graph := Graph())
        setattr(self, _ATTRIBUTE, graph)

    @wraps(end)
    def capture_end(self: Any) -> None:
        graph = getattr(self, _ATTRIBUTE, None)
        with ExitStack() as afterwards:
            if graph and graph.is_capturing:
                afterwards.callback(graph.release)
                afterwards.callback(end, self)
                graph.end_capture()
            else:
                end(self)

    @wraps(replay)
    def replay_announced(self: Any) -> None:
        graph = getattr(self, _ATTRIBUTE, None)
        if graph and graph.parts:
            graph.replay(lambda: replay(self))
        else:
            replay(self)

    @wraps(reset)
    def reset_and_forget(self: Any) -> None:
        reset(self)
        setattr(self, _ATTRIBUTE, None)

    kind.capture_begin, kind.capture_end = capture_begin, capture_end
    kind.replay, kind.reset = replay_announced, reset_and_forget
