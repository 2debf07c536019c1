"""The device executor: the caller queues a whole plan on a stream, and returns.

A counter wait stalls the device's hardware queue, and with it the copies that a send or receive
still has to issue. So while one of those is outstanding, a thread drives collectives instead,
waiting on the host and queuing only steps that can run. The same thread serves a device whose
streams cannot wait. Each group has such a thread, and they take turns to enter vendors' libraries.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial

import torch
from torch import Tensor
from torch.futures import Future

from .. import _core
from ..common.constants import SLICE_SECONDS
from ..common.latch import Latch
from ..device.contract import DeviceBackend, Event, Stream
from ..device.memory import PAGE, HostMemory
from ..errors import HetcclError
from ..fault.health import Health
from ..link.budget import WORKSPACE_SLOTS
from ..planner.steps import Fold
from ..planner.topology import RING_SLOTS, Topology
from .base import MASK, Executor, Queued, Shortcut
from .binding import Binding
from .pending import Pending
from .script import Script
from .stand_ins import StandIns
from .submit_thread import SubmitThread, calls_ahead, unissued
from .vendor import VendorCalls
from .workspace import Workspace

_RELEASE_SECONDS = 10.0
_NOTHING = nullcontext()
# Calls that are queued on the caller's thread use this, since they never wait for the driver.
_ALREADY_ENQUEUED = Latch(is_set=True)


class _Queued(Queued):
    def __init__(
        self,
        executor: StreamExecutor,
        number: int,
        tensors: list[Tensor],
        stand_ins: StandIns | None,
        enqueued: Latch,
    ) -> None:
        super().__init__(executor.health)
        self._executor, self.number = executor, number
        self.tensors, self.stand_ins = tensors, stand_ins
        self.waits_for_end = bool(stand_ins and stand_ins.has_cpu_tensors)
        self.enqueued = enqueued
        self.end: Event | None = None

    def ended(self, limit: float = 0.0) -> bool:
        is_queued = self.end is not None or self.enqueued.wait(limit)
        if not (is_queued and self._executor.wait_finished(self.number, limit)):
            # A failed stream is released in its own time; a caller need not wait for that.
            if limit:
                self.health.check()
            return False
        if not self.health.failed:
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
        self._executor.copy_back_to_host(self)
        self.health.check()
        # The caller's stream now comes after the call, so its allocator may reuse the memory.
        # Stand-ins stay until the call ends, since they may be from another stream's pool.
        self.tensors = []

    def _is_enqueued(self, limit: float) -> bool:
        # The thread that queues it may be stuck in the driver until the library is aborted.
        self.health.check()
        return self.enqueued.wait(limit)

    def finish(self) -> None:
        # Not `wait`: another thread's stream orders nothing that frees the caller's tensors.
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
    def __init__(
        self, backend: DeviceBackend, topology: Topology, health: Health, vendor: VendorCalls
    ) -> None:
        super().__init__(backend, topology.scratch_bytes, health, vendor)
        self.backend = backend
        self._resources = ExitStack()
        self.stream = self._resources.enter_context(backend.stream(health.fail_on_device))
        slot_bytes = max(topology.wide_slot_bytes, topology.mesh_slot_bytes)
        self.workspace = Workspace(backend.device, WORKSPACE_SLOTS * slot_bytes)
        # The stream writes each call's number here, so no thread needs the driver to see progress.
        self._finished = HostMemory(PAGE)
        self._finished_on_device = self._resources.enter_context(backend.pinned(self._finished))
        _core.guard_watch_stream(health.guard, self._finished.address, self._finished)
        self._last_number = self._succeeded = 0
        # Where the last call was queued, and its end. A blocking one may have no event.
        self._last_stream: Stream | None = None
        self._last_end: Event | None = None
        self._submit_thread = SubmitThread(backend.enter_thread)
        self._always_waits = backend.can_wait(-1, MASK + 1)
        # The calls whose outputs are CPU tensors, which the host fills once the call has ended.
        self._bound_for_host: deque[_Queued] = deque()

    def compile(self, binding: Binding) -> Script:
        with self.backend.active():
            steps = binding.plan.steps
            for members in dict.fromkeys(s.members for s in steps if not isinstance(s, Fold)):
                if not self.vendor.has_joined(members):
                    # Joining makes a first call.
                    self._await_turn(calls_ahead())
                    self.vendor.join(members)
            script = Script(binding, self.backend, self.vendor, self.workspace)
        if script.in_python:
            with self._using_torch(self.stream):
                script.load_kernels(self.stream)
        return script

    def capture(self, script: Script, tensors: list[Tensor]) -> None:
        """Records a call that is all the library's in the graph of the current stream."""
        with torch.inference_mode():
            for step in script.binding.plan.steps:
                assert not isinstance(step, Fold)
                self.vendor.run(step, 0, script.binding, tensors)

    def launch(
        self,
        compiled: Script,
        tensors: list[Tensor],
        stand_ins: StandIns | None,
        number: int,
        wait: bool,
    ) -> tuple[Pending, ...]:
        if len(tensors) < compiled.binding.tensor_count:
            tensors = [*tensors, self.scratch.tensor()]
        self._last_number = number = number & MASK
        if self.in_flight:
            self.reap()
        deferred = bool(unissued or not self._always_waits) and self._needs_submit_thread(compiled)
        # Nothing could overlap a blocking call, so this saves two hand-overs between streams.
        callers = self.backend.callers_stream() if wait and not deferred else None
        if callers and not stand_ins and self.backend.can_wait(number, number):
            self._enqueue(compiled, tensors, number, callers)
            if self._bound_for_host:
                self.copy_back_to_host()
            self.health.check()
            return ()
        call = _Queued(self, number, tensors, stand_ins, Latch() if deferred else _ALREADY_ENQUEUED)
        if stand_ins and stand_ins.writes_to_host:
            self._bound_for_host.append(call)
            if not wait:
                self.completer.soon(call.await_end)
        start = None if callers else self.backend.record_event()
        if deferred:
            # A stream that followed a call which cannot be aborted would be stuck with it.
            call.waits_for_end |= not self.backend.can_abort
            ahead = calls_ahead() if compiled.uses_library else []
            self._submit_thread.defer(
                partial(self._submit, compiled, call, start, ahead), call.enqueued
            )
            self.in_flight.append(call)
            return (call,)
        try:
            self._enqueue(compiled, tensors, number, callers or self.stream, start, call)
        finally:
            self.in_flight.append(call)
        return (call,)

    def shortcut(self, compiled: Script) -> Shortcut | None:
        """For a call that is all the library's, which the core makes on the caller's stream."""
        backend = self.backend
        if compiled.in_python or compiled.messages or compiled.binding.tensor_count > 1:
            return None

        def is_barred() -> object:
            is_busy = self.in_flight or unissued
            return is_busy or not backend.is_active() or backend.capturing()

        def run(number: int, addresses: list[int]) -> bool:
            self._last_number, stream = number & MASK, backend.callers_stream()
            assert stream
            self._enqueue(compiled, [], self._last_number, stream, addresses=addresses)
            return not self.health.failed

        return Shortcut(is_barred, run) if self._always_waits and backend.callers_stream() else None

    @property
    def busy(self) -> bool:
        return super().busy or not self.wait_finished(self._last_number, 0.0)

    def wait_finished(self, number: int, limit: float) -> bool:
        """Afterwards the group's health shows whether a peer that fed the call had failed."""
        finished = _core.counter_wait(self._finished.address, number, limit)
        if finished:
            _core.guard_poll(self.health.guard)
        return finished

    def copy_back_to_host(self, last: _Queued | None = None) -> None:
        """Fills the CPU outputs of the calls before `last`, or else of all that were made."""
        for call in self._bound_for_host.copy():
            if last and (call.number - last.number) & MASK < MASK // 2:
                break
            if call.stand_ins:
                call.await_end()

    def reap(self) -> None:
        super().reap()
        for call in self._bound_for_host.copy() if self._bound_for_host else ():
            if not call.stand_ins:
                with suppress(ValueError):
                    self._bound_for_host.remove(call)

    def has_succeeded(self, number: int) -> bool:
        # Remembered, since a failed stream is released, and then finishes all its calls.
        if self.wait_finished(number & MASK, 0.0) and not self.health.failed:
            self._succeeded = max(self._succeeded, number)
        return number <= self._succeeded

    def close(self) -> bool:
        while not self.wait_finished(self._last_number, SLICE_SECONDS):
            if self.health.failed:
                self.vendor.abort()
                if not self.wait_finished(self._last_number, _RELEASE_SECONDS):
                    return False
        self._submit_thread.close()
        self.reap()
        self._resources.close()
        self.scratch.release()
        self.workspace.release()
        return True

    def _needs_submit_thread(self, script: Script) -> bool:
        """Whether the group's thread must issue the call, because the caller's may not."""
        # A call with no messages waits for no counter, and need only keep its place in the order.
        if unissued and (script.messages or calls_ahead()):
            return True
        for link, messages in script.messages.items():
            for first, count in zip(_core.link_counts(link.core), messages, strict=True):
                if not self.backend.can_wait(first - RING_SLOTS, first + count + RING_SLOTS):
                    return True
        return False

    def _await_turn(self, ahead: list[Latch]) -> None:
        """Each of those calls is issued in the end, if only because its group times out."""
        for issued in ahead:
            while not (issued.wait(SLICE_SECONDS) or self.health.failed):
                pass

    @contextmanager
    def _using_torch(self, stream: Stream) -> Iterator[None]:
        with self.backend.active(), stream.current(), torch.inference_mode():
            yield

    def _submit(
        self, script: Script, call: _Queued, start: Event | None, ahead: list[Latch]
    ) -> None:
        # The call's timeout runs while it waits for its turn.
        _core.guard_enqueued(self.health.guard, call.number)
        self._await_turn(ahead)
        self._enqueue(script, call.tensors, call.number, self.stream, start, call, True)

    def _enqueue(
        self,
        script: Script,
        tensors: list[Tensor],
        number: int,
        stream: Stream,
        start: Event | None = None,
        call: _Queued | None = None,
        by_host: bool = False,
        addresses: list[int] | None = None,
    ) -> None:
        """With `by_host`, this thread waits for each slot, and the stream never does."""
        guard, stand_ins, signals = self.health.guard, call and call.stand_ins, stream.signals
        is_native = not (script.in_python or stand_ins) and self.backend.is_active()
        with _NOTHING if is_native else self._using_torch(stream):
            _core.guard_enqueued(guard, number)
            try:
                if self._last_stream is not stream:
                    self._follow_last_call(stream, number)
                if start:
                    stream.wait_event(start)
                self.vendor.check_exposed()
                step = None if is_native else partial(script.queue_step, stream, tensors)
                addresses = addresses or [tensor.data_ptr() for tensor in tensors]
                queued = _core.queue_run(
                    guard, script.core, signals.packed, stream.handle, by_host, step, number,
                    addresses,
                )  # fmt: skip
                if queued and stand_ins:
                    stand_ins.return_on_stream(self.backend)
            except Exception as error:
                self.fail_on(error)
            finally:
                _core.queue_call(signals.set, stream.handle, self._finished_on_device, number)
                self._last_stream, self._last_end = stream, None
                if call:
                    self._last_end = call.end = stream.record_event()

    def _follow_last_call(self, stream: Stream, number: int) -> None:
        if self._last_end:
            stream.wait_event(self._last_end)
        elif self._last_stream:
            last = (number - 1) & MASK
            _core.queue_call(stream.signals.wait, stream.handle, self._finished_on_device, last)
