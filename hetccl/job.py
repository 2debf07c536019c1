"""A set of processes that have met: their cards, their control tree, and their groups."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import platform
import secrets
import socket
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from . import __version__, _core, plugins
from .budget import Bytes, budget
from .card import Card
from .communicator import Communicator, Services
from .contracts import DeviceBackend
from .control import address
from .control.rendezvous import Rendezvous, job_store, name_of, store_host
from .control.signatures import Signatures
from .control.switchboard import Switchboard
from .control.tree import Tree
from .control.wire import Message, Wire
from .discovery import reconcile
from .errors import HetcclError, MismatchError, PeerError
from .futures import await_callbacks
from .log import show_info
from .settings import Settings


def _error_in_hand() -> BaseException | None:
    error = sys.exc_info()[1]
    return None if isinstance(error, SystemExit) and not error.code else error


def _let_callbacks_end() -> None:
    """They may have collectives still to make."""
    with suppress(HetcclError):
        await_callbacks()


def _check_versions(cards: list[Message]) -> None:
    """Ranks must make the same plans. These three fields are all that versions need share."""

    def described(card: Message) -> str:
        return f"rank {card['rank']} on {card['host']} runs hetccl {card['version']}"

    for card in cards:
        if card["version"] != cards[0]["version"]:
            raise ValueError(
                f"{described(cards[0])}, but {described(card)}; install one version on all ranks"
            )


class Job:
    """Lives until the last of its groups is destroyed."""

    def __init__(
        self,
        store: dist.Store,
        ranks: Sequence[int],
        rank: int,
        timeout: float,
        device_id: torch.device | None,
    ) -> None:
        self._rank, self._pid, self._device_id = rank, os.getpid(), device_id
        self._groups: dict[str, Communicator] = {}
        self._made: Counter[tuple[int, ...]] = Counter()
        self._signatures = Signatures()
        self._lock = threading.Lock()
        self._switchboard: Switchboard | None = None
        self._tree: Tree | None = None
        self._store = job_store(store, ranks, rank)
        try:
            self._meet(ranks, timeout)
        except BaseException:
            self._close()
            raise
        atexit.register(self._at_exit)
        # A forked child of multiprocessing skips atexit, but runs these.
        self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def make_group(self, ranks: Sequence[int], timeout: float, pg_options: Any) -> Communicator:
        assert self._switchboard and self._tree
        with self._lock:
            self._made[tuple(ranks)] += 1
            name = f"{name_of(ranks)}.{self._made[tuple(ranks)]}"
        services = Services(self._backend, self._switchboard, self._store, self._tree.announce)
        cards = [self._cards[rank] for rank in ranks]
        group = Communicator(name, cards, ranks.index(self._rank), timeout, services)
        self._groups[name] = group
        try:
            for notice in self._tree.notices():
                group.on_notice(notice)
            group.assemble(pg_options)
        except BaseException as error:
            group.health.fail_on(error, "making the group")
            self._forget(group)
            raise
        return group

    def destroy_group(self, group: Communicator) -> None:
        if self._groups.get(group.name) is not group or os.getpid() != self._pid:
            return
        # In a `finally` or a handler: the peers may be waiting elsewhere, so do not wait for them.
        if (error := _error_in_hand()) and group.busy:
            group.health.fail(PeerError, f"{group.health.me} ended with {error!r}")
        try:
            _let_callbacks_end()
            group.close()
        except BaseException as interruption:
            group.health.fail_on(interruption, "destroying the group")
            raise
        finally:
            self._forget(group)

    def on_notice(self, notice: Message) -> None:
        for group in list(self._groups.values()):
            group.on_notice(notice)

    def on_report(self, report: Message) -> None:
        assert self._tree
        news, disagreement = self._signatures.compare(report)
        if disagreement:
            notice = {"type": "failed", "group": report["group"], "cause": disagreement}
            self._tree.announce({**notice, "error": MismatchError.__name__})
        elif news:
            self._tree.report(news)

    def on_tick(self) -> None:
        for group in list(self._groups.values()):
            if group.assembled.is_set() and (report := group.on_tick()):
                self.on_report(report)

    def _meet(self, ranks: Sequence[int], timeout: float) -> None:
        introductions = Rendezvous(self._store, ranks, self._rank, timeout).exchange(
            self._introduce
        )
        _check_versions([entry["card"] for entry in introductions])
        cards = reconcile([Card(**entry["card"]) for entry in introductions])
        self._cards = {card.rank: card for card in cards}
        _core.crew_resize(self._cards[self._rank].threads)
        assert self._switchboard
        self._tree = Tree(cards, ranks.index(self._rank), self._switchboard, self)
        self._switchboard.handlers["link"] = self._answer
        self._switchboard.open((self._settings.secret + introductions[0]["secret"]).encode())
        # No rank goes on, and perhaps away, before its children have found it.
        attached = Rendezvous(dist.PrefixStore("tree", self._store), ranks, self._rank, timeout)
        attached.exchange(lambda: self._attach(timeout))

    def _attach(self, timeout: float) -> None:
        assert self._tree
        try:
            self._tree.start(timeout)
        except OSError as error:
            raise PeerError(
                f"hetccl rank {self._rank} cannot reach its parent in the control tree: {error}; "
                "check HETCCL_SOCKET_IFNAME, HETCCL_SECRET and the firewall"
            ) from None

    def _introduce(self) -> dict[str, Any]:
        self._settings = settings = Settings.from_environment(
            {name: transport.settings for name, transport in plugins.transports().items()}
        )
        if settings.debug:
            show_info()
        vendor, backend = plugins.open_backend(settings.device, self._rank, self._device_id)
        libraries = ("auto", "builtin", backend.library.name)
        if settings.library not in libraries:
            raise ValueError(
                f"HETCCL_LIBRARY={settings.library!r} cannot be used on {backend.device}; "
                f"use one of: {', '.join(libraries)}"
            )
        self._backend = backend
        budget.limit = Bytes(settings.device_memory, settings.host_memory)
        if settings.interface:
            listen_on = address.address_of_interface(settings.interface)
        else:
            target = store_host(self._store) or os.environ.get("MASTER_ADDR")
            listen_on = address.address_towards(target or socket.gethostname())
        self._switchboard = Switchboard(listen_on)
        device = backend if isinstance(backend, DeviceBackend) else None
        card = Card(
            rank=self._rank,
            version=__version__,
            host=socket.gethostname(),
            machine=address.machine_identity(),
            network=address.network_identity(),
            address=listen_on,
            port=self._switchboard.port,
            local_name=self._switchboard.local_name,
            cores=len(os.sched_getaffinity(0)),
            machine_cores=os.cpu_count() or 1,
            vendor=vendor,
            architecture=platform.machine(),
            device=device.identity if device else "",
            reaches=device.reaches if device else [],
            seat=device.seat if device else "",
            library=backend.library.name,
            library_version=backend.library_version(),
            library_lacks=sorted(backend.library.lacks),
            adverts={
                name: transport.advertise(backend, settings.transport)
                for name, transport in plugins.transports().items()
            },
            domain=settings.domain,
            wants_library=settings.library,
            wants_transport=settings.transport,
            wants_reduce=settings.reduce,
            require_direct=settings.require_direct,
            threads=settings.threads,
            sockets=settings.sockets,
        )
        return {"card": asdict(card), "secret": secrets.token_hex(16)}

    def _answer(self, wire: Wire, hello: Message) -> None:
        # The caller finished making the group, so this rank has at least begun to.
        while group := self._groups.get(hello["group"]):
            if group.assembled.wait(0.1):
                return group.links.answer(wire, hello)

    def _forget(self, group: Communicator) -> None:
        self._groups.pop(group.name, None)
        if not self._groups:
            atexit.unregister(self._at_exit)
            self._finalizer.cancel()
            self._close()

    def _close(self) -> None:
        if self._tree:
            self._tree.close()
        if self._switchboard:
            self._switchboard.close()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        groups = [group for group in self._groups.values() if group.assembled.is_set()]
        error = _error_in_hand() or (
            None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        )
        if not error:
            _let_callbacks_end()
        for group in groups:
            if error:
                group.health.fail(PeerError, f"{group.health.me} ended with {error!r}")
            # All at once, since a peer may be waiting in any of them.
            group.leave()
        for group in reversed(groups):
            self.destroy_group(group)
