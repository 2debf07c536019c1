"""Makes, times out and ends a group's communicators in its domain's library."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch.distributed as dist

from .. import _core
from ..bootstrap.peer_info import PeerInfo
from ..bootstrap.peer_store import PeerStore
from ..bootstrap.rendezvous import name_of, without_prefixes
from ..common.constants import SLICE_SECONDS
from ..common.log import warn_once
from ..common.torch_internals import set_timeout_of, timeout_of
from ..device.contract import Backend, DeviceBackend, Joining
from ..device.native_call import LibraryCalls
from ..fault.health import EXPLANATION_SECONDS, Deadline, Health
from ..link.link import Link
from ..planner.topology import Domain
from . import warm_up

_CLOSE_SECONDS = 10.0
_LIBRARYS_DESCRIPTORS = 16
# An aborted kernel leaves undefined data. So wait this long before aborting, to let the peers hear
# of the failure first.
_ABORT_DELAY_SECONDS = 0.3
# How long an abort waits for a thread to come out of the library.
_LEAVE_SECONDS = 1.0

# Stranded communicators: those stuck in a call that cannot be aborted, each with the call's Work if
# it is known. Their destructors would wait for ever, so this list outlives the interpreter.
_stranded: list[tuple[Any, Any]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_stranded))


def free_stranded() -> None:
    """Frees the stranded communicators whose calls have ended after all."""
    for entry in _stranded.copy():
        if entry[1] is not None and entry[1].is_completed():
            with suppress(ValueError):
                _stranded.remove(entry)


def _strand_for_ever() -> None:
    """Keeps stranded communicators for ever in a forked child, where destructors would hang."""
    _stranded[:] = [(entry, None) for entry in _stranded]


os.register_at_fork(after_in_child=_strand_for_ever)


def honoured(pg_options: Any, backend: Backend, domain: Domain, me: PeerInfo) -> Any:
    """Returns `pg_options` if they suit the domain's library. Otherwise warns and returns None."""
    kind = backend.options_type()
    if pg_options is None or (kind and isinstance(pg_options, kind) and domain.library):
        return pg_options
    warn_once(
        f"pg_options of type {type(pg_options).__qualname__} have no effect on {me}, whose library "
        f"in that group is {domain.library.name if domain.library else 'builtin'}"
    )
    return None


def _require_descriptors(count: int) -> None:
    """Raises unless `count` more files can be opened.

    Without enough descriptors, Gloo's error would mislead.
    """
    with ExitStack() as files:
        for _ in range(count):
            files.enter_context(open(os.devnull, "rb", buffering=0))


class Libraries:
    """One group's communicators in the vendor's library.

    Each is a c10d backend, and is keyed by `members`, the tuple of its ranks in the group. The
    library's own timeout is turned off, since it would end the process; hetccl times the calls.
    """

    def __init__(
        self,
        backend: Backend,
        name: str,
        store: dist.Store,
        peer_infos: Sequence[PeerInfo],
        rank: int,
        health: Health,
        pg_options: Any,
        stamp_link: Callable[[int], Link],
    ) -> None:
        self.backend, self._peer_infos = backend, peer_infos
        self._groups_store = cast(PeerStore, without_prefixes(store))
        # The store in which each communicator's members meet. The first of them serves it, since
        # another domain's rank may have finished and exited by then.
        self._stores: dict[tuple[int, ...], PeerStore] = {}
        self._name, self.rank, self._health = name, rank, health
        self._on_device = isinstance(backend, DeviceBackend)
        self._communicators: dict[tuple[int, ...], Any] = {}
        self._native: dict[tuple[int, ...], LibraryCalls | None] = {}
        self._pg_options, self._stamp_link = pg_options, stamp_link
        # For each communicator, the number of the last call that its members agreed on.
        self._agreed: dict[tuple[int, ...], int] = {}
        self._last_work: dict[tuple[int, ...], Any] = {}
        self._making = threading.Lock()
        # The communicators that have connected, by making their first call.
        self._joined: set[tuple[int, ...]] = set()
        # The communicators in which every pair of ranks has connected, for an all-to-all.
        self._meshed: set[tuple[int, ...]] = set()
        # A group of one domain queues no wait for a counter between the library's calls.
        self._connects_early = (
            backend.connects_lazily and len({info.domain for info in peer_infos}) > 1
        )
        # Whether a thread may be inside the library: to enqueue a call, and to connect.
        self.is_enqueuing = self._is_connecting = False
        self._exposed: Any = None
        # The timeout that the backend gave the exposed communicator so that it would never expire.
        # Any other value was set by the user.
        self._librarys_timeout: timedelta | None = None
        self._closer: threading.Thread | None = None

    def has_joined(self, members: tuple[int, ...]) -> bool:
        return members in self._joined

    def join(self, members: tuple[int, ...]) -> Any:
        """Returns the communicator of `members`, and connects it on first use.

        All ranks must join their communicators in the same order.
        """
        if members not in self._joined:
            self._connect(members, partial(self._first_calls, members))
            self._joined.add(members)
        return self._communicators[members]

    def needs_mesh(self, members: tuple[int, ...]) -> bool:
        """Whether `mesh` must be called before the communicator's next all-to-all."""
        return self._connects_early and members not in self._meshed

    def mesh(self, members: tuple[int, ...]) -> None:
        """Connects every pair of `members`. `join` does not, since that takes much memory."""
        self._connect(members, partial(warm_up.all_to_all, self, ranks=len(members)))
        self._meshed.add(members)

    def native_calls(self, members: tuple[int, ...]) -> LibraryCalls | None:
        """The native calls with which the core can use a communicator, if the backend has any."""
        self.join(members)
        return self._native[members]

    def check_exposed(self) -> None:
        """Raises if the user has ended a communicator that `expose` gave out."""
        for calls in self._native.values() if self._exposed else ():
            if calls:
                calls.check()

    def expose(self, members: tuple[int, ...]) -> Any:
        """Gives the user the communicator of `members`. On a device, it connects on first use."""
        library = self._make(members)
        if not self._exposed:
            self._librarys_timeout = timeout_of(library)
            self._exposed = library
        return library

    def adopt_timeout(self) -> None:
        """If the user has set a timeout on the exposed communicator, moves it to the group."""
        library = self._exposed
        if (timeout := timeout_of(library)) and timeout != self._librarys_timeout:
            set_timeout_of(library, self._librarys_timeout)
            self._health.set_timeout(timeout.total_seconds())

    def agree(self, members: tuple[int, ...], checksum: int, number: int) -> None:
        """Checks that all `members` are in the same call, before they enter a host library.

        Gloo ends the process on a message of the wrong size, and does not notice a wrong op.
        """
        if self._agreed.get(members) == number:
            return
        place, size, guard = members.index(self.rank), len(members), self._health.guard
        # In round k, each rank checks the rank 2^k places before it. After the last round, every
        # rank has been checked against all others, directly or not.
        for distance in (1 << k for k in range((size - 1).bit_length())):
            after, before = (
                self._stamp_link(members[(place + way) % size]).core
                for way in (distance, -distance)
            )
            if not _core.stamps_agree(guard, after, before, checksum, number):
                raise self._health.error()
        self._agreed[members] = number

    def abort(self) -> None:
        if self._on_device:
            self._start_closing(self._abort_all)

    def close(self) -> None:
        if self._exposed:
            # The user may have connected it.
            for store in list(self._stores.values()):
                store.hang_up()
        if self._health.failed and not self._on_device:
            return self._let_go()
        self._start_closing(self._abort_all if self._health.failed else self._shut_down_all)
        if self._closer and self._closer.is_alive():
            self._closer.join(_CLOSE_SECONDS)
        self._native.clear()

    def options(self, kind: Any, op: str | None = None, root: int | None = None) -> Any:
        """Makes c10d's options of class `kind` for one call of the library."""
        options = kind()
        # On a device, a blocking call runs on the current stream and not the library's own.
        options.asyncOp = not self._on_device
        if op:
            options.reduceOp = getattr(dist.ReduceOp, op.upper())
        if root is not None:
            options.rootRank = root
        return options

    def wait(self, work: Any, members: tuple[int, ...]) -> None:
        """Waits for a library's Work. On a device, only the current stream waits."""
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
            self._health.time_out(f"{self.backend.library.name} among ranks {ranks}")
        self._health.check()

    def _first_calls(self, members: tuple[int, ...], library: Any) -> Iterator[Any]:
        assert isinstance(self.backend, DeviceBackend)
        yield from warm_up.first_call(self, library, len(members))
        self._native[members] = self.backend.library_calls(library)
        if self._connects_early:
            yield from warm_up.chunk_calls(self, library, len(members), members.index(self.rank))

    def _connect(self, members: tuple[int, ...], calls: Callable[[Any], Iterator[Any]]) -> None:
        """Makes the communicator if need be and, on a device, runs `calls` on it to their end."""
        # Connect on a thread, since a library's start-up cannot be interrupted.
        ended: Future[None] = Future()
        thread = threading.Thread(target=self._run, args=(members, calls, ended), daemon=True)
        thread.start()
        deadline = Deadline(self._health)
        while thread.is_alive():
            thread.join(SLICE_SECONDS)
            self._check(deadline, members)
        try:
            ended.result()
        except dist.DistNetworkError as error:
            first = self._peer_infos[members[0]]
            cause = f"{self._health.me} lost {first} while they joined {self.backend.library.name}"
            raise self._health.fail_unless_explained(f"{cause}: {error}", [first.rank]) from None
        except RuntimeError:
            # A library that cannot reach a dead rank may raise before the news of the death comes.
            explained_by = time.monotonic() + EXPLANATION_SECONDS
            while time.monotonic() < explained_by:
                self._health.check()
                time.sleep(0.01)
            raise

    def _run(
        self, members: tuple[int, ...], calls: Callable[[Any], Iterator[Any]], ended: Future[None]
    ) -> None:
        backend, self._is_connecting = self.backend, True
        try:
            if isinstance(backend, DeviceBackend):
                backend.enter_thread()
            library = self._make(members)
            if isinstance(backend, DeviceBackend):
                with backend.stream(self._health.fail_on_device) as stream, stream.current():
                    for work in calls(library):
                        self.wait(work, members)
                        stream.synchronize()
                        self._health.check()
            ended.set_result(None)
        except Exception as error:
            ended.set_exception(error)
        finally:
            self._is_connecting = False
            if members in self._stores:
                self._stores[members].hang_up()

    def _make(self, members: tuple[int, ...]) -> Any:
        with self._making:
            if members not in self._communicators:
                _require_descriptors(len(members) + _LIBRARYS_DESCRIPTORS)
                own = self._groups_store.served_by(self._peer_infos[members[0]])
                self._stores[members] = own
                joining = Joining(
                    store=dist.PrefixStore(f"library/{name_of(members)}", own),
                    rank=members.index(self.rank),
                    size=len(members),
                    world_ranks=[self._peer_infos[member].rank for member in members],
                    name=f"hetccl_{self._name}_{name_of(members)}",
                    address=self._health.me.address,
                    options=self._pg_options,
                )
                self._communicators[members] = self.backend.join(joining)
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
        assert isinstance(self.backend, DeviceBackend)
        if not self.backend.can_abort:
            return _stranded.extend((each, None) for each in list(self._communicators.values()))
        self.backend.enter_thread()
        if self.is_enqueuing or self._is_connecting:
            self._await_leaving()
        for library in list(self._communicators.values()):
            library.abort()

    def _await_leaving(self) -> None:
        """Gives a thread time to leave the library, before an abort frees what the thread uses.

        `ncclCommRevoke` is meant for this, but it hangs if the driver's queue is full of calls.
        """
        deadline = time.monotonic() + _LEAVE_SECONDS
        while self.is_enqueuing or self._is_connecting:
            if time.monotonic() > deadline:
                # Nothing else could free the thread, and torch's own watchdog does the same.
                return warn_once(
                    f"{self._health.me} aborts {self.backend.library.name} while a thread is "
                    "blocked in it, which the library does not promise to survive"
                )
            time.sleep(0.005)

    def _let_go(self) -> None:
        """Drops a failed group's host communicators. That closes sockets, and frees stuck peers."""
        _stranded.extend((self._communicators[m], work) for m, work in self._last_work.items())
        self._exposed = None
        self._communicators.clear()
        free_stranded()

    def _shut_down_all(self) -> None:
        self._exposed = None
        self._native.clear()
        while self._communicators:
            self._communicators.popitem()[1].shutdown()
