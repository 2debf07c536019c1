"""Carries out plans: in the core for a cache on the CPU, and on a stream for one on a device."""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ... import _core
from ...common.log import warn_once
from ...device.compiler import Kernel
from ...device.contract import DeviceBackend, Event
from ...device.memory import HostMemory, Place
from ...errors import HetcclError
from .plans import Plan, aligned
from .torch_copy import copy_with_torch
from .transfers import Blocks, Task

THREADS = 256
SOURCES = [Path(__file__).with_name(name) for name in ("items.cu", "kernel.cu")]
OPTIONS = "-std=c++17", f"-DTHREADS={THREADS}"
KERNEL = "copy_pages"
# The device memory through which KV passes on its way to or from the host.
_SCRATCH_BYTES = 16 << 20
_COPY = struct.Struct("13q")
# A process compiles the kernel once for each device. None records that the device cannot run it.
_kernels: dict[torch.device, Kernel | None] = {}
# A few threads are enough to copy at the memory's speed.
_MOST_THREADS = 4
# How many threads each running copier wants. They all share the core's pool for pages.
_threads_of, _pool_lock = WeakKeyDictionary[object, int](), threading.Lock()


@dataclass(eq=False)
class Table:
    """An array of int64 that copies can read, for as long as this object lives."""

    # On a device, this is 0 until the table has been uploaded.
    address: int
    array: Blocks
    # The device's tensor that `address` lies in. It may hold other tables too.
    on_device: Tensor | None = None


class HostCopier:
    """Copies on the calling thread, without the GIL. Only the engine's thread may use it."""

    def __init__(self, threads: int = 0) -> None:
        """A long copy is shared by `threads`, counting the caller. With 0, the cores decide."""
        self._threads = threads or min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self._tables = WeakKeyDictionary[Plan, Table]()
        self._waiting: deque[tuple[Event | None, Callable[[], None]]] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Prepares the calling thread to copy, for the length of the `with` block."""
        _ask_for_threads(self, self._threads)
        try:
            yield
        finally:
            _ask_for_threads(self, 0)

    def pinned(self, memory: HostMemory) -> AbstractContextManager[object]:
        return nullcontext()

    def callers_event(self) -> Event | None:
        """Records an event on the current stream. Any thread may call this."""
        return None

    def table(self, array: Blocks) -> Table:
        return Table(array.ctypes.data, array)

    def blocks_of(self, task: Task) -> Table:
        return self.table(task.blocks)

    def upload_tables(self) -> None:
        """Sends all new tables to the device. A copy does so itself, if nothing has yet."""

    @property
    def can_read(self) -> bool:
        """Whether it can copy straight from a neighbour's cache."""
        return True

    def gather(self, plan: Plan, blocks: Table, tokens: range, span: range, to: Place) -> None:
        """Copies the wire's bytes `span` from a cache's blocks."""
        self._run(self._words(plan, blocks, None, tokens, span, to.address))

    def scatter(self, plan: Plan, blocks: Table, tokens: range, span: range, at: Place) -> None:
        """Copies the wire's bytes `span` into a cache's blocks."""
        self._run(self._words(plan, None, blocks, tokens, span, at.address))

    def read(
        self, plan: Plan, source: Table, target: Table, tokens: range, span: range, pid: int
    ) -> None:
        """Copies straight from a peer's cache. On the CPU, `pid` is the peer's process."""
        self._run(self._words(plan, source, target, tokens, span, 0), pid)

    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        ctypes.memmove(target.address, source.address, nbytes)

    def after(self, then: Callable[[], None]) -> None:
        """Has `advance` call `then`, once all the copies so far have completed."""
        self._waiting.append((self._own_event(), then))

    def advance(self) -> bool:
        """Makes the calls that are due, in order. Returns whether there were any."""
        waiting, has_called = self._waiting, False
        while waiting and ((event := waiting[0][0]) is None or event.query()):
            waiting.popleft()[1]()
            has_called = True
        return has_called

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def _own_event(self) -> Event | None:
        return None

    def _run(self, words: tuple[int, ...], pid: int = 0) -> None:
        _core.pages_copy(_COPY.pack(*words), pid)

    def _words(
        self,
        plan: Plan,
        source: Table | None,
        target: Table | None,
        tokens: range,
        span: range,
        dense: int,
    ) -> tuple[int, ...]:
        """The fields of the `Copy` of items.cu."""
        self.upload_tables()
        if plan not in self._tables:
            # A plan outlives its transfers. In their upload, it would keep their tables' memory.
            self._tables[plan] = self.table(plan.table)
            self.upload_tables()
        return (
            self._tables[plan].address, len(plan.pairs),
            source.address if source else 0, plan.source_tokens,
            target.address if target else 0, plan.target_tokens,
            dense, span.start, plan.wire.cell_tokens, tokens.start, tokens.stop,
            plan.item_at(span.start), plan.item_at(span.stop),
        )  # fmt: skip


class StreamCopier(HostCopier):
    """Queues copies on a stream of its own, which never waits for any other work."""

    def __init__(self, backend: DeviceBackend, resources: ExitStack) -> None:
        super().__init__()
        self._backend, self._has_new_copies = backend, False
        self._stream = resources.enter_context(backend.copying_stream())

    @contextmanager
    def running(self) -> Iterator[None]:
        self._backend.enter_thread()
        with self._stream.current(), torch.inference_mode():
            try:
                yield
            finally:
                self._stream.synchronize()

    def pinned(self, memory: HostMemory) -> AbstractContextManager[object]:
        return self._backend.pinned(memory)

    def callers_event(self) -> Event:
        if self._backend.capturing():
            raise ValueError("a graph cannot capture a transfer; submit it after the capture")
        return self._backend.record_event()

    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        self._has_new_copies = True
        self._stream.copy(target, source, nbytes)

    def _own_event(self) -> Event | None:
        # Calls are made in order, so an earlier call's event covers the copies before it.
        has_new_copies, self._has_new_copies = self._has_new_copies, False
        return self._stream.record_event() if has_new_copies else None


class DeviceCopier(StreamCopier):
    """Copies a device's pages, with hetccl's kernel if the device can run that.

    The tensors that it allocates belong to its stream, so they may be freed while still in use.
    """

    def __init__(self, backend: DeviceBackend, resources: ExitStack) -> None:
        super().__init__(backend, resources)
        self.kernel, self._scratch = _kernel_of(backend), torch.empty(0, device="cpu")
        self._new_tables: list[Table] = []

    @property
    def can_read(self) -> bool:
        return bool(self.kernel)

    def table(self, array: Blocks) -> Table:
        self._new_tables.append(table := Table(0, array))
        return table

    def upload_tables(self) -> None:
        # An upload takes as long as a launch, however short it is. So the tables share one.
        if tables := self._new_tables:
            self._new_tables = []
            joined = torch.from_numpy(np.concatenate([table.array for table in tables], axis=None))
            on_device = joined.to(self._backend.device, non_blocking=True)
            address = on_device.data_ptr()
            for table in tables:
                table.address, table.on_device = address, on_device
                address += table.array.nbytes

    def gather(self, plan: Plan, blocks: Table, tokens: range, span: range, to: Place) -> None:
        if self.kernel and to.base is not None:
            return super().gather(plan, blocks, tokens, span, to)
        for part, scratch in self._parts(plan, span):
            self._on_scratch(plan, blocks, tokens, part, gathers=True)
            self.copy(to.plus(part.start - span.start), scratch, len(part))

    def scatter(self, plan: Plan, blocks: Table, tokens: range, span: range, at: Place) -> None:
        if self.kernel and at.base is not None:
            return super().scatter(plan, blocks, tokens, span, at)
        for part, scratch in self._parts(plan, span):
            self.copy(scratch, at.plus(part.start - span.start), len(part))
            self._on_scratch(plan, blocks, tokens, part, gathers=False)

    def _run(self, words: tuple[int, ...], pid: int = 0) -> None:
        assert self.kernel
        self._has_new_copies = True
        self.kernel(words[-1] - words[-2], THREADS, words)

    def _parts(self, plan: Plan, span: range) -> Iterator[tuple[range, Place]]:
        """Divides a span for the scratch. A copy engine crosses PCIe better than a kernel does."""
        nbytes = aligned(max(min(_SCRATCH_BYTES, len(span)), plan.wire.largest_piece))
        if self._scratch.numel() < nbytes:
            self._scratch = torch.empty(nbytes, dtype=torch.uint8, device=self._backend.device)
        for part in plan.wire.parts(span, nbytes):
            yield part, Place(self._scratch.data_ptr(), self._scratch)

    def _on_scratch(
        self, plan: Plan, blocks: Table, tokens: range, span: range, gathers: bool
    ) -> None:
        if self.kernel:
            source, target = (blocks, None) if gathers else (None, blocks)
            self._run(self._words(plan, source, target, tokens, span, self._scratch.data_ptr()))
        else:
            self.upload_tables()
            joined = blocks.on_device
            assert joined is not None
            first = (blocks.address - joined.data_ptr()) // joined.itemsize
            own = joined.narrow(0, first, len(blocks.array))
            self._has_new_copies = True
            copy_with_torch(plan, own, tokens, span, self._scratch, gathers)


def _ask_for_threads(copier: HostCopier, threads: int) -> None:
    with _pool_lock:
        _threads_of[copier] = threads
        _core.pages_pool_resize(max(_threads_of.values()))


def _kernel_of(backend: DeviceBackend) -> Kernel | None:
    if backend.device not in _kernels:
        kernel = None
        try:
            if compiler := backend.compiler():
                source = b"".join(path.read_bytes() for path in SOURCES)
                kernel = compiler.load(source, OPTIONS)(KERNEL)
        except HetcclError as error:
            warn_once(f"hetccl.kv uses torch's slower kernels, as its own cannot be built: {error}")
        _kernels[backend.device] = kernel
    return _kernels[backend.device]
