"""A group's sends and receives, as Python sees them.

The core's mailbox matches and moves them. This module prepares their tensors, keeps those alive,
and puts into words whatever ends a transfer early.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor

from .. import _core
from ..bootstrap.peer_info import PeerInfo
from ..common.log import warn_once
from ..device.contract import Backend, DeviceBackend
from ..errors import HetcclError, MismatchError, PeerError
from ..executor.captured import (
    NEEDS_WARM_UP,
    require_on_device,
    require_stream_waits,
    uncapturable,
    usable_graph,
)
from ..executor.futures import Completer
from ..executor.pending import Pending
from ..executor.stand_ins import StandIns, is_plain
from ..executor.submit_thread import unissued
from ..fault.health import EXPLANATION_SECONDS, Health
from ..link.budget import budget
from ..link.links import Links
from ..link.stats import Tally
from .captured import CapturedTransfers, Placements
from .routes import Routes
from .streams import DriverStreams, Start, Streams, TorchStreams
from .transfer import Transfer
from .watcher import Watcher

# Messages that come before their receives may take this part of the host's memory limit.
_EARLY_SHARE = 1 / 8
# A post looks for transfers that have ended unseen once this many more are outstanding.
_REAP_EVERY = 16
_RELEASE_SECONDS = 10.0
_POLL_SECONDS = 0.001


class Mailbox:
    """One group's sends and receives."""

    def __init__(
        self,
        backend: Backend,
        peer_infos: Sequence[PeerInfo],
        links: Links,
        health: Health,
        completer: Completer,
    ) -> None:
        self.health, self._backend, self._peer_infos = health, backend, peer_infos
        self._completer, self._rank = completer, peer_infos.index(health.me)
        self._device_index = -1 if backend.device.index is None else backend.device.index
        self._may_be_opaque = type(backend).is_opaque is not Backend.is_opaque
        self._resources = ExitStack()
        self.streams: Streams | None = None
        device = backend if isinstance(backend, DeviceBackend) else None
        if device and device.driver_calls:
            self.streams = DriverStreams(device, self._resources)
        elif device:
            self.streams = TorchStreams(device, self._resources, health.fail_on_device)
        self.core = _core.mailbox_new(
            health.guard,
            self._rank,
            len(peer_infos),
            health.me.cores > bool(device),
            self.streams.calls if self.streams else None,
            bool(device and device.can_wait(-1, 1 << 32)),
            bool(device and device.isolates_streams),
            not self.streams or self.streams.is_native,
        )
        # The core has only the addresses of these transfers and their tensors.
        self.outstanding: dict[_core.Transfer, Transfer] = {}
        # Those among them whose `wait` has only ordered a stream, oldest first.
        self.on_streams: deque[Transfer] = deque()
        # The receives among them that have a stand-in to copy back, oldest first.
        self.copying_back: dict[Transfer, None] = {}
        self._reap_at = _REAP_EVERY
        self._at_failure: list[dict[str, object]] | None = None
        self._is_leaving = False
        self._placements: Placements | None = None
        _limit_early_messages()
        self.routes = Routes(self.core, peer_infos, links, health, self.streams)
        self.watcher = Watcher(self.core, self._enter_thread)
        # A thread can be blocked in a device's driver, and the peers must then still get answers.
        self._threads = [
            threading.Thread(target=self._serve, name="hetccl-p2p", daemon=True)
            for _ in range(2 if device else 1)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def busy(self) -> bool:
        return any(transfer.state < _core.ENDED for transfer in self._transfers())

    def post(self, tensor: Tensor, sends: bool, peer: int | None, tag: int) -> Transfer | None:
        """Starts a send or receive without blocking. A `peer` of None receives from any rank.

        Returns None if there is nothing to wait for.
        """
        if len(self.outstanding) >= self._reap_at:
            self._reap()
        if self.on_streams:
            self._reap_from_streams()
        # A receive also connects, because the links show when the peer has gone.
        if peer not in self.routes and peer is not None:
            self.routes.connect(peer)
        address = _core.plain_address(tensor, self._device_index)
        stand_ins, is_own_send = None, sends and peer == self._rank
        if not address or self._may_be_opaque or is_own_send or tensor.is_conj():
            stand_ins = self._stand_ins(tensor, sends, is_own_send)
            tensor = stand_ins.plain[0]
            address = tensor.data_ptr()
        streams = self.streams
        base, start = 0, None
        if streams and (not stand_ins or tensor.device == self._backend.device):
            base, start = streams.base_of(tensor), streams.start()
        given = _core.ANY_RANK if peer is None else peer
        nbytes = tensor.nbytes
        core = _core.transfer_new(sends, given, tag, address, base, nbytes, start and start.mark)
        transfer = Transfer(self, core, tensor, nbytes, sends, peer, tag)
        transfer.stand_ins = stand_ins
        if self.copying_back and not sends:
            transfer.earlier = [each for each in self.copying_back.copy() if each.tag == tag]
        if streams:
            state = self._start_on_device(transfer, streams, start)
        else:
            state = _core.transfer_start(self.core, core, self.outstanding, transfer, None)
        if self._is_leaving:
            self._abandon(transfer, HetcclError, "the group has been destroyed")
        elif stand_ins and stand_ins.writes_back:
            self.copying_back[transfer] = None
            self.watcher.add(transfer)
        elif sends and state == _core.ENDED:
            self.outstanding.pop(core, None)
            return None
        elif is_own_send:
            return None
        return transfer

    def capture(self, tensor: Tensor, sends: bool, peer: int | None, tag: int) -> Pending:
        """Adds a send or receive to the graph that the current stream is capturing."""
        backend = self._backend
        what, route = (
            "send" if sends else "receive",
            None if peer is None else self.routes.get(peer),
        )
        if peer is None or peer == self._rank:
            raise uncapturable(what, "a graph needs to know the peer, which must be another rank")
        if not route:
            raise uncapturable(what, NEEDS_WARM_UP)
        graph = usable_graph(what, backend)
        require_on_device(what, backend, [tensor])
        require_stream_waits(what, route.links[-1])
        assert isinstance(backend, DeviceBackend)
        if not is_plain(tensor, backend, backend.device) and (callers := backend.callers_stream()):
            graph.follow_launched(callers)
        stand_ins = self._stand_ins(tensor, sends, False)
        guard = self.health.guard
        self._placements = self._placements or Placements(backend, self._resources, guard)
        make = partial(CapturedTransfers, self, backend, self._completer, self._placements)
        return graph.part_of(self, backend, make).capture(graph, stand_ins, sends, peer, tag)

    def post_captured(self, sends: bool, peer: int, tag: int, nbytes: int, placement: int) -> None:
        """Posts a captured transfer for its next replay."""
        if len(self.outstanding) >= self._reap_at:
            self._reap()
        core = _core.transfer_new(sends, peer, tag, 0, True, nbytes, None, placement)
        transfer = Transfer(self, core, None, nbytes, sends, peer, tag)
        transfer.is_captured = True
        _core.transfer_start(self.core, core, self.outstanding, transfer, None)

    def refuse(self) -> None:
        """Raises if the group can take no more transfers."""
        self.explain_failure()
        self.health.check()
        if self._is_leaving:
            raise self.health.local_error(HetcclError, "the group has been destroyed")

    def give_up_if_hopeless(self, transfer: Transfer) -> None:
        """Fails a transfer that waits for a rank that has left, or for a link that has closed."""
        peer, left = transfer.peer, self.health.left
        route = None if peer is None else self.routes.get(peer)
        is_cut_off = route and route.is_closed
        if not (left or is_cut_off) or self.health.failed:
            return
        if transfer.sends:
            is_hopeless = transfer.awaited_ranks()[0] in left
        else:
            others = [rank for rank in range(len(self._peer_infos)) if rank != self._rank]
            is_hopeless = all(map(self._sends_no_more, others if peer is None else [peer]))
        is_matched, is_ready, moved_at = _core.transfer_progress(self.core, transfer.core)
        # A rank that has left still takes the messages that its stream is already waiting for.
        if is_hopeless and (not is_matched or (transfer.sends and is_cut_off)):
            cause = f"it waits for {transfer}, but that rank has left the group"
            self._abandon(transfer, PeerError, cause, transfer.awaited_ranks())
        elif is_cut_off and is_ready and peer is not None:
            # The notice that would explain the closed link can be lost when several ranks go.
            now, info = time.monotonic(), self._peer_infos[peer]
            transfer.cut_off_at = min(transfer.cut_off_at, now)
            if now - max(transfer.cut_off_at, moved_at) > EXPLANATION_SECONDS:
                self.health.fail(
                    PeerError, f"{self.health.me} lost its link to {info}", [info.rank]
                )

    def explain_failure(self) -> None:
        """If the core's mailbox has failed the group, gives the group the reason."""
        health = self.health
        if not health.failed:
            return
        if self._at_failure is None:
            self._at_failure = self.for_dump()
        if health.failure or not (fault := _core.mailbox_fault(self.core)):
            return
        kind, peer, tag, sent, expected, call, status = fault
        me, info = health.me, self._peer_infos[peer]
        if kind == _core.WRONG_SIZE:
            cause = f"{info} sent {sent} bytes with tag {tag}, but {me} receives {expected}"
            return health.fail(MismatchError, cause, {info.rank, me.rank})
        error = {
            _core.WRONG_PROTOCOL: ConnectionError(f"{info} broke the protocol"),
            _core.OUT_OF_MEMORY: MemoryError(),
        }.get(kind, RuntimeError(f"{call} returned error {status}"))
        health.fail_on(error, "sending or receiving")

    def keep_house(self) -> None:
        """Housekeeping for the transfers that nobody waits for. It frees no tensor itself."""
        self.explain_failure()
        self._warn_of_spills()
        if not (transfers := self._transfers()):
            return
        _limit_early_messages()
        for transfer in transfers:
            self.give_up_if_hopeless(transfer)
        if any(transfer.state & _core.ENDED == _core.ENDED for transfer in transfers):
            self._completer.soon(self._reap)

    def totals(self) -> tuple[int, Tally]:
        """How many transfers have succeeded, and the traffic so far."""
        if self.health.is_inherited:
            return 0, Tally()
        crossed, staged, _, succeeded = _core.mailbox_totals(self.core)
        return succeeded, Tally(crossed, staged)

    def past_transfers(self) -> list[dict[str, object]]:
        """A dump's entries for the latest transfers that have succeeded."""
        keys = "call", "peer", "tag", "bytes", "made", "waited", "ended"
        entries = (
            ("send" if sends else "recv", self._peer_infos[peer].rank, *rest)
            for sends, peer, *rest in _core.mailbox_log(self.core)
        )
        return [dict(zip(keys, entry, strict=True)) for entry in entries]

    def for_dump(self) -> list[dict[str, object]]:
        """The transfers to list in a dump: those outstanding now, or when the group failed."""
        return self._at_failure or [
            {
                "call": "send" if transfer.sends else "recv",
                "peer": None if transfer.peer is None else transfer.awaited_ranks()[0],
                "tag": transfer.tag,
                "bytes": transfer.nbytes,
                **_core.transfer_times(self.core, transfer.core),
            }
            for transfer in self._transfers()
            if transfer.state != _core.ENDED and not transfer.error
        ]

    def stop_receiving(self) -> dict[int, int]:
        """Fails the outstanding receives and refuses new transfers, as this rank leaves.

        Returns how many sends have ever been posted to each world rank, so that each peer knows how
        many messages to expect.
        """
        self._is_leaving = True
        for transfer in self._transfers():
            if not (transfer.sends or transfer.is_captured) or transfer.peer == self._rank:
                cause = "the group was destroyed before this receive ended"
                self._abandon(transfer, HetcclError, cause)
        counts = enumerate(self._peer_infos)
        sent = {info.rank: _core.mailbox_counts(self.core, peer)[0] for peer, info in counts}
        return {rank: count for rank, count in sent.items() if count}

    def close(self) -> bool:
        """Waits for the outstanding sends. Returns False if a stream may still use the links."""
        for transfer in self._transfers():
            with suppress(HetcclError):
                transfer.finish()
        self.watcher.close()
        if not self._await_streams():
            return False
        self.routes.close()
        for thread in self._threads:
            thread.join()
        self._reap()
        _core.mailbox_free(self.core)
        self._resources.close()
        return True

    def _await_streams(self) -> bool:
        """Closes the core's mailbox, once spilled messages have gone and the streams are idle."""
        health, deadline = self.health, time.monotonic() + self.health.timeout
        has_failed = False
        streams = self.streams
        while not _core.mailbox_close(self.core) or (streams and streams.has_starts_to_pass()):
            if health.failed and not has_failed:
                has_failed, deadline = True, time.monotonic() + _RELEASE_SECONDS
            if time.monotonic() > deadline:
                if has_failed:
                    return False
                health.time_out("its last messages to be received", health.timeout)
            time.sleep(_POLL_SECONDS)
        return True

    def _stand_ins(self, tensor: Tensor, sends: bool, is_own_send: bool) -> StandIns:
        backend = self._backend
        # hetccl can copy from both host and device memory, so a CPU tensor stays on the CPU.
        home = tensor.device if tensor.is_cpu else backend.device
        # A strided device tensor is copied to its stand-in even for a receive. That loads the
        # kernel which will later copy it back. Loading a kernel waits for all streams, which would
        # not be safe then.
        read = range(sends or not tensor.is_cpu)
        stand_ins = StandIns([tensor], backend, home, read, range(not sends))
        if is_own_send and stand_ins.plain[0] is stand_ins.originals[0]:
            # Such a send ends at once, as its receive may come later in the same thread.
            with torch.inference_mode():
                stand_ins.plain[0] = stand_ins.plain[0].clone()
        return stand_ins

    def _start_on_device(self, transfer: Transfer, streams: Streams, start: Start | None) -> int:
        backend, stand_ins = streams.backend, transfer.stand_ins
        copies_back = bool(start and stand_ins and stand_ins.writes_back)
        transfer.only_orders = bool(start) and streams.is_native and not copies_back
        transfer.owner = start
        # Making a link and copying back need the driver too, but the core does not know of them.
        may_connect = transfer.peer is None and len(self.routes) < len(self._peer_infos)
        if may_connect or (copies_back and not backend.isolates_streams):
            unissued.add(transfer)
        arguments = self.core, transfer.core, self.outstanding, transfer, start and start.stream
        if backend.is_active():
            return _core.transfer_start(*arguments)
        with backend.active():
            return _core.transfer_start(*arguments)

    def _transfers(self) -> list[Transfer]:
        return list(self.outstanding.copy().values())

    def _reap(self) -> None:
        """Lets go of the tensors of the transfers that have ended."""
        for transfer in self._transfers():
            if not (transfer.stand_ins and transfer.stand_ins.writes_back):
                transfer.ended()
        self._reap_at = 2 * len(self.outstanding) + _REAP_EVERY

    def _reap_from_streams(self) -> None:
        """Frees long tensors sooner than `_reap` does, at the cost of one look for each post."""
        # Another thread may be doing the same.
        with suppress(IndexError, ValueError):
            while (oldest := self.on_streams[0]).ended():
                self.on_streams.remove(oldest)

    def _sends_no_more(self, peer: int) -> bool:
        # A rank that has left still delivers what it had posted.
        posted = self.health.left.get(self._peer_infos[peer].rank)
        return posted is not None and posted == _core.mailbox_counts(self.core, peer)[1]

    def _abandon(
        self, transfer: Transfer, kind: type[HetcclError], cause: str, ranks: Sequence[int] = ()
    ) -> None:
        if transfer.is_captured:
            # Its graph goes on, and no caller waits for it, so only the group can tell.
            return self.health.fail(kind, f"in a replay on {self.health.me}, {cause}", ranks)
        # The error comes first, since a thread that is waiting sees the failure at once.
        transfer.error = transfer.error or self.health.local_error(kind, cause, ranks)
        _core.transfer_abandon(self.core, transfer.core)
        if not transfer.state & _core.FAILED:
            transfer.error = None

    def _warn_of_spills(self) -> None:
        if spilled := _core.mailbox_totals(self.core)[2]:
            warn_once(
                f"{self.health.me} has copied {spilled} bytes of its sends to host memory, as "
                "their receiver's GPU was held up, probably by a collective that waits for them",
                topic="spills",
            )

    def _enter_thread(self) -> None:
        if self.streams:
            self.streams.backend.enter_thread()

    def _serve(self) -> None:
        self._enter_thread()
        _core.mailbox_serve(self.core)


def _limit_early_messages() -> None:
    limit = budget.limit.host
    _core.set_early_limit(min(int(limit * _EARLY_SHARE), limit - budget.reserved.host))
