"""Start-up: how a process meets the other processes of its job.

A process joins the control tree first, so that a death during the slower steps is noticed at once.
It then opens its device, and exchanges peer info with all ranks through the store.
"""

from __future__ import annotations

import os
import platform
import resource
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from ipaddress import ip_address
from typing import Any

import torch
import torch.distributed as dist

from ..bootstrap import address
from ..bootstrap.generation import Generation
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import Contact, PeerInfo
from ..bootstrap.rendezvous import Rendezvous, store_host
from ..common.failure import Failure
from ..common.log import show_info
from ..common.settings import Settings
from ..device.contract import DeviceBackend
from ..discovery import hidden_devices, site_interface
from ..discovery.domains import reconcile, require_one_topology_file
from ..discovery.locality import Locality
from ..errors import PeerError
from ..fault.control_plane import ControlPlane, Groups
from ..link import selection
from .first_contact import FirstContact


class Startup:
    """One process's start-up. Whatever it opens is added to `resources`, for the job to close.

    After `meet`, it has the job's `settings`, `listener`, `control` and `backend`.
    """

    def __init__(
        self,
        generation: Generation,
        ranks: Sequence[int],
        rank: int,
        timeout: float,
        resources: ExitStack,
    ) -> None:
        self._generation, self._ranks, self._rank, self._timeout = generation, ranks, rank, timeout
        self._resources = resources
        self._rendezvous = Rendezvous(generation.store, ranks, rank, timeout, self._check)
        self._first_contact: FirstContact | None = None
        # The address that NCCL_SOCKET_IFNAME selects, if no setting of hetccl's overrides that.
        self._named = ""

    def meet(
        self, groups: Groups, device_id: torch.device | None, one_launch: bool
    ) -> list[PeerInfo]:
        """Returns every rank's peer info. With `one_launch`, their topology files must agree."""

        def introduce() -> dict[str, Any]:
            return asdict(self._peer_info(self._join_tree(groups), device_id))

        try:
            peer_infos = [PeerInfo.from_json(info) for info in self._rendezvous.exchange(introduce)]
        finally:
            # The rendezvous refers back to this object. That cycle would keep the store alive, and
            # its port in use.
            del self._rendezvous
            if self._first_contact:
                self._first_contact.close()
        mine = peer_infos[self._ranks.index(self._rank)]
        if mine.local_name != self.listener.local_name:
            raise ValueError(
                f"another process, on {mine.host}, is also rank {self._rank} on this store; give "
                "each member a rank of its own, and each group a PrefixStore of its own"
            )
        if one_launch:
            require_one_topology_file(peer_infos)
        exchange = self._next_round
        peer_infos = site_interface.settle(peer_infos, mine, self._named, self.listener, exchange)
        peer_infos = hidden_devices.try_mapping(peer_infos, mine, self.backend, exchange)
        peer_infos = reconcile(peer_infos)
        self.listener.mender.me = peer_infos[self._ranks.index(self._rank)]
        self.control.meet(peer_infos)
        return peer_infos

    def _next_round(self, name: str, prepare: Callable[[], Any]) -> list[Any]:
        store = dist.PrefixStore(name, self._generation.store)
        return Rendezvous(store, self._ranks, self._rank, self._timeout, self._check).exchange(
            prepare
        )

    def _join_tree(self, groups: Groups) -> Contact:
        """Starts listening, publishes this rank's contact, and connects to its parent."""
        self.settings = settings = Settings.from_environment(selection.transport_settings())
        # A process has one place in the cluster, whatever its rank is in a later group.
        world = dist.group.WORLD
        place = (world.rank(), world.size()) if world else (self._rank, len(self._ranks))
        target = store_host(self._generation.store) or os.environ.get("MASTER_ADDR")
        usual = address.address_towards(target or socket.gethostname())
        self._locality = Locality(settings, *place, usual)
        if settings.debug:
            show_info()
        # Raise the limit on open files, as NCCL does. Links to a thousand peers would exceed the
        # usual soft limit.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.listener = listener = self._listener(usual)
        self._resources.callback(listener.close)
        self.control = ControlPlane(listener.contact, listener, groups)
        self._resources.callback(self.control.close)
        listener.open((settings.secret + self._generation.secret).encode())
        first = FirstContact(self._generation.store, self._ranks, listener, self.control.tree)
        self._first_contact = first
        if first.parent is not None:
            first.attach(self._rendezvous.read(f"contact/{first.parent}"), self._timeout)
        return listener.contact

    def _listener(self, usual: str) -> Listener:
        """Opens the listener. `usual` is the local address that reaches the store."""
        if chosen := address.addresses_of(self._locality.interfaces):
            return Listener(chosen[0][0], rank=self._rank, chosen=chosen)
        self._named = named = site_interface.named_address(usual)
        if not named or named == usual or ip_address(named).is_loopback:
            return Listener(usual, rank=self._rank)
        # The store's own host may know itself by a loopback address, which is no fall-back.
        if ip_address(usual).is_loopback:
            return Listener(named, rank=self._rank)
        return Listener(usual, named, self._rank)

    def _check(self) -> None:
        """Raises if a rank has died. The rendezvous calls this while it waits."""
        if not self._first_contact:
            return
        for notice in self.control.tree.notices():
            if notice["type"] == "died":
                cause = (
                    f"rank {notice['rank']} on {notice['host']} died; its own output may say why"
                )
                raise Failure.of(PeerError, cause, [notice["rank"]]).raised()

    def _peer_info(self, me: Contact, device_id: torch.device | None) -> PeerInfo:
        settings = self.settings
        vendor, backend = self._locality.open_backend(device_id)
        nics = [nic.name for nic in self._locality.stated.nics]
        libraries = ("auto", "builtin", backend.library.name)
        if settings.library not in libraries:
            raise ValueError(
                f"HETCCL_LIBRARY={settings.library!r} cannot be used on {backend.device}; "
                f"use one of: {', '.join(libraries)}"
            )
        self.backend = backend
        device = backend if isinstance(backend, DeviceBackend) else None
        return PeerInfo(
            **me.as_json(),
            machine=address.machine_identity(),
            process=address.process_identity(),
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
                name: transport.advertise(backend, settings.transport, nics)
                for name, transport in selection.transports().items()
            },
            domain=self._locality.domain,
            wants_library=settings.library,
            wants_transport=settings.transport,
            wants_reduce=settings.reduce,
            wire_dtype=settings.wire_dtype,
            require_direct=settings.require_direct,
            threads=settings.threads,
            sockets=settings.sockets,
            stated=self._locality.stated,
            shares_segments=backend.segments() is not None,
            second_address=self.listener.second_address,
            second_port=self.listener.second_port,
            driven_by_python=bool(device and not device.driver_calls),
        )
