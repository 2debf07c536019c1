"""The communicator is one rank's part of a group: its links, its executor and its health."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import PeerInfo
from ..bootstrap.rendezvous import Rendezvous
from ..common.log import warn_once
from ..device.contract import Backend, DeviceBackend
from ..discovery.negotiation import Negotiation, Offer
from ..executor.base import Executor
from ..executor.host import HostExecutor
from ..executor.libraries import Libraries, honoured
from ..executor.pending import Pending
from ..executor.stream import StreamExecutor
from ..fault.control_plane import ControlPlane
from ..fault.monitor import Monitor
from ..link.budget import Budget
from ..link.links import Links
from ..link.stats import Stats, Tally
from ..p2p.progress import PointToPoint
from ..planner.topology import Lane
from .launcher import Launcher, uncapturable

# Destroying a group warns once it has waited this long.
_PATIENT_SECONDS = 5.0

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
    """Builds a group's links, executor and Launcher, and handles their failure and destruction."""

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
        self.assembled = threading.Event()
        self._launcher: Launcher | None = None
        self._stats = Stats()
        self._closed_at = 0.0

    def assemble(
        self, jobs_store: dist.Store, pg_options: Any, budget: Budget, is_bulk: bool
    ) -> None:
        """Agrees on the topology and slot sizes with the other members, then builds the parts."""
        self._budget = budget
        services, health, peer_infos, rank = self._services, self.health, self.peer_infos, self.rank
        store = dist.PrefixStore(self.name, jobs_store)
        ranks = [info.rank for info in peer_infos]
        negotiations: list[Negotiation] = []

        def offer() -> tuple[Offer, bool]:
            negotiations.append(Negotiation(peer_infos, rank, budget))
            return negotiations[0].offer(), dist.get_debug_level() == dist.DebugLevel.DETAIL

        def meeting(at: dist.Store) -> Rendezvous:
            return Rendezvous(
                at, ranks, ranks[rank], health.timeout, health.check, health.peer_infos
            )

        offers, wants_detail = zip(*meeting(store).exchange(offer), strict=True)
        self.compares_shapes = any(wants_detail)
        self.topology, self._reserved = negotiations[0].agree(offers)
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
        self._budget.reserve(self._reserved)
        self.links = Links(
            self.name, peer_infos, rank, self.topology, negotiations[0].choices,
            self.backend, services.listener, health, is_bulk,
        )  # fmt: skip
        self._executor: Executor = (
            StreamExecutor(self.backend, self.topology, health, self._libraries)
            if isinstance(self.backend, DeviceBackend)
            else HostExecutor(self.backend, self.topology.scratch_bytes, health, self._libraries)
        )
        self.completer = self._executor.completer
        self._p2p = PointToPoint(self.backend, peer_infos, self.links, health, self._stats)
        self._launcher = launcher = Launcher(
            self.backend, self.topology, rank, self.links, self._executor, self.monitor
        )
        self.collective, self._refuse = launcher.collective, launcher.refuse
        self.assembled.set()

    def library(self, device: torch.device) -> Any:
        """The library's c10d backend for `device`, if one library spans the whole group."""
        spans = self._domain.library and len(self._domain.ranks) == self.size
        if not spans or device.type != self.device.type or self._closed_at:
            return None
        return self._libraries.expose(self._domain.ranks)

    def _join_host_library(self) -> None:
        domain = self._domain
        if domain.library and not self.on_device:
            self._libraries.join(domain.ranks)
            self._libraries.join(self.topology.teams.get(self.rank, domain.ranks))

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copies on this rank alone, after the calls in flight that use either tensor."""
        self._refuse()
        self._executor.follow_overlapping([target, source], has_stand_ins=True)
        with torch.inference_mode():
            target.data.copy_(source.reshape(target.shape))

    def transfer(self, tensor: Tensor, sends: bool, peer: int | None, tag: int) -> Pending:
        """Starts a send or a receive. A receive with no `peer` takes a message from any rank."""
        self._refuse()
        if self.backend.capturing():
            raise uncapturable("send or receive")
        return self._p2p.post(tensor, sends, peer, tag)

    def stats(self) -> dict[str, Any]:
        def world(ranks: Sequence[int]) -> list[int]:
            return [self.peer_infos[rank].rank for rank in ranks]

        assert self._launcher
        of_collectives = _core.launch_state_read(self._launcher.state)[2]
        carrying = [link for (_, lane), link in self.links.existing().items() if lane != Lane.STAMP]
        links = sorted(carrying, key=lambda link: link.peer.rank)
        return {
            **Tally(*map(add, self._stats.total(), of_collectives))._asdict(),
            "links": {link.peer.rank: link.transport for link in links},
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
        failure, recent = self.health.failure, self.monitor.recorder.recent()
        return {
            "name": self.name,
            "ranks": [info.rank for info in self.peer_infos],
            "calls": [{"number": number, "call": signature} for number, signature in recent],
            "waiting_in": self._unfinished() or None,
            "transfers": self._p2p.state() if self.assembled.is_set() else [],
            "failure": failure._asdict() if failure else None,
        }

    def keep_house(self) -> None:
        """Housekeeping, five times a second, on the control tree's thread."""
        self.health.settle()
        self.health.log_if_unheard(time.monotonic())
        waiting = self._unfinished()  # A device's executor learns of progress only when asked.
        self.monitor.report()
        self._libraries.adopt_timeout()
        if self.health.failed:
            self._libraries.abort()
        if not self._closed_at:
            self._executor.reap_soon()
        elif time.monotonic() - self._closed_at > _PATIENT_SECONDS and (waiting or self._p2p.busy):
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
        in_call = self._launcher and _core.launch_state_read(self._launcher.state)[1]
        return bool(in_call) or self._executor.busy or self._p2p.busy

    def disown(self) -> None:
        """Closes a forked child's copy of the group, whose memory the peers still share."""
        self.health.disown()
        self._closed_at = time.monotonic()

    def leave(self) -> None:
        """Tells the peers that this rank makes no more calls, even while a thread is in one."""
        if not self._closed_at:
            assert self._launcher
            self._closed_at, self._launcher.is_closed = time.monotonic(), True
            self.monitor.leave(self._p2p.stop_receiving())

    def close(self) -> None:
        """Finishes the calls that were made, unless the group fails, and frees its resources."""
        self.leave()
        # Waits for a thread that is still in a call.
        assert self._launcher
        with self._launcher.lock:
            pass
        self._p2p.close()
        if not self._executor.close():
            return _abandoned.append(self)
        self.completer.close()
        self.links.flush()
        self._libraries.close()
        self._launcher.routines.clear()
        self.links.close()
        self._budget.release(self._reserved)

    def _unfinished(self) -> int:
        """The number of the oldest collective that has not succeeded, or 0."""
        number = (calls := self.calls) + 1
        while number > 1 and not self._executor.has_succeeded(number - 1):
            number -= 1
        return number if number <= calls else 0
