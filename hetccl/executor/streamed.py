"""The device executor: the caller queues a whole plan on a stream, and returns.

A counter wait stalls the device's hardware queue, and with it the copies that a send or receive
still has to issue. So while one of those is outstanding, a thread drives collectives instead,
waiting on the host and queuing only steps that can run. The same thread serves a device whose
streams cannot wait.
"""

from __future__ import annotations

import math
import threading
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.futures import Future

from .. import _core
from ..contracts import DeviceBackend, Event, Stream
from ..futures import SLICE_SECONDS
from ..health import Health
from ..hostdriven import Driver, host_driven
from ..memory import PAGE, HostMemory
from ..pending import Pending
from ..planner.steps import Fold, Traffic, Vendor
from ..staging import Staging
from ..survey import WORKSPACE_SLOTS
from ..topology import RING_SLOTS, Topology
from .base import Executor, Queued, Shortcut
from .binding import Binding
from .device_fold import load_kernels
from .queuing import Compiled, Means, Queuing
from .vendor import VendorCalls
from .workspace import Workspace

_MASK = 0xFFFFFFFF
_RELEASE_SECONDS = 10.0

# Where every call is driven, one thread keeps the groups' library calls in the caller's order.
_driver_of_all = Driver()


class _Queued(Queued):
    def __init__(
        self, executor: StreamExecutor, number: int, tensors: list[Tensor], staging: Staging | None
    ) -> None:
        super().__init__(executor.health)
        self._executor, self.number = executor, number
        self.tensors, self.staging = tensors, staging
        self.waits_for_end = bool(staging and staging.has_foreign)
        self.enqueued = threading.Event()
        self.end: Event | None = None

    def ended(self, limit: float = 0.0) -> bool:
        if not (self.enqueued.wait(limit) and self._executor.wait_finished(self.number, limit)):
            # A failed stream is released in its own time; a caller need not wait for that.
            if limit:
                self.health.check()
            return False
        if (staging := self.staging) and not self.health.failed:
            staging.finish()
        self.tensors, self.staging = [], None
        return True

    def wait(self, limit: float) -> None:
        if self.waits_for_end or limit < math.inf:
            self._block(self.ended, limit)
        else:
            self._block(self._is_enqueued, limit)
        self.health.check()
        assert self.end is not None
        self._executor.backend.follow(self.end)
        # The caller's stream now comes after the call, so its allocator may reuse the memory.
        self.tensors, self.staging = [], None

    def _is_enqueued(self, limit: float) -> bool:
        # The thread that queues it may be stuck in the driver until the library is aborted.
        self.health.check()
        return self.enqueued.wait(limit)

    def finish(self) -> None:
        # Not `wait`: another thread's stream orders nothing that frees the caller's tensors.
        self._block(self.ended, math.inf)
        self.health.check()

    def is_on_stream(self) -> bool:
        return self.end is not None and not (self.health.failed or self.waits_for_end)

    def stream_future(self, result: list[Tensor]) -> Future[list[Tensor]]:
        assert self.end is not None
        with self._executor.stream.current():
            self._executor.backend.follow(self.end)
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
        self._means = Means(health, vendor, self.workspace)
        # The stream writes each call's number here, so no thread needs the driver to see progress.
        self._finished = HostMemory(PAGE)
        self._finished_on_device = self._resources.enter_context(backend.pinned(self._finished))
        _core.guard_watch_stream(health.guard, self._finished.address, self._finished)
        self._last_number = self._succeeded = 0
        # Where the last call was queued, and its end. One that took the shortcut has no event.
        self._last_stream: Stream | None = None
        self._last_end: Event | None = None
        self._driver = Driver() if backend.can_wait(0, 0) else _driver_of_all
        self._last_enqueued = threading.Event()
        self._last_enqueued.set()

    def compile(self, binding: Binding) -> Compiled:
        plan = binding.plan
        with self.backend.active():
            for members in dict.fromkeys(s.members for s in plan.steps if not isinstance(s, Fold)):
                self.vendor.join(members)
        sent, taken = plan.traffic("targets"), plan.traffic("sources")
        messages = {
            peer: (sent.get(peer, Traffic()).messages, taken.get(peer, Traffic()).messages)
            for peer in binding.links
        }
        folds_on_host = not self.backend.can_fold(binding.dtype)
        if not folds_on_host:
            with self.backend.active(), self.stream.current(), torch.inference_mode():
                load_kernels(self.stream, self.backend.device, binding)
        return Compiled(binding, messages, folds_on_host)

    def capture(self, compiled: Compiled, tensors: list[Tensor]) -> None:
        """Records a call that is all the library's in the graph of the current stream."""
        with torch.inference_mode():
            for step in compiled.binding.plan.steps:
                assert not isinstance(step, Fold)
                self.vendor.run(step, 0, compiled.binding, tensors)

    def launch(
        self,
        compiled: Compiled,
        tensors: list[Tensor],
        staging: Staging | None,
        number: int,
        wait: bool,
    ) -> tuple[Pending, ...]:
        if len(tensors) < compiled.binding.tensor_count:
            tensors = [*tensors, self.scratch.tensor()]
        self._last_number = number & _MASK
        call = _Queued(self, self._last_number, tensors, staging)
        self.reap()
        self.in_flight.append(call)
        if host_driven.join_if_any() or self._join_if_waits_fail(compiled):
            start = self.backend.mark()
            # A stream that followed a call which cannot be aborted would be stuck with it.
            call.waits_for_end |= not self.backend.can_abort
            self._last_enqueued = call.enqueued
            enqueue = partial(self._enqueue, compiled, call, self.stream, start, by_host=True)
            self._driver.defer(self, self.backend.enter_thread, enqueue)
        elif wait and (callers := self.backend.callers_stream()):
            # Nothing could overlap it, so it saves two hand-overs between streams.
            self._enqueue(compiled, call, callers, None)
        else:
            self._enqueue(compiled, call, self.stream, self.backend.mark())
        return (call,)

    def shortcut(self, compiled: Compiled, like: Tensor) -> Shortcut | None:
        """A call that is all the library's goes straight there, behind the one before it."""
        binding, guard, steps = compiled.binding, self.health.guard, compiled.binding.plan.steps
        if binding.plan.algorithm != "library" or binding.dtype != like.dtype:
            return None
        if not self.backend.callers_stream():
            return None
        assert isinstance(steps[0], Vendor)
        all_reduce = self.vendor.whole_all_reduce(steps[0].members, binding.call.op)

        def is_barred() -> bool:
            # First, since a call that the driver has yet to queue will change the last stream.
            if host_driven.is_busy:
                return True
            stream, last = self._last_stream, self._last_number
            follows = stream and self.backend.is_current(stream)
            return not (follows and self.backend.can_wait(last, last + 1))

        def run(number: int, tensors: list[Tensor]) -> bool:
            if _core.guard_failure(guard):
                return False
            assert self._last_stream
            self._last_number, self._last_end = number & _MASK, None
            _core.guard_enqueued(guard, self._last_number)
            try:
                all_reduce(tensors)
            except Exception as error:
                self.fail_on(error)
                return False
            finally:
                self._last_stream.set_counter(self._finished_on_device, self._last_number)
            return True

        return Shortcut(is_barred, run)

    @property
    def busy(self) -> bool:
        return super().busy or not self.wait_finished(self._last_number, 0.0)

    def wait_finished(self, number: int, limit: float) -> bool:
        return _core.counter_wait(self._finished.address, number, limit)

    def has_succeeded(self, number: int) -> bool:
        # Remembered, since a failed stream is released, and then finishes all its calls.
        if self.wait_finished(number & _MASK, 0.0) and not self.health.failed:
            self._succeeded = max(self._succeeded, number)
        return number <= self._succeeded

    def close(self) -> bool:
        while not self.wait_finished(self._last_number, SLICE_SECONDS):
            if self.health.failed:
                self.vendor.abort()
                if not self.wait_finished(self._last_number, _RELEASE_SECONDS):
                    return False
        self._last_enqueued.wait()
        self._driver.release(self)
        self.reap()
        self._resources.close()
        self.scratch.release()
        self.workspace.release()
        return True

    def _join_if_waits_fail(self, compiled: Compiled) -> bool:
        """Claims the host thread, if the stream cannot follow the call's counters by itself."""
        for peer, messages in compiled.messages.items():
            firsts = _core.link_counts(compiled.binding.links[peer].core)
            for first, count in zip(firsts, messages, strict=True):
                if not self.backend.can_wait(first - RING_SLOTS, first + count + RING_SLOTS):
                    host_driven.join()
                    return True
        return False

    def _follow_last_call(self, stream: Stream, number: int) -> None:
        if self._last_end:
            self.backend.follow(self._last_end)
        else:
            stream.wait_counter(self._finished_on_device, (number - 1) & _MASK)

    def _enqueue(
        self,
        compiled: Compiled,
        call: _Queued,
        stream: Stream,
        start: Event | None,
        by_host: bool = False,
    ) -> None:
        with self.backend.active(), stream.current(), torch.inference_mode():
            _core.guard_enqueued(self.health.guard, call.number)
            try:
                if self._last_stream not in (None, stream):
                    self._follow_last_call(stream, call.number)
                if start:
                    self.backend.follow(start)
                Queuing(self._means, stream, compiled, call.tensors, call.number, by_host).run()
                if call.staging:
                    call.staging.return_on_stream(self.backend)
            except Exception as error:
                self.fail_on(error)
            finally:
                try:
                    stream.set_counter(self._finished_on_device, call.number)
                    call.end = self.backend.mark()
                    self._last_stream, self._last_end = stream, call.end
                finally:
                    call.enqueued.set()
