"""Sets up one RDMA link."""

from __future__ import annotations

import ctypes
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from hetccl import _core
from hetccl.backend import IpcBackend, RdmaBackend
from hetccl.bootstrap.peer_info import PeerInfo
from hetccl.common.log import warn_once
from hetccl.common.repairs import Repair
from hetccl.device.memory import PAGE, HostMemory, Place
from hetccl.errors import HetcclError
from hetccl.executor.submit_thread import deferring
from hetccl.link.link import Link, LinkError, Meeting
from hetccl.planner.topology import Lane

from .carrier import ProxyCarrier
from .exports import export
from .options import Options
from .probe import order_for
from .proxy.messages import DMA_BUF, HOST, POINTER, UNREACHED, Message, VerbsError
from .proxy.port_state import as_it_is_now
from .rails import Rails
from .sharing import SharedProxy

# How long the proxy polls before it sleeps. A 4 MiB chunk takes less at 400 Gb/s, so a busy proxy
# never waits for an interrupt.
_SPIN_SECONDS = 200e-6
_PROOF_SECONDS = 10.0
# How long the other rails get once one has passed a step. The proxy takes a late rail afterwards.
_GRACE_SECONDS = 1.0
_RETRY_SECONDS = 0.1
CLOSE_SECONDS = 10.0
# How long a link that is being repaired waits, as it closes, for the peer to take its farewell.
_FAREWELL_SECONDS = 2.0

_numbers = itertools.count()


def spin_seconds(me: PeerInfo, route: str) -> float:
    # A proxy thread must not poll, since it would keep the GIL from the program.
    return _SPIN_SECONDS if me.cores > 1 and route != POINTER else 0


class Handshake:
    """One end's part in setting up a link: allocate, open, connect, test each rail, and start.

    The two ends exchange their results after every step, so they succeed or give up together.
    """

    def __init__(
        self,
        meeting: Meeting,
        proxies: SharedProxy,
        route: str,
        options: Options,
        dead_rails: dict[tuple[str, str], str],
    ) -> None:
        """`dead_rails` maps the two GIDs of each rail that has failed a test to the reason.

        It is shared by all of the job's links, since a failing test takes seconds. The reason is ""
        for a rail that worked when it was last tried.
        """
        self._meeting, self._proxies, self._route = meeting, proxies, route
        self._options, self._dead_rails = options, dead_rails
        self._failure_handlers: dict[int, Callable[[str], None]] = {}
        self._number = -1
        # Why the link's messages may not go over TCP, and whether it may start with no rail.
        self._no_detour, self._may_start_bare = "", False
        # How the detour reaches slots in device memory.
        self._export: Message | None = None
        # Holds the lifeline's connection, which must stay open for the proxy's farewell.
        self._lifeline = ExitStack()
        self._ports: list[dict[str, Any]] = []
        self._barred: list[int] = []

    def link(self, fabrics: Sequence[Rails]) -> Link:
        """Makes the link on the first fabric that has a working rail, or raises LinkError."""
        meeting, problems = self._meeting, []
        with open(os.memfd_create("hetccl"), "r+b", buffering=0) as memory:
            self._together(lambda: self._allocate(memory.fileno()))
            self._no_detour = max(self._together(self._prepare_detour))
            for rails in fabrics:
                try:
                    proven, failed = self._test(rails, memory.fileno())
                except LinkError as error:
                    proven, failed, self._may_start_bare = [], [str(error)], False
                problems += failed
                if proven or self._may_start_bare:
                    break
                self._close()
            else:
                del self._host, self._tx
                raise LinkError(problems[0])
        self._start(proven)
        if problems:
            unit = (
                "rails"
                if len({tuple(map(str, rail)) for rail in rails}) == len(rails)
                else "queue pairs"
            )
            warn_once(
                f"rank {meeting.me.rank} uses only {len(proven)} of its "
                f"{len(proven) + len(problems)} RDMA {unit} to {meeting.peer}: {problems[0]}",
                topic="rails",
            )
        link = Link(meeting, self._host, self._tx, self._tx.plus(meeting.ring_bytes), mover=True)
        link.takes_names, link.allows_stream_waits = True, self._route != POINTER
        paths = Counter(self._ports[rail]["path"] for rail in proven)
        named = (path + f" on {count} queue pairs" * (count > 1) for path, count in paths.items())
        link.details = f"{self._route}, {' and '.join(named) or 'no rail yet'}"
        _core.link_set_doorbell(link.core, self._running.doorbell)
        meeting.resources.callback(_core.link_set_doorbell, link.core, -1)
        return link

    def _start(self, rails: list[int]) -> None:
        """Has the proxy start on the given rails, and gives it the link's lifeline."""
        meeting, proxy = self._meeting, self._running.proxy
        lifeline = self._lifeline.enter_context(meeting.more_connections(1)[0])
        proxy.repair_handlers[self._number] = self._on_repair
        self._together(
            lambda: self._ask("start", rails=rails, barred=self._barred, no_detour=self._no_detour)
        )
        lifeline.hand_over(ProxyCarrier(proxy, self._number))

    def _prepare_detour(self) -> str:
        """Returns why this end keeps the link's messages off TCP when no rail is left, or ""."""
        rank, backend, block = self._meeting.me.rank, self._meeting.backend, self._tx.base
        if self._options.forbids_tcp:
            return f"rank {rank} has {self._options.forbids_tcp}"
        if block is None:
            return ""
        # The handle is made now, since the driver may not answer once a stream waits for the link.
        cause = "its backend is no IpcBackend"
        try:
            if isinstance(backend, IpcBackend):
                self._export = export(backend, rank, backend.handle(block), block.nbytes)
                return ""
        except (RuntimeError, OSError) as error:
            cause = str(error)
        return (
            f"no other process can map rank {rank}'s slots in device memory ({cause}; "
            "HETCCL_IB_ROUTE=host moves them)"
        )

    def _on_repair(self, repair: Repair, what_happened: str, working: list[int]) -> None:
        meeting = self._meeting
        for port in map(self._ports.__getitem__, working):
            self._dead_rails[port["gid"], port["peer_gid"]] = ""
        link = f"rank {meeting.me.rank}'s {meeting.lane.value} link to {meeting.peer}"
        meeting.repairs.record(repair, f"{link} {what_happened}")

    def _allocate(self, memfd: int) -> None:
        """Starts the proxy if need be, and allocates the link's counters and slots."""
        meeting, keep = self._meeting, self._meeting.resources
        self._running = keep.enter_context(self._proxies.use(spin_seconds(meeting.me, self._route)))
        self._failure_handlers = self._running.proxy.failure_handlers
        if self._route == POINTER and meeting.lane not in (Lane.P2P, Lane.CONTROL):
            # A proxy thread needs the GIL, which the program may hold while it waits for the
            # device. So no stream may wait for the thread, even by way of another rank.
            keep.enter_context(deferring())
        nbytes = PAGE + (2 * meeting.ring_bytes if self._route == HOST else 0)
        os.ftruncate(memfd, nbytes)
        self._host = HostMemory(nbytes, memfd)
        self._tx = Place(self._host.address + PAGE)
        if self._route != HOST:
            assert isinstance(meeting.backend, RdmaBackend)
            block = keep.enter_context(meeting.backend.allocated(2 * meeting.ring_bytes))
            self._tx = Place(block.data_ptr(), block)
        # Added last and so run first: the NIC must let go of the memory before that is freed.
        keep.callback(self._close)

    def _test(self, rails: Rails, memfd: int) -> tuple[list[int], list[str]]:
        """Opens and tests the rails of one fabric, skipping those that are known to be dead.

        Returns the working rails, as indices into `self._ports`, and the problem of each other
        rail.
        """
        gids = [(mine.gid, theirs.gid) for mine, theirs in rails]
        known = self._problems(lambda: [self._dead_rails.get(pair, "") for pair in gids])
        # If RDMA has joined these ranks before, a failure of every rail is only an outage. But a
        # link that could neither take the detour nor wait for long is better made by `tcp`.
        has_worked = any(self._together(lambda: "" in map(self._dead_rails.get, gids)))
        insists = any(self._together(lambda: self._options.forbids_tcp))
        self._may_start_bare = has_worked and (insists or not self._no_detour)
        if all(known) and not self._may_start_bare:
            return [], known
        # The rails that are known to be dead are opened too, so that the proxy can take them later.
        self._ports = [
            {
                **order_for(*mine, self._options),
                "peer_gid": theirs.gid,
                "path": f"from {mine} to {theirs} of {self._meeting.peer}",
            }
            for mine, theirs in rails
        ]
        self._await_a_port()
        _, addresses = self._together(lambda: self._open(memfd))
        addresses = [None if why else each for each, why in zip(addresses, known, strict=True)]
        refused = self._problems(lambda: self._connect(addresses))
        connected = [rail for rail, each in enumerate(addresses) if each and not refused[rail]]
        unproven = self._problems(lambda: self._prove(connected))
        written = [rail for rail in connected if not unproven[rail]]
        # The peer's test writes must reach the device now, or one could overwrite a message.
        unflushed = self._problems(lambda: self._prove(written, is_flush=True))
        proven = [rail for rail in written if not unflushed[rail]]
        for rail in set(range(len(rails))).difference(proven):
            known[rail] = known[rail] or refused[rail] or unproven[rail] or unflushed[rail]
        self._barred = [rail for rail, why in enumerate(known) if UNREACHED in why]
        self._may_start_bare &= len(self._barred) < len(rails)
        # Several queue pairs may join the same two ports, each by its own path through the fabric.
        working = {gids[rail] for rail in proven}
        if working or not has_worked:
            reasons = zip(gids, known, strict=True)
            self._dead_rails.update((pair, "" if pair in working else why) for pair, why in reasons)
        return proven, [problem for problem in known if problem]

    @property
    def _patience(self) -> float:
        """The seconds for which a step waits for its first rail."""
        return _GRACE_SECONDS if self._may_start_bare else _PROOF_SECONDS

    def _await_a_port(self) -> None:
        """Outlasts a flap of all our ports, which worked when the job began, and updates GIDs."""
        deadline = time.monotonic() + self._patience
        while not any(now := [as_it_is_now(port) for port in self._ports]):
            if time.monotonic() > deadline:
                return
            self._meeting.connection.check()
            time.sleep(_RETRY_SECONDS)
        self._ports = [new or old for new, old in zip(now, self._ports, strict=True)]

    def _open(self, memfd: int) -> Any:
        """Has the proxy register the memory and create queue pairs. Returns their addresses."""
        meeting, backend, block = self._meeting, self._meeting.backend, self._tx.base
        self._number = next(_numbers)
        # Looked up late, since the link may by then serve another group.
        self._failure_handlers[self._number] = lambda cause: meeting.fail(cause)
        # The page of counters is reset for each fabric, since a failed try marks it as closed.
        ctypes.memset(self._host.address, 0, PAGE)
        _core.page_init(self._host.address)
        by_stream = bool(meeting.me.device) and meeting.lane is not Lane.CONTROL
        keeps_awake = by_stream and meeting.me.cores > 1
        with ExitStack() as until_registered:
            fds, start, flushes = [memfd], self._tx.address, False
            if block is not None and isinstance(backend, RdmaBackend):
                flushes = backend.needs_flush
                if self._route == DMA_BUF:
                    fd, start = until_registered.enter_context(backend.dma_buf(block))
                    fds.append(fd)
            return self._ask(
                "open",
                fds,
                side=meeting.dialed,
                slot_bytes=meeting.slot_bytes,
                route=self._route,
                start=start,
                export=self._export,
                flushes=flushes,
                is_relaxed=self._options.is_relaxed,
                is_bulk=meeting.is_bulk,
                keeps_awake=keeps_awake,
                ports=self._ports,
            )

    def _connect(self, addresses: Any) -> list[str]:
        """Connects the rails, and returns each one's problem, or "" for none.

        The tries are separate requests, so that the proxy serves its other links between them.
        """
        deadline = (start := time.monotonic()) + self._patience
        while True:
            is_last_try = time.monotonic() > deadline
            problems: list[str] = self._ask("connect", addresses=addresses, is_last_try=is_last_try)
            if all(problem is not None for problem in problems):
                return problems
            if any(each and why == "" for each, why in zip(addresses, problems, strict=True)):
                deadline = min(deadline, start + _GRACE_SECONDS)
            time.sleep(_RETRY_SECONDS)

    def _prove(self, rails: list[int], is_flush: bool = False) -> list[str]:
        """Makes a test write or flush on each of `rails`. Returns every rail's problem, or ""."""
        self._ask("prove", rails=rails, is_flush=is_flush)
        start, seconds = time.monotonic(), self._patience
        problems = self._ask("problems")
        while None in (answers := [problems[rail] for rail in rails]):
            waited = time.monotonic() - start
            if "" in answers:
                seconds = min(seconds, waited + _GRACE_SECONDS)
            if waited > seconds:
                break
            time.sleep(min(waited / 4, 0.1))
            problems = self._ask("problems")
        silence = f"got no answer in {seconds:.3g} s; check that the fabric joins the two"
        return [
            f"a test write {port['path']} {silence}" if problem is None else problem
            for port, problem in zip(self._ports, problems, strict=True)
        ]

    def _problems(self, step: Callable[[], list[str]]) -> list[str]:
        """Runs `step` at both ends, and returns what either end found wrong with each rail."""
        return [mine or theirs for mine, theirs in zip(*self._together(step), strict=True)]

    def _together(self, step: Callable[[], Any]) -> tuple[Any, Any]:
        """Runs `step` at both ends, and returns our result and the peer's.

        If the step fails at either end, both ends raise LinkError.
        """
        connection, result, problem = self._meeting.connection, None, None
        try:
            result = step()
        except (VerbsError, HetcclError) as error:
            connection.check()
            problem = f"{self._meeting.me}: {error}"
        connection.send(result=result, problem=problem)
        theirs = connection.receive()
        if problem or theirs["problem"]:
            raise LinkError(problem or theirs["problem"])
        return result, theirs["result"]

    def _ask(self, verb: str, fds: Sequence[int] = (), **order: Any) -> Any:
        check = self._meeting.connection.check
        return self._running.proxy.request(verb, fds, check, link=self._number, **order)

    def _close(self) -> None:
        with self._lifeline, suppress(VerbsError):
            if self._failure_handlers.pop(self._number, None):
                proxy, deadline = self._running.proxy, time.monotonic() + _FAREWELL_SECONDS
                proxy.repair_handlers.pop(self._number, None)
                close = partial(proxy.request, "close", seconds=CLOSE_SECONDS, link=self._number)
                while not close(may_wait=time.monotonic() < deadline):
                    time.sleep(0.002)
