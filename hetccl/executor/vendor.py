"""One adaptor for every vendor's library, since each is a c10d backend."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ..bootstrap.peer_info import PeerInfo
from ..bootstrap.rendezvous import name_of, store_host
from ..common.constants import SLICE_SECONDS
from ..common.log import warn_once
from ..device.contract import Backend, DeviceBackend, Joining
from ..device.native_call import LibraryCalls
from ..fault.health import Deadline, Health
from ..link.link import Link
from ..planner.steps import Buffer, Exchange, Span, Vendor
from ..planner.topology import Domain
from .agreement import Agreement
from .binding import Binding

_CLOSE_SECONDS = 10.0
_LIBRARYS_DESCRIPTORS = 16
# Streams are released, and peers told, before a library's kernels are let go on with garbage.
_ABORT_DELAY_SECONDS = 0.3

# Libraries that cannot abandon a call, each with that call if it is known. A destructor would wait
# for it for ever, so this list outlives the interpreter.
_stranded: list[tuple[Any, Any]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_stranded))


def free_stranded() -> None:
    for entry in _stranded.copy():
        if entry[1] is not None and entry[1].is_completed():
            with suppress(ValueError):
                _stranded.remove(entry)


def _strand_for_ever() -> None:
    """A forked child has none of the threads that a library's destructor would wait for."""
    _stranded[:] = [(entry, None) for entry in _stranded]


os.register_at_fork(after_in_child=_strand_for_ever)


def honoured(pg_options: Any, backend: Backend, domain: Domain, me: PeerInfo) -> Any:
    """The user's options if they are for the domain's library; else none, with a warning."""
    kind = backend.options_type()
    if pg_options is None or (kind and isinstance(pg_options, kind) and domain.library):
        return pg_options
    warn_once(
        f"pg_options of type {type(pg_options).__qualname__} have no effect on {me}, whose library "
        f"in that group is {domain.library.name if domain.library else 'builtin'}"
    )
    return None


def _require_descriptors(count: int) -> None:
    """Without them, torch's store retries in silence, and Gloo blames the address."""
    with ExitStack() as files:
        for _ in range(count):
            files.enter_context(open(os.devnull, "rb", buffering=0))


def _timeout_of(library: Any) -> timedelta | None:
    """A plug-in's library need not have options."""
    return getattr(getattr(library, "options", None), "_timeout", None)


def _joined(parts: list[Tensor]) -> Tensor:
    # With `out`, so that the caller's autocast leaves the dtype alone.
    return torch.cat(parts, out=parts[0].new_empty(len(parts) * len(parts[0])))


class VendorCalls:
    """A group's communicators in its domain's library. hetccl, not the library, times them out."""

    def __init__(
        self,
        backend: Backend,
        name: str,
        store: Any,
        peer_infos: Sequence[PeerInfo],
        rank: int,
        health: Health,
        pg_options: Any,
        stamp_link: Callable[[int], Link],
    ) -> None:
        self._backend, self._store, self._peer_infos = backend, store, peer_infos
        self._name, self._rank, self._health = name, rank, health
        self._on_device = isinstance(backend, DeviceBackend)
        self._communicators: dict[tuple[int, ...], Any] = {}
        self._native: dict[tuple[int, ...], LibraryCalls | None] = {}
        self._pg_options, self._stamp_link = pg_options, stamp_link
        self._agreed: dict[tuple[int, ...], Agreement] = {}
        self._last_work: dict[tuple[int, ...], Any] = {}
        self._making = threading.Lock()
        # Those through which a call has been made.
        self._joined: set[tuple[int, ...]] = set()
        self._exposed: Any = None
        # What the backend gave the exposed library, so that it would never time out by itself.
        self._librarys_timeout: timedelta | None = None
        self._closer: threading.Thread | None = None

    def has_joined(self, members: tuple[int, ...]) -> bool:
        return members in self._joined

    def join(self, members: tuple[int, ...]) -> Any:
        """The communicator of `members`, who must all ask for theirs in the same order."""
        if members not in self._joined:
            # On a thread, since a library's start-up cannot be interrupted.
            joined: Future[None] = Future()
            thread = threading.Thread(target=self._join, args=(members, joined), daemon=True)
            thread.start()
            deadline = Deadline(self._health)
            while thread.is_alive():
                thread.join(SLICE_SECONDS)
                self._check(deadline, members)
            joined.result()
            self._joined.add(members)
        return self._communicators[members]

    def native_calls(self, members: tuple[int, ...]) -> LibraryCalls | None:
        """The same communicator, for the core to call, if the backend can arrange that."""
        if members not in self._native:
            assert isinstance(self._backend, DeviceBackend)
            self._native[members] = self._backend.library_calls(self.join(members))
        return self._native[members]

    def check_exposed(self) -> None:
        """The user may have ended the library behind hetccl's back."""
        for calls in self._native.values() if self._exposed else ():
            if calls:
                calls.check()

    def expose(self, members: tuple[int, ...]) -> Any:
        """For the user. A device's library connects only when it gets its first call."""
        library = self._make(members)
        if not self._exposed:
            self._librarys_timeout = _timeout_of(library)
            self._exposed = library
        return library

    def adopt_timeout(self) -> None:
        """A timeout that the user has set on the library itself becomes the group's."""
        library = self._exposed
        if (timeout := _timeout_of(library)) and timeout != self._librarys_timeout:
            library._set_default_timeout(self._librarys_timeout)
            self._health.set_timeout(timeout.total_seconds())

    def agree(self, members: tuple[int, ...], signature: int, number: int) -> None:
        """On the host, before a call's steps among `members`."""
        if members not in self._agreed:
            self._agreed[members] = Agreement(members, self._rank, self._stamp_link, self._health)
        self._agreed[members].reach(signature, number)

    def run(
        self, step: Vendor | Exchange, chunk: int, binding: Binding, tensors: Sequence[Tensor]
    ) -> None:
        """Returns when the call is complete on the host, or queued on a device's current stream."""
        library = self.join(step.members)
        if isinstance(step, Vendor):
            return self._collective(library, step, chunk, binding, tensors)

        def blocks(buffer: Buffer, lengths: tuple[int, ...]) -> list[Tensor]:
            # A rank that gathers or scatters nothing has no tensor to make empty views of.
            nothing = torch.empty(0, dtype=binding.dtype, device=self._backend.device)
            return [
                binding.view(tensors, Span(buffer, member, 0), 0, length) if length else nothing
                for member, length in zip(step.members, lengths, strict=True)
            ]

        receives, sends = blocks(Buffer.OUTPUT, step.receives), blocks(Buffer.INPUT, step.sends)
        options = self._options(c10d.AllToAllOptions)
        self._wait(library.alltoall(receives, sends, options), step.members)

    def abort(self) -> None:
        if self._on_device:
            self._start_closing(self._abort_all)

    def close(self) -> None:
        self._agreed.clear()
        self._native.clear()
        # The store may be a server, whose port the next world needs.
        self._store = None
        if self._health.failed and not self._on_device:
            return self._let_go()
        self._start_closing(self._abort_all if self._health.failed else self._shut_down_all)
        if self._closer and self._closer.is_alive():
            self._closer.join(_CLOSE_SECONDS)

    def _collective(
        self, library: Any, step: Vendor, chunk: int, binding: Binding, tensors: Sequence[Tensor]
    ) -> None:
        members, lacks = step.members, self._backend.library.lacks
        op = binding.call.op if step.whole else binding.call.fold_op
        root = None if step.root is None else members.index(step.root)

        def one(span: Span, shares: int = 1) -> Tensor:
            return binding.view(tensors, span, chunk, shares * step.length)

        def listed(span: Span) -> list[Tensor] | None:
            if step.whole and binding.is_listed(span.buffer):
                return [one(span._replace(block=member)) for member in members]
            return None

        def all_reduce(tensor: Tensor) -> None:
            options = self._options(c10d.AllreduceOptions, op)
            self._wait(library.allreduce([tensor], options), members)

        if step.verb == "all_reduce":
            return all_reduce(one(step.target))
        if step.verb == "broadcast":
            options = self._options(c10d.BroadcastOptions, root=root)
            work = library.broadcast([one(step.target)], options)
        elif step.verb == "reduce":
            tensor = one(step.source)
            if step.root == self._rank and step.target != step.source:
                tensor = one(step.target).copy_(tensor)
            elif step.root != self._rank and "read_only_reduce" in lacks:
                tensor = tensor.clone()
            work = library.reduce([tensor], self._options(c10d.ReduceOptions, op, root))
        elif step.verb == "all_gather":
            options = self._options(c10d.AllgatherOptions)
            if parts := listed(step.target):
                work = library.allgather([parts], [one(step.source)], options)
            else:
                gathered = one(step.target, len(members))
                work = library._allgather_base(gathered, one(step.source), options)
        else:
            parts = listed(step.source)
            whole = _joined(parts) if parts else one(step.source, len(members))
            if "reduce_scatter" in lacks:
                all_reduce(whole := whole if parts else whole.clone())
                one(step.target).copy_(whole.view(len(members), -1)[members.index(self._rank)])
                return
            options = self._options(c10d.ReduceScatterOptions, op)
            work = library._reduce_scatter_base(one(step.target), whole, options)
        self._wait(work, members)

    def _options(self, kind: Any, op: str | None = None, root: int | None = None) -> Any:
        options = kind()
        # A blocking call goes on the current stream, and not on one of the library's own.
        options.asyncOp = not self._on_device
        if op:
            options.reduceOp = getattr(dist.ReduceOp, op.upper())
        if root is not None:
            options.rootRank = root
        return options

    def _wait(self, work: Any, members: tuple[int, ...]) -> None:
        if work is None:
            return
        deadline = Deadline(self._health)
        self._last_work[members] = work
        while not self._on_device and not work.is_completed():
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=SLICE_SECONDS))
            self._check(deadline, members)
        del self._last_work[members]
        work.wait()

    def _check(self, deadline: Deadline, members: tuple[int, ...]) -> None:
        if deadline.has_passed():
            ranks = [self._peer_infos[member].rank for member in members]
            self._health.time_out(f"{self._backend.library.name} among ranks {ranks}")
        self._health.check()

    def _join(self, members: tuple[int, ...], joined: Future[None]) -> None:
        backend = self._backend
        try:
            if isinstance(backend, DeviceBackend):
                backend.enter_thread()
            library = self._make(members)
            if isinstance(backend, DeviceBackend):
                # Connecting and loading kernels must not happen behind a counter wait.
                with backend.stream(self._health.fail_on_device) as stream, stream.current():
                    warm = torch.empty(len(members), device=backend.device)
                    options = self._options(c10d.AllreduceOptions, "sum")
                    self._wait(library.allreduce([warm], options), members)
                    stream.synchronize()
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    def _make(self, members: tuple[int, ...]) -> Any:
        with self._making:
            if members not in self._communicators:
                _require_descriptors(len(members) + _LIBRARYS_DESCRIPTORS)
                # A blocking wait holds a TCPStore's one connection, which other groups need.
                own = self._store.clone() if store_host(self._store) else self._store
                joining = Joining(
                    store=dist.PrefixStore(f"library/{name_of(members)}", own),
                    rank=members.index(self._rank),
                    size=len(members),
                    world_ranks=[self._peer_infos[member].rank for member in members],
                    name=f"hetccl_{self._name}_{name_of(members)}",
                    address=self._health.me.address,
                    options=self._pg_options,
                )
                self._communicators[members] = self._backend.join(joining)
            return self._communicators[members]

    def _start_closing(self, how: Any) -> None:
        if self._communicators and not self._closer:
            self._closer = threading.Thread(target=how, name="hetccl-library", daemon=True)
            try:
                self._closer.start()
            except RuntimeError:
                # Early releases of Python 3.12 start no thread at exit.
                self._closer.run()

    def _abort_all(self) -> None:
        time.sleep(_ABORT_DELAY_SECONDS)
        for library in list(self._communicators.values()):
            if isinstance(self._backend, DeviceBackend) and self._backend.can_abort:
                self._backend.enter_thread()
                library.abort()
            elif self._on_device:
                _stranded.append((library, None))

    def _let_go(self) -> None:
        """Closing an idle one's sockets also ends the calls in which the peers are stuck."""
        _stranded.extend((self._communicators[m], work) for m, work in self._last_work.items())
        self._exposed = None
        self._communicators.clear()
        free_stranded()

    def _shut_down_all(self) -> None:
        self._exposed = None
        while self._communicators:
            self._communicators.popitem()[1].shutdown()
