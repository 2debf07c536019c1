"""Makes one link. Both ends take each step together, so that they succeed or give up together."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from hetccl import _core
from hetccl.contracts import DirectBackend
from hetccl.errors import HetcclError
from hetccl.link import Link, LinkError, Meeting
from hetccl.log import warn_once
from hetccl.memory import PAGE, HostMemory, Place

from .options import Options
from .probe import order_for
from .proxy.messages import DMA_BUF, HOST, POINTER, Message, VerbsError
from .rails import End
from .sharing import SharedProxy

# Longer than a 4 MiB chunk takes at 400 Gb/s, so that a busy proxy never waits for an interrupt.
_SPIN_SECONDS = 200e-6
_PROOF_SECONDS = 10.0
_CLOSE_SECONDS = 10.0

_numbers = itertools.count()


class Handshake:
    def __init__(
        self,
        meeting: Meeting,
        proxies: SharedProxy,
        route: str,
        rails: Sequence[tuple[End, End]],
        options: Options,
    ) -> None:
        self._meeting, self._proxies, self._route = meeting, proxies, route
        self._number = next(_numbers)
        self._host: HostMemory | None = None
        self._listeners: dict[int, Callable[[str], None]] = {}
        self._ports = [
            {**order_for(*mine, options), "path": f"from {mine} to {theirs} of {meeting.peer}"}
            for mine, theirs in rails
        ]

    def link(self) -> Link:
        try:
            return self._make()
        except LinkError:
            self._close()
            self._host = None
            raise

    def _make(self) -> Link:
        meeting = self._meeting
        _, addresses = self._together(self._open)
        tried = range(len(self._ports))
        problems = self._problems(lambda: self._ask("connect", addresses=addresses))
        connected = [rail for rail in tried if not problems[rail]]
        proofs = self._problems(lambda: self._prove(connected))
        problems = [first or second for first, second in zip(problems, proofs, strict=True)]
        proven = [rail for rail in tried if not problems[rail]]
        if not proven:
            raise LinkError(problems[0])
        if len(proven) < len(tried):
            warn_once(
                f"rank {meeting.me.rank} uses only {len(proven)} of its {len(tried)} RDMA rails to "
                f"{meeting.peer}: {next(filter(None, problems))}",
                topic="rails",
            )
        with meeting.more_wires(1)[0] as lifeline:
            self._together(lambda: self._ask("start", [lifeline.socket.fileno()], rails=proven))
        assert self._host
        link = Link(meeting, self._host, self._tx, self._tx.plus(meeting.ring_bytes), mover=True)
        link.details = f"{self._route}, {' and '.join(self._ports[k]['path'] for k in proven)}"
        _core.link_set_doorbell(link.core, self._running.doorbell)
        meeting.resources.callback(_core.link_set_doorbell, link.core, -1)
        return link

    def _open(self) -> list[Message]:
        meeting, backend, keep = self._meeting, self._meeting.backend, self._meeting.resources
        # A thread that spun would keep the GIL from the program.
        spins = meeting.me.cores > 1 and self._route != POINTER
        self._running = keep.enter_context(self._proxies.use(_SPIN_SECONDS if spins else 0))
        with ExitStack() as until_registered:
            fds, start, flushes = [os.memfd_create("hetccl")], 0, False
            until_registered.callback(os.close, fds[0])
            nbytes = PAGE + (2 * meeting.ring_bytes if self._route == HOST else 0)
            os.ftruncate(fds[0], nbytes)
            self._host = HostMemory(nbytes, fds[0])
            _core.page_init(self._host.address)
            self._tx = Place(self._host.address + PAGE)
            if self._route != HOST:
                assert isinstance(backend, DirectBackend)
                block = keep.enter_context(backend.allocated(2 * meeting.ring_bytes))
                start, flushes = block.data_ptr(), backend.needs_flush
                self._tx = Place(start, block)
                if self._route == DMA_BUF:
                    fd, start = until_registered.enter_context(backend.dma_buf(block))
                    fds.append(fd)
            keep.callback(self._close)
            self._listeners = self._running.proxy.listeners
            self._listeners[self._number] = meeting.fail
            addresses: list[Message] = self._ask(
                "open",
                fds,
                side=meeting.dialed,
                slot_bytes=meeting.slot_bytes,
                route=self._route,
                start=start,
                flushes=flushes,
                ports=self._ports,
            )
        return addresses

    def _prove(self, rails: list[int]) -> list[str]:
        self._ask("prove", rails=rails)
        start = time.monotonic()
        while None in (problems := self._ask("problems")):
            waited = time.monotonic() - start
            if waited > _PROOF_SECONDS:
                break
            time.sleep(waited / 4)
        silence = f"got no answer in {_PROOF_SECONDS:g} s; check that the fabric joins the two"
        return [
            f"a test write {port['path']} {silence}" if problem is None else problem
            for port, problem in zip(self._ports, problems, strict=True)
        ]

    def _problems(self, step: Callable[[], list[str]]) -> list[str]:
        """For each rail, what either end found wrong with it."""
        return [mine or theirs for mine, theirs in zip(*self._together(step), strict=True)]

    def _together(self, step: Callable[[], Any]) -> tuple[Any, Any]:
        """Both ends' results."""
        wire, result, problem = self._meeting.wire, None, None
        try:
            result = step()
        except (VerbsError, HetcclError) as error:
            wire.check()
            problem = f"{self._meeting.me}: {error}"
        wire.send(result=result, problem=problem)
        theirs = wire.receive()
        if problem or theirs["problem"]:
            raise LinkError(problem or theirs["problem"])
        return result, theirs["result"]

    def _ask(self, verb: str, fds: Sequence[int] = (), **order: Any) -> Any:
        check = self._meeting.wire.check
        return self._running.proxy.request(verb, fds, check, link=self._number, **order)

    def _close(self) -> None:
        if self._listeners.pop(self._number, None):
            with suppress(VerbsError):
                self._running.proxy.request("close", seconds=_CLOSE_SECONDS, link=self._number)
