"""The `rdma` transport's entry point, which joins ranks over InfiniBand or RoCE."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from hetccl import _core
from hetccl.backend import RdmaBackend
from hetccl.bootstrap.peer_info import PeerInfo
from hetccl.common import settings
from hetccl.common.log import warn_once
from hetccl.device.contract import Backend
from hetccl.device.segments import Segment
from hetccl.errors import HetcclError
from hetccl.link.contract import Remark, Transport, Uplink
from hetccl.link.link import Link, LinkError, Meeting

from . import ports
from .examination import examine
from .exports import export
from .handshake import CLOSE_SECONDS, Handshake, spin_seconds
from .options import NAMES, Options, is_disabled_by_nccl
from .ports import INFINIBAND
from .probe import Advert, probe
from .proxy.messages import DMA_BUF, HOST, MOST_RAILS, POINTER, VerbsError
from .rails import Rails, describe, pair_up, subnet_of
from .sharing import SharedProxy

_BYTES_A_RAIL = 4 << 20
_MOST_SLOT_BYTES = 16 << 20

# Segments count from 1, since no byte has the name 0.
_segment_numbers = itertools.count(1)


class RdmaTransport(Transport):
    """Keeps a rank's slots in device memory if its NICs can reach that, and else in host memory."""

    name = "rdma"
    preference = 20
    local = False
    rings = 2
    fallible = True
    registers = True
    settings = NAMES

    def __init__(self) -> None:
        # By process ID and route. The ID keeps a forked child from using its parent's proxy.
        self._proxies: dict[tuple[int, str], SharedProxy] = {}

    def nics(self) -> list[str]:
        return ports.names()

    def examine(self, backend: Backend) -> list[Remark]:
        return list(examine(backend, Options.from_environment()))

    def advertise(self, backend: Backend, wanted: str, nics: Sequence[str] = ()) -> Any:
        self._options = Options.from_environment()
        if not settings.text("IB_HCA") and (given := [nic for nic in nics if nic in self.nics()]):
            hca = f"={','.join(given)}"
            self._options = replace(self._options, hca=hca, is_hca_from_nccl=False)
        if wanted not in ("auto", self.name):
            return Advert(False, problem=f"it has HETCCL_TRANSPORT={wanted}")
        if is_disabled_by_nccl():
            cure = "it has NCCL_IB_DISABLE set; HETCCL_TRANSPORT=rdma overrides that"
            return Advert(ports.has_devices(), problem=cure)
        advert, start, self._missed = probe(backend, self._options)
        self._dead_rails: dict[tuple[str, str], str] = {}
        if start:
            shared = SharedProxy(start, ports.cores_near(advert.ports))
            self._proxies.setdefault((os.getpid(), advert.route), shared)
        return advert

    def direct(self, info: PeerInfo) -> bool:
        return self._advert(info).route != HOST

    def staging(self, info: PeerInfo) -> str | None:
        return self._advert(info).problem

    def uplinks(self, info: PeerInfo) -> list[Uplink]:
        every = self._advert(info).ports
        used = [port for port in every if INFINIBAND in port.gids] or every
        return [
            Uplink(
                f"{port.guid}/{port.number}", port.gigabits, port.near, str(port), subnet_of(port)
            )
            for port in used
        ]

    def expected(self, one: PeerInfo, other: PeerInfo) -> bool:
        return self._advert(one).has_devices or self._advert(other).has_devices

    def refusal(self, one: PeerInfo, other: PeerInfo) -> str | None:
        peer_infos = sorted((one, other), key=lambda info: info.rank)
        adverts = [self._advert(info) for info in peer_infos]
        for info, advert in zip(peer_infos, adverts, strict=True):
            if not advert.ports:
                return f"{info} cannot use it: {advert.problem}"
        if self._fabrics(one, other):
            return None
        sides = [f"{i} has {describe(a.ports)}" for i, a in zip(peer_infos, adverts, strict=True)]
        followed = ", ".join(dict.fromkeys(each for advert in adverts for each in advert.followed))
        hint = f"; they follow {followed}, unless HETCCL_IB_* is set" if followed else ""
        return f"they share no fabric: {', and '.join(sides)}{hint}"

    def best_slot_bytes(self, one: PeerInfo, other: PeerInfo) -> int:
        rails = self._fabrics(one, other)[0]
        longest = min(end.port.longest_write for rail in rails for end in rail)
        return min(_BYTES_A_RAIL * len(rails), _MOST_SLOT_BYTES, longest)

    def connect(self, meeting: Meeting) -> Link:
        advert = self._advert(meeting.me)
        proxies = self._proxies[os.getpid(), advert.route]
        options = self._options.for_bulk() if meeting.is_bulk else self._options
        handshake = Handshake(meeting, proxies, advert.route, options, self._dead_rails)
        # The handshake treats each queue pair as a separate rail.
        copies = max(advert.queue_pairs, self._advert(meeting.peer).queue_pairs)
        fabrics = self._fabrics(meeting.me, meeting.peer)
        link = handshake.link([rails * min(copies, MOST_RAILS // len(rails)) for rails in fabrics])
        if self._missed:
            used = ", ".join(map(str, advert.ports))
            warn_once(f"rank {meeting.me.rank} uses only {used}: {'; '.join(self._missed)}")
        if advert.route == POINTER and advert.problem:
            warn_once(
                f"rank {meeting.me.rank} runs its RDMA proxy as a thread, which can lose 80-90% of "
                "the bandwidth while the program runs Python, and makes wait() block the host, "
                f"since its device's memory cannot be registered {advert.problem}"
            )
        return link

    def register(self, backend: Backend, me: PeerInfo, segment: Segment, held: ExitStack) -> int:
        advert, number = self._advert(me), next(_segment_numbers)
        if not advert.ports or (me.device and advert.route == HOST):
            raise LinkError(f"no NIC can reach its {'device' if me.device else 'memory'}")
        shared = self._proxies[os.getpid(), advert.route]
        fds, start = ([segment.fd], 0) if advert.route == HOST else ([], segment.address)
        try:
            proxy = held.enter_context(shared.use(spin_seconds(me, advert.route))).proxy
            with ExitStack() as until_registered:
                if advert.route == DMA_BUF:
                    assert isinstance(backend, RdmaBackend)
                    block = backend.as_tensor(segment.address, segment.nbytes)
                    fd, start = until_registered.enter_context(backend.dma_buf(block))
                    fds.append(fd)
                proxy.request(
                    "register",
                    fds,
                    segment=number,
                    route=advert.route,
                    start=start,
                    nbytes=segment.nbytes,
                    export=export(backend, me.rank, segment.handle, segment.nbytes),
                    is_relaxed=self._options.is_relaxed,
                    devices=sorted({port.device for port in advert.ports}),
                )
        except (VerbsError, HetcclError) as error:
            raise LinkError(str(error)) from None

        @held.callback
        def deregister() -> None:
            with suppress(VerbsError):
                proxy.request("deregister", seconds=CLOSE_SECONDS, segment=number)

        return number << _core.OFFSET_BITS

    def _advert(self, info: PeerInfo) -> Advert:
        return Advert.from_json(info.adverts[self.name])

    def _fabrics(self, me: PeerInfo, peer: PeerInfo) -> list[Rails]:
        """The sets of rails to try. Both ends get the same order, each with its own port first."""
        if me.rank > peer.rank:
            return [[(mine, theirs) for theirs, mine in rails] for rails in self._fabrics(peer, me)]
        return pair_up(self._advert(me).ports, self._advert(peer).ports)
