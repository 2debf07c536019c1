"""The executor of a device rank. The caller enqueues a whole plan on a stream, and returns.

The stream then waits for each slot by itself, on the slot's counter. Such a wait stalls the
device's hardware queue, and can block the driver. That would hold up any copy that a send has yet
to issue. So while there is such a send, collectives are deferred: the group's submit thread
enqueues them, and waits for each slot on the host. Most receives need no such care; see Demand in
csrc/p2p/mailbox.h. On a device whose streams cannot wait for a counter, every collective that uses
a link is deferred.

A call's prelude runs on the thread that enqueues it, so even an async call may wait there for the
other ranks of its host. Deferring it instead would hide it from `torch.cuda.synchronize`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import starmap

import torch
from torch import Tensor
from torch.futures import Future

from .. import _core
from ..common.constants import SLICE_SECONDS
from ..common.latch import Latch
from ..device.contract import DeviceBackend, Event, Stream
from ..device.graph import capturing_graph
from ..device.memory import PAGE, HostMemory
from ..errors import HetcclError
from ..fault.health import Health
from ..planner.call import Counts
from ..planner.steps import Exchange, Fold
from .base import MASK, Executor, Queued
from .binding import Binding
from .futures import Completer
from .halves import Halves
from .libraries import Libraries
from .pending import Pending
from .script import Script
from .stand_ins import StandIns
from .submit_thread import SubmitThread, calls_ahead, connecting, is_still_connecting, unissued
from .workspace import Workspace

_RELEASE_SECONDS = 10.0
_NOTHING = nullcontext()
# A latch that is always set. Calls that are not deferred use it, since they never have to wait for
# the submit thread.
_ALREADY_ENQUEUED = Latch(is_set=True)

# A call as `launch` got it: its script, tensors, addresses, counts, halves and number.
_Task = tuple[Script, list[Tensor], list[int], Counts | None, Halves | None, int]


class _Queued(Queued):
    """A call that has been enqueued on a stream, or deferred to the submit thread."""

    # An event that the stream records after the call, once the call has been enqueued.
    end: Event | None = None

    def __init__(
        self,
        executor: StreamExecutor,
        number: int,
        tensors: list[Tensor],
        stand_ins: StandIns | None,
        enqueued: Latch,
    ) -> None:
        self.health, self._executor, self.number = executor.health, executor, number
        self.tensors, self.stand_ins, self.enqueued = tensors, stand_ins, enqueued
        # Whether `wait` blocks the host until the call ends. If not, it only orders the streams.
        self.waits_for_end = stand_ins is not None and stand_ins.has_cpu_tensors

    def ended(self, limit: float = 0.0) -> bool:
        is_queued = self.end is not None or self.enqueued.wait(limit)
        if not (is_queued and self._executor.wait_finished(self.number, limit)):
            # If the group has failed, raise now, and do not wait for its stream to be released.
            if limit:
                self.health.check()
            return False
        if self._executor.bound_for_host and not self.health.failed:
            self._executor.copy_back_to_host(self)
            if stand_ins := self.stand_ins:
                stand_ins.finish()
        self.tensors, self.stand_ins = [], None
        return True

    def wait(self, limit: float) -> None:
        if self.waits_for_end or limit < math.inf:
            self._block(self.ended, limit)
        elif self.end is None:
            self._block(self._is_enqueued, limit)
        self.health.check()
        assert self.end is not None
        self._executor.backend.wait_event(self.end)
        if self._executor.bound_for_host:
            self._executor.copy_back_to_host(self)
            self.health.check()
        # The caller's stream now comes after the call, so its allocator may reuse the memory.
        # Stand-ins stay until the call ends, since they may be from another stream's pool.
        self.tensors = []
        if not self.stand_ins:
            self._executor.forget(self)

    def _is_enqueued(self, limit: float) -> bool:
        # The submit thread may be stuck in the driver until the library is aborted.
        self.health.check()
        return self.enqueued.wait(limit)

    def finish(self) -> None:
        # `wait` orders only this thread's stream, so another stream could read the result early.
        self.await_end()
        self.health.check()

    def await_end(self) -> None:
        """Blocks until the call has ended, or its group has failed."""
        with suppress(HetcclError):
            self._block(self.ended, math.inf)

    def is_on_stream(self) -> bool:
        return self.end is not None and not (self.health.failed or self.waits_for_end)

    def stream_future(self, result: list[Tensor]) -> Future[list[Tensor]]:
        assert self.end is not None
        with self._executor.stream.current():
            self._executor.backend.wait_event(self.end)
            return self._executor.completer.completed(result)


class StreamExecutor(Executor):
    """Runs a device rank's collectives, on the caller's stream or on the group's own."""

    def __init__(
        self, backend: DeviceBackend, health: Health, libraries: Libraries, completer: Completer
    ) -> None:
        super().__init__(health, libraries, completer)
        self.backend = backend
        self._resources = ExitStack()
        self.stream = self._resources.enter_context(backend.stream(health.fail_on_device))
        # The stream writes each call's number here, so no thread needs the driver to see progress.
        self._finished = HostMemory(PAGE)
        self.finished_on_device = self._resources.enter_context(backend.pinned(self._finished))
        _core.guard_watch_stream(health.guard, self._finished.address, self._finished)
        # What the tables of graphs need; see Table in csrc/table.h.
        _core.guard_watch_alarm(health.guard, self._finished.address + PAGE // 2, self._finished)
        self.alarm = self.finished_on_device + PAGE // 2
        self.unwatched = self.finished_on_device + PAGE // 4
        kernels = backend.driver_calls and backend.driver_calls.kernels
        self.launch_table = kernels.steps.packed() if kernels else b""
        self.bases = backend.lasting_memory(8 * _core.MOST_BASES if kernels else 0)
        self._last_number = self._succeeded = 0
        # The stream of the last call, and the event at its end. A blocking call may have no event.
        self._last_stream: Stream | None = None
        self._last_end: Event | None = None
        self._submit_thread = SubmitThread(backend.enter_thread, health.fail_on_device)
        self._streams_can_wait = backend.can_wait(-1, MASK + 1)
        # The calls whose outputs are CPU tensors, which the host fills once the call has ended.
        self.bound_for_host: deque[_Queued] = deque()

    def compile(self, binding: Binding, workspace: Workspace) -> Script:
        with self.backend.active():
            steps = binding.plan.steps
            for members in dict.fromkeys(s.members for s in steps if not isinstance(s, Fold)):
                if not self.libraries.has_joined(members):
                    # Joining calls the library, so it must come after any deferred calls.
                    self._await_turn(calls_ahead())
                    self.libraries.join(members)
                exchanges = any(isinstance(s, Exchange) and s.members == members for s in steps)
                if exchanges and binding.call.root is None and self.libraries.needs_mesh(members):
                    self._await_turn(calls_ahead())
                    self.libraries.mesh(members)
            me, libraries, infos = self.health.me, self.libraries, self.health.peer_infos.values()
            cpu_ranks = {rank for rank, info in enumerate(infos) if not info.device}
            # A kernel that waits for a process on the same device would use up its own time slice.
            may_spin = sum(info.device == me.device for info in infos) == 1
            script = Script(binding, self.backend, libraries, workspace, me, cpu_ranks, may_spin)
        if script.in_python and not self.backend.capturing():
            with self.using_torch(self.stream):
                script.load_kernels(self.stream)
        return script

    def launch(
        self,
        compiled: Script,
        tensors: list[Tensor],
        addresses: list[int],
        counts: Counts | None,
        stand_ins: StandIns | None,
        number: int,
        wait: bool,
        halves: Halves | None = None,
    ) -> tuple[Pending, ...]:
        """Enqueues or defers a call, and returns what is left to wait for."""
        self._last_number = number = number & MASK
        if self.in_flight:
            self.reap()
        tensors = halves.tensors if halves else tensors
        task = compiled, tensors, addresses, counts, halves, number
        deferred = self.may_defer and self._needs_submit_thread(compiled, counts)
        callers = None if deferred else self.backend.callers_stream()
        # A blocking call cannot overlap the caller's other work, so it runs on the caller's stream.
        # That saves the two events that would order it with the group's stream.
        stream = callers if wait and callers else self.stream
        if stream is callers and not stand_ins and self.backend.can_wait(number, number):
            self._enqueue(task, stream)
            if self.bound_for_host:
                self.copy_back_to_host()
            self.health.check()
            return ()
        call = _Queued(self, number, tensors, stand_ins, Latch() if deferred else _ALREADY_ENQUEUED)
        if stand_ins and stand_ins.writes_to_host:
            self.bound_for_host.append(call)
            if not wait:
                self.completer.soon(call.await_end)
        start = None if callers else self.backend.record_event()
        if callers and stream is not callers:
            stream.wait_stream(callers)
        try:
            if deferred:
                # A stream that waited for a call which cannot be aborted would be stuck with it.
                call.waits_for_end |= not self.backend.can_abort
                ahead = calls_ahead() if compiled.binding.uses_library else []
                submit = partial(self._submit, task, call, start, ahead)
                self._submit_thread.defer(submit, call.enqueued)
            else:
                self._enqueue(task, stream, start, call)
        finally:
            self.in_flight.append(call)
        return (call,)

    @property
    def may_defer(self) -> bool:
        """Whether a call that is launched now might be left to the submit thread."""
        return self._is_held() or bool(connecting) or not self._streams_can_wait

    def begin_replay(self, first: int, last: int) -> Stream:
        """Orders a replay of the calls `first` to `last` after the earlier ones, on its stream."""
        stream = self.backend.callers_stream()
        assert stream
        if unissued:
            self._await_turn(calls_ahead())
        self._last_number = last
        _core.guard_enqueued(self.health.guard, last)
        if self._last_stream is not stream:
            self._follow_last_call(stream, first)
        self._last_stream, self._last_end = stream, None
        self.libraries.is_enqueuing = True
        self.libraries.check_exposed()
        return stream

    def end_replay(self, is_finished: bool) -> None:
        """`is_finished` says that the graph itself writes the number of its last call."""
        self.libraries.is_enqueuing = False
        stream, number = self._last_stream, self._last_number
        if stream and not is_finished:
            _core.queue_call(stream.signals.set, stream.handle, self.finished_on_device, number)
        if stream and not (self._streams_can_wait or self.backend.can_wait(number, number)):
            self._last_end = stream.record_event()

    def follow_overlapping(self, tensors: list[Tensor], has_stand_ins: bool) -> None:
        if not self.backend.capturing():
            super().follow_overlapping(tensors, has_stand_ins)
        elif (graph := capturing_graph()) and (stream := self.backend.callers_stream()):
            graph.follow(stream)

    @property
    def busy(self) -> bool:
        return super().busy or not self.wait_finished(self._last_number, 0.0)

    def wait_finished(self, number: int, limit: float) -> bool:
        """Waits up to `limit` seconds for the stream to finish a call, and returns whether it has.

        If a peer had failed by then, `self.health` shows it.
        """
        return _core.guard_wait_stream(self.health.guard, self._finished.address, number, limit)

    def copy_back_to_host(self, last: _Queued | None = None) -> None:
        """Fills the CPU outputs of the calls before `last`, or of all calls if `last` is None."""
        for call in self.bound_for_host.copy():
            if last and (call.number - last.number) & MASK < MASK // 2:
                break
            if call.stand_ins:
                call.await_end()

    def reap(self) -> None:
        super().reap()
        for call in self.bound_for_host.copy() if self.bound_for_host else ():
            if not call.stand_ins:
                with suppress(ValueError):
                    self.bound_for_host.remove(call)

    def has_succeeded(self, number: int) -> bool:
        # Successes are recorded as they are seen. After a failure the stream is released, and then
        # every call looks finished.
        if self.wait_finished(number & MASK, 0.0) and not self.health.failed:
            self._succeeded = max(self._succeeded, number)
        return number <= self._succeeded

    def close(self) -> bool:
        while not self.wait_finished(self._last_number, SLICE_SECONDS):
            if self.health.failed:
                self.libraries.abort()
                if not self.wait_finished(self._last_number, _RELEASE_SECONDS):
                    return False
        self._submit_thread.close()
        self.reap()
        self._resources.close()
        return True

    def _is_held(self) -> bool:
        """Whether a wait on a stream could hold up work that the host has yet to enqueue."""
        return bool(unissued) or _core.streams_must_not_wait(self.backend.isolates_streams)

    def _needs_submit_thread(self, script: Script, counts: Counts | None) -> bool:
        links, is_held = script.binding.links.values(), self._is_held()
        # A call with no links waits for no counter, so it is deferred only behind deferred calls.
        if (is_held and (links or calls_ahead())) or (links and is_still_connecting()):
            return True
        return not all(starmap(self.backend.can_wait, script.counter_ranges(counts)))

    def _await_turn(self, ahead: list[Latch]) -> None:
        """Waits until the calls `ahead` are enqueued. Their own timeouts limit this wait."""
        for issued in ahead:
            while not (issued.wait(SLICE_SECONDS) or self.health.failed):
                pass

    @contextmanager
    def using_torch(self, stream: Stream) -> Iterator[None]:
        with self.backend.active(), stream.current(), torch.inference_mode():
            yield

    def _submit(self, task: _Task, call: _Queued, start: Event | None, ahead: list[Latch]) -> None:
        # The call's timeout runs while it waits for its turn.
        _core.guard_enqueued(self.health.guard, call.number)
        self._await_turn(ahead)
        self._enqueue(task, self.stream, start, call, by_host=True)

    def _enqueue(
        self,
        task: _Task,
        stream: Stream,
        start: Event | None = None,
        call: _Queued | None = None,
        by_host: bool = False,
    ) -> None:
        """Enqueues a call after `start`. With `by_host`, this thread waits for each slot."""
        script, number = task[0], task[-1]
        stand_ins, is_finished = call and call.stand_ins, False
        is_native = not (script.in_python or stand_ins) and self.backend.is_active()
        with _NOTHING if is_native else self.using_torch(stream):
            _core.guard_enqueued(self.health.guard, number)
            try:
                if self._last_stream is not stream:
                    self._follow_last_call(stream, number)
                if start:
                    stream.wait_event(start)
                finished = 0 if stand_ins else self.finished_on_device
                queued = self.run_script(task, stream, by_host, is_native, finished)
                is_finished = queued and not stand_ins
                if queued and stand_ins:
                    stand_ins.return_on_stream(self.backend)
            except Exception as error:
                self.fail_on(error)
            finally:
                if not is_finished:
                    signal = stream.signals.set
                    _core.queue_call(signal, stream.handle, self.finished_on_device, number)
                self._last_stream, self._last_end = stream, None
                if call:
                    self._last_end = call.end = stream.record_event()

    def run_script(
        self,
        task: _Task,
        stream: Stream,
        by_host: bool,
        is_native: bool,
        finished: int,
        capture: tuple[int, ...] | None = None,
    ) -> bool:
        """Calls `_core.queue_run`. Unless the script `is_native`, `stream` must be current."""
        script, tensors, addresses, counts, halves, number = task
        if halves:
            assert counts
            enqueue = partial(
                _core.half_queue, self.health.guard, script.core, stream.signals.packed,
                stream.handle, by_host, number, addresses, counts, finished, capture,
            )  # fmt: skip
            is_sent = enqueue(halves.send, False, halves.overlaps)
            if halves.overlaps:
                halves.sent = stream.record_event()
            return is_sent and enqueue(halves.receive, True, halves.overlaps)
        try:
            self.libraries.is_enqueuing = True
            self.libraries.check_exposed()
            batch = None if is_native else script.torch_steps.for_call(stream, tensors, counts)
            return _core.queue_run(
                self.health.guard, script.core, stream.signals.packed, stream.handle, by_host,
                batch, number, addresses, counts, finished, capture,
            )  # fmt: skip
        finally:
            self.libraries.is_enqueuing = False

    def _follow_last_call(self, stream: Stream, number: int) -> None:
        """Orders `stream` after the group's last call, which was on another stream."""
        if self._last_end:
            stream.wait_event(self._last_end)
        elif self._last_stream:
            last = (number - 1) & MASK
            _core.queue_call(stream.signals.wait, stream.handle, self.finished_on_device, last)
