"""The communicator is one rank's part of a group: its links, its executor and its health."""

from __future__ import annotations

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core
from ..bootstrap.connection import Connection, Message
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import PeerInfo
from ..bootstrap.rendezvous import Rendezvous
from ..common.log import warn_once
from ..device.contract import Backend, DeviceBackend
from ..discovery.negotiation import Negotiation
from ..errors import HetcclError
from ..executor.base import Executor
from ..executor.captured import NEEDS_WARM_UP, uncapturable
from ..executor.futures import Completer
from ..executor.host import HostExecutor
from ..executor.libraries import Libraries, honoured
from ..executor.pending import Pending
from ..executor.stream import StreamExecutor
from ..fault import dumps
from ..fault.control_plane import ControlPlane
from ..fault.monitor import Monitor
from ..link.budget import Budget, Sizes
from ..link.ledger import Amounts, CountedLinks, readings, sum_of
from ..link.links import Links
from ..link.stats import Tally
from ..p2p.mailbox import Mailbox
from ..planner.topology import Lane
from . import totals
from .launcher import Collective, Launcher
from .leases import Leases
from .registered import RegisteredMemory
from .requests import Request

# Destroying a group warns once it has waited this long.
_PATIENT_SECONDS = 5.0
_POLL_SECONDS = 0.001

# Groups whose memory a stuck stream may still touch.
_abandoned: list[object] = []


@dataclass(frozen=True)
class Services:
    """The parts of a job that its groups share."""

    backend: Backend
    listener: Listener
    control: ControlPlane
    after_failure: Callable[[], None]


class Communicator:
    """Builds a group's links, executor and Launcher, and handles their failure and destruction.

    The parts that need a stream or pinned memory are built on first use, so an unused group holds
    neither.
    """

    def __init__(
        self,
        name: str,
        peer_infos: Sequence[PeerInfo],
        rank: int,
        timeout: float,
        services: Services,
    ) -> None:
        """Starts listening for failures. The group can take calls only once `assemble` returns."""
        self.name, self.peer_infos, self.rank, self.size = name, peer_infos, rank, len(peer_infos)
        self._services, self.backend = services, services.backend
        self.device = self.backend.device
        self.on_device = isinstance(self.backend, DeviceBackend)
        self.monitor = Monitor(
            name, peer_infos, rank, timeout, services.control, services.after_failure
        )
        self.monitor.unfinished = self._unfinished
        self.health = self.monitor.health
        self.completer = Completer(self.backend, self.health)
        self.assembled = threading.Event()
        self._launcher: Launcher | None = None
        self._mailbox: Mailbox | None = None
        self.collective: Collective = self._first_collective
        # Held while one of those two is built. It is reentrant for the sake of signal handlers.
        self._building, self._is_building = threading.RLock(), False
        # The number of calls after which housekeeping last found nothing left to do, if it did.
        self._quiet_after: int | None = 0
        self._is_exposed = False
        self._closed_at = 0.0
        # The members of the group's entry in a dump that never change.
        self._heading: dict[str, Any] = {"name": name, "ranks": [info.rank for info in peer_infos]}

    def assemble(
        self,
        jobs_store: dist.Store,
        pg_options: Any,
        budget: Budget,
        siblings: dict[str, Leases],
    ) -> None:
        """Agrees on the topology with the other members, and builds the parts that cost little.

        `siblings` has the leases of the groups with which this one may trade leases.
        """
        self._budget = budget
        services, health, peer_infos, rank = self._services, self.health, self.peer_infos, self.rank
        store = dist.PrefixStore(self.name, jobs_store)
        ranks = [info.rank for info in peer_infos]
        negotiations: list[Negotiation] = []

        def offer() -> tuple[bool, bool, Sizes | None]:
            known = [sibling.negotiation for sibling in list(siblings.values())[:1]]
            negotiations.extend(known or [Negotiation(peer_infos, rank)])
            wants_detail = dist.get_debug_level() == dist.DebugLevel.DETAIL
            mesh = budget.sizes(negotiations[0].needs(Lane.MESH)) if budget.for_one_group else None
            return negotiations[0].offer(budget.limit), wants_detail, mesh

        def meeting(at: dist.Store) -> Rendezvous:
            return Rendezvous(
                at, ranks, ranks[rank], health.timeout, health.check, health.peer_infos
            )

        offers, wants_detail, meshes = zip(*meeting(store).exchange(offer), strict=True)
        self.compares_shapes = any(wants_detail)
        self.topology = negotiations[0].agree(offers)
        self._domain = self.topology.domains[self.topology.domain_of[rank]]
        options = (
            honoured(pg_options, self.backend, self._domain, health.me) if self.size > 1 else None
        )
        self._libraries = Libraries(
            self.backend, self.name, store, peer_infos, rank, health, options,
            lambda peer: self.links.needed(peer, Lane.STAMP),
        )  # fmt: skip
        # A CPU domain's library (Gloo) is cheap to join, so it is joined now, while the store is
        # sure to be alive.
        if any(d.library and not peer_infos[d.ranks[0]].device for d in self.topology.domains):
            meeting(dist.PrefixStore("joined", store)).exchange(self._join_host_library)
        self.links = CountedLinks(
            self.name, peer_infos, rank, bool(self._domain.library), negotiations[0].choices,
            self.backend, services.listener, health,
        )  # fmt: skip
        self._leases = Leases(
            self.name, peer_infos, rank, negotiations[0], self.backend, services.listener,
            self.links, health, budget, siblings,
        )  # fmt: skip
        if budget.for_one_group:
            # hetccl.moe lays its messages out by this lane's slot size, before it makes any call.
            self._leases.take_now(Lane.MESH, Sizes(*map(min, zip(*meshes, strict=True))))
        self.registered = RegisteredMemory(
            self.name, peer_infos, rank, self.topology.workers, negotiations[0].why_no_workers,
            self.backend, services.listener, health,
        )  # fmt: skip
        library = self._domain.library
        self._heading.update(
            on_device=self.on_device, domain=self._domain.name, library=library and library.name
        )
        _core.guard_describe(health.guard, health.me.local_name, dumps.members_of(self._heading))
        totals.include(self, services.listener.repairs)
        self.assembled.set()

    def _first_collective(self, request: Request, /, *arguments: Any) -> tuple[Pending, ...]:
        """Stands for `collective` until the group has a Launcher."""
        self._refuse()
        if not self._launcher and self.backend.capturing():
            raise uncapturable(request[0], NEEDS_WARM_UP)
        return self._launcher_in_use().collective(request, *arguments)

    def _launcher_in_use(self) -> Launcher:
        """The Launcher, which this builds together with the executor if need be."""
        with self._build():
            if not self._launcher:
                backend, health = self.backend, self.health
                executor: Executor = (
                    StreamExecutor(backend, health, self._libraries, self.completer)
                    if isinstance(backend, DeviceBackend)
                    else HostExecutor(health, self._libraries, self.completer)
                )
                self._leases.user = self._launcher = Launcher(
                    backend, self.topology, self.rank, self.links, self._leases, executor,
                    self.monitor, self.registered,
                )  # fmt: skip
                self.collective = self._launcher.collective
        return self._launcher

    @contextmanager
    def _build(self) -> Iterator[None]:
        """Lets one thread build a part of the group, unless the group has been destroyed."""
        with self._building:
            self._refuse()
            if self._is_building:
                raise ValueError(
                    f"a signal handler on {self.health.me} interrupted a group's first call, and "
                    "so cannot make another there; set a flag, and make the call later"
                )
            try:
                self._is_building = True
                yield
            except BaseException as error:
                # The peers would wait for the call that this rank was about to make.
                self.health.fail_on(error, "starting its first call")
                raise
            finally:
                self._is_building = False

    def _refuse(self) -> None:
        """Raises if the group can take no more calls."""
        self.health.check()
        if self._closed_at:
            raise self.health.local_error(HetcclError, "the group has been destroyed")

    def library(self, device: torch.device) -> Any:
        """The library's c10d backend for `device`, if one library spans the whole group."""
        spans = self._domain.library and len(self._domain.ranks) == self.size
        if not spans or device.type != self.device.type or self._closed_at:
            return None
        self._is_exposed = True
        return self._libraries.expose(self._domain.ranks)

    def _join_host_library(self) -> None:
        domain = self._domain
        if domain.library and not self.on_device:
            planned = self.topology.on_rails
            members = planned.domains[planned.domain_of[self.rank]].members
            self._libraries.join(members)
            self._libraries.join(planned.teams.get(self.rank, members))

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copies on this rank alone, after the calls in flight that use either tensor."""
        self._refuse()
        if self._launcher:
            self._launcher.executor.follow_overlapping([target, source], has_stand_ins=True)
        with torch.inference_mode():
            target.data.copy_(source.reshape(target.shape))

    def transfer(
        self, tensor: Tensor, sends: bool, peer: int | None, tag: int
    ) -> tuple[Pending, ...]:
        """Starts a send or a receive, and returns what is left to wait for.

        A receive with no `peer` takes a message from any rank.
        """
        self._refuse()
        if self.on_device and self.backend.capturing():
            if not self._mailbox:
                raise uncapturable("send" if sends else "receive", NEEDS_WARM_UP)
            return (self._mailbox.capture(tensor, sends, peer, tag),)
        if not self._mailbox:
            with self._build():
                self._mailbox = self._mailbox or Mailbox(
                    self.backend, self.peer_infos, self.links, self.health, self.completer
                )
        transfer = self._mailbox.post(tensor, sends, peer, tag)
        return (transfer,) if transfer else ()

    def slot_bytes(self, lane: Lane) -> int:
        """The slot size of the group's lease for `lane`, which it must have."""
        return self._leases.held(lane).sizes.slot

    def suits_halves(self, block_bytes: int, overlaps: bool) -> bool:
        """Whether a counted all-to-all with blocks of that size can be made in `Halves` now."""
        fits = block_bytes <= _core.RING_SLOTS * self.slot_bytes(Lane.MESH)
        if not (fits and 0 < self.size - 1 <= _core.MOST_PORTS):
            return False
        # The caller's stream cannot follow a first half that the submit thread has yet to enqueue.
        executor = self._launcher and self._launcher.executor
        is_prompt = isinstance(executor, StreamExecutor) and not executor.may_defer
        return is_prompt or not overlaps

    def answer(self, connection: Connection, hello: Message) -> None:
        """Handles a peer's dial, on a thread of the listener's."""
        part: Leases | Links | RegisteredMemory = self.links
        if hello["to"] != "link":
            part = self._leases if hello["to"] == "lease" else self.registered
        part.answer(connection, hello)

    def deregister(self, pool: Any) -> None:
        """Stops working in place on a pool's memory, once the calls in flight have ended."""
        launcher = self._launcher_in_use()
        with launcher.lock:
            while launcher.executor.busy:
                self.health.check()
                time.sleep(_POLL_SECONDS)
            self.registered.deregister(pool)

    def amounts(self) -> Amounts:
        launcher = self._launcher
        of_collectives = _core.launch_state_read(launcher.state)[2] if launcher else Tally()
        transfers, of_transfers = self._mailbox.totals() if self._mailbox else (0, Tally())
        tally = Tally(*map(add, of_transfers, of_collectives))
        return {"calls": self.calls + transfers, **tally._asdict()}

    def stats(self) -> dict[str, Any]:
        def world(ranks: Sequence[int]) -> list[int]:
            return [self.peer_infos[rank].rank for rank in ranks]

        with readings.lock:
            process, ledger = totals.of_the_process(), self.links.ledger
            by_peer, by_link = ledger.by_peer(), ledger.by_link()
        return {
            **sum_of(by_peer.values()),
            **self.amounts(),
            "by_peer": by_peer,
            "by_link": by_link,
            "control_repairs": self._services.listener.repairs.counts.copy(),
            "process": process,
            "links": dict(sorted(self.links.transports.copy().items())),
            "device": str(self.device),
            "domain": self.health.me.domain,
            "domains": {
                domain.name: {
                    "ranks": world(domain.ranks),
                    "border_ranks": world(list(domain.border_index)),
                    "library": domain.library.name if domain.library else "builtin",
                }
                for domain in self.topology.domains
            },
            "reserved_device_bytes": self._budget.reserved.device,
            "reserved_host_bytes": self._budget.reserved.host,
        }

    def state(self) -> dict[str, Any]:
        """The group's entry in a dump."""
        failure, guard, mailbox = self.health.failure, self.health.guard, self._mailbox
        waiting_in = self._unfinished()
        return {
            **self._heading,
            "calls": dumps.calls_with_times(guard, self.monitor.recorder.recent()),
            "waiting_in": waiting_in or None,
            "stream_is_behind": _core.guard_is_behind(guard, waiting_in),
            "transfers": mailbox.for_dump() if mailbox else [],
            "past_transfers": mailbox.past_transfers() if mailbox else [],
            "links": self.links.rates() if self.assembled.is_set() else [],
            "failure": failure._asdict() if failure else None,
        }

    def keep_house(self) -> None:
        """Housekeeping, five times a second, on the control tree's thread."""
        calls, launcher = self.calls, self._launcher
        if self._mailbox:
            self._mailbox.keep_house()
        if calls == self._quiet_after and not (
            self.health.failed or self._closed_at or self._is_exposed
        ):
            return
        in_call = self._in_call
        self.health.settle()
        self.health.log_if_unheard(time.monotonic())
        waiting = self._unfinished()  # A device's executor learns of progress only when asked.
        self.monitor.report()
        self._libraries.adopt_timeout()
        if self.health.failed:
            self._libraries.abort()
        if not self._closed_at:
            if launcher:
                launcher.executor.reap_soon()
                is_quiet = not (in_call or waiting or launcher.executor.in_flight)
                self._quiet_after = calls if is_quiet else None
        elif time.monotonic() - self._closed_at > _PATIENT_SECONDS and (
            waiting or (self._mailbox and self._mailbox.busy)
        ):
            warn_once(
                f"{self.health.me} is destroying a group, and waits up to the group's timeout for "
                "its peers to finish the calls that it made; group.abort() would not wait"
            )

    @property
    def calls(self) -> int:
        """How many collectives this rank has made."""
        return _core.launch_state_read(self._launcher.state)[0] if self._launcher else 0

    @property
    def busy(self) -> bool:
        parts = self._launcher and self._launcher.executor, self._mailbox
        return self._in_call or any(part.busy for part in parts if part)

    @property
    def _in_call(self) -> bool:
        return bool(self._launcher and _core.launch_state_read(self._launcher.state)[1])

    def disown(self) -> None:
        """Closes a forked child's copy of the group, whose memory the peers still share."""
        self.health.disown()
        self._closed_at = time.monotonic()

    def leave(self) -> None:
        """Tells the peers that this rank makes no more calls, even while a thread is in one."""
        with self._building:
            has_left, self._closed_at = self._closed_at, self._closed_at or time.monotonic()
        if not has_left:
            if self._launcher:
                self._launcher.is_closed = True
            self.monitor.leave(self._mailbox.stop_receiving() if self._mailbox else {})

    def close(self) -> None:
        """Finishes the calls that were made, unless the group fails, and frees its resources."""
        try:
            self._close()
        finally:
            totals.retire(self)

    def _close(self) -> None:
        self.leave()
        if launcher := self._launcher:
            # Waits for a thread that is still in a call.
            with launcher.lock:
                pass
        self._leases.stop()
        # A stuck library can hold up the mailbox's streams, and housekeeping aborts that meanwhile.
        is_stuck = self._mailbox and not self._mailbox.close()
        if (launcher and not launcher.executor.close()) or is_stuck:
            return _abandoned.append(self)
        self.completer.close()
        self.links.flush()
        self._libraries.close()
        if launcher:
            launcher.routines.clear()
        self.links.close()
        self.registered.close()
        self._leases.release()

    def _unfinished(self) -> int:
        """The number of the oldest collective that has not succeeded, or 0."""
        if not (launcher := self._launcher):
            return 0
        # A replay can put very many calls in flight, so this does not try each.
        numbers, has_succeeded = range(1, self.calls + 1), launcher.executor.has_succeeded
        if not numbers or has_succeeded(numbers[-1]):
            return 0
        index = bisect_left(numbers, True, key=lambda number: not has_succeeded(number))
        return numbers[index] if index < len(numbers) else 0
