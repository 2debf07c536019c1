"""The communicator is one rank's part of a group. Every collective goes through `collective`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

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
from ..errors import HetcclError
from ..executor.aliasing import overwrites_inputs
from ..executor.base import Executor
from ..executor.emulated_ops import EmulatedOp, premultiplied
from ..executor.futures import await_callbacks, debts
from ..executor.host import HostExecutor
from ..executor.libraries import Libraries, honoured
from ..executor.pending import Pending
from ..executor.stand_ins import StandIns, is_plain, stand_ins_for
from ..executor.stream import StreamExecutor
from ..fault.control_plane import ControlPlane
from ..fault.monitor import Monitor
from ..link.budget import Budget
from ..link.links import Links
from ..link.stats import Stats
from ..p2p.progress import PointToPoint
from ..planner.call import Call, Counts
from ..planner.steps import Fold
from ..planner.topology import Lane
from .requests import Request, call_of
from .routines import Routine, Routines

# Destroying a group warns once it has waited this long.
_PATIENT_SECONDS = 5.0
_STRIDED = torch.strided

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
    """Numbers the group's calls, hands them to its executor, and ends them when it closes."""

    def __init__(
        self,
        name: str,
        peer_infos: Sequence[PeerInfo],
        rank: int,
        timeout: float,
        services: Services,
    ) -> None:
        """From here on the group hears of failures. It can take calls once `assemble` returns."""
        self.name, self.peer_infos, self.rank, self.size = name, peer_infos, rank, len(peer_infos)
        self._services, self.backend = services, services.backend
        self.device = self.backend.device
        self.on_device = isinstance(self.backend, DeviceBackend)
        self._capturing = self.backend.capturing
        self.monitor = Monitor(
            name, peer_infos, rank, timeout, services.control, services.after_failure
        )
        self.monitor.unfinished = self._unfinished
        self.health, recorder = self.monitor.health, self.monitor.recorder
        self._record, self._record_counts = recorder.unreported.append, recorder.counts.append
        self.assembled = threading.Event()
        self._lock = threading.RLock()
        # Whether the lock's holder is starting a call, which a signal handler may interrupt.
        self._in_call = False
        # Whether the next call must look at its tensors in Python, and not only in the core.
        self._may_be_opaque = type(self.backend).is_opaque is not Backend.is_opaque
        self._has_stand_ins_in_flight = False
        self._routines = Routines()
        self._stats = Stats()
        self._calls = 0
        self._closed_at = 0.0

    def assemble(
        self, jobs_store: dist.Store, pg_options: Any, budget: Budget, is_bulk: bool
    ) -> None:
        """Agrees with the other members on the size of the slots."""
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
        # Host libraries are cheap to join now, while the store is sure to be alive.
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
        self.assembled.set()

    def library(self, device: torch.device) -> Any:
        """The vendor's own backend for `device`, if that spans the group."""
        spans = self._domain.library and len(self._domain.ranks) == self.size
        if not spans or device.type != self.device.type or self._closed_at:
            return None
        return self._libraries.expose(self._domain.ranks)

    def _join_host_library(self) -> None:
        domain = self._domain
        if domain.library and not self.on_device:
            self._libraries.join(domain.ranks)
            self._libraries.join(self.topology.teams.get(self.rank, domain.ranks))

    def collective(
        self,
        request: Request,
        inputs: list[Tensor],
        outputs: list[Tensor],
        wait: bool,
        timeout: float | None = None,
        counts: Counts | None = None,
        factor: float | Tensor | None = None,
    ) -> tuple[Pending, ...]:
        """Starts a collective, and returns what is left to wait for.

        A call that works in place has only outputs. `wait` says that the call is blocking, `counts`
        are an all-to-all's, and `factor` is PREMUL_SUM's.
        """
        if self._closed_at:
            self._refuse()
        if debts.turns:
            await_callbacks()
        tensors, stand_ins = inputs + outputs, None
        key, addresses = _core.inspect(
            request, tensors, len(inputs), counts is None, _STRIDED, self.device
        )
        try:
            routine = self._routines[key]
            self._routines.move_to_end(key)
        except KeyError:
            routine = None
        if routine is None:
            call, emulated_op = call_of(request, inputs, outputs, self.size)
            routine = Routine(call, emulated_op, self.topology, self.rank, len(inputs))
            self._routines.add(key, routine)
        counts, emulated_op = counts or routine.counts, routine.emulated_op
        if factor is not None:
            emulated_op = premultiplied(emulated_op, outputs[0].dtype, factor)
        if self.on_device and self._capturing():
            return self._capture(routine, tensors, counts, emulated_op)
        if not addresses or emulated_op or self._has_stand_ins_in_flight or self._may_be_opaque:
            tensors, stand_ins = self._plain(routine.call, inputs, outputs, emulated_op)
            addresses = [tensor.data_ptr() for tensor in tensors]
        with self._lock:
            if self._in_call:
                self._refuse_handler()
            try:
                # Set first, so that a signal handler's call cannot take this one's number.
                self._in_call = True
                if self._closed_at or _core.guard_failure(self.health.guard):
                    self._refuse()
                return self._launch(routine, tensors, addresses, counts, stand_ins, wait, timeout)
            finally:
                self._in_call = False

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Copies on this rank alone, after the calls in flight that use either tensor."""
        self._refuse()
        self._executor.follow_overlapping([target, source], has_stand_ins=True)
        with torch.inference_mode():
            target.data.copy_(source.reshape(target.shape))

    def transfer(self, tensor: Tensor, sends: bool, peer: int | None, tag: int) -> Pending:
        """Starts a send or a receive. A receive with no `peer` takes a message from any rank."""
        self._refuse()
        if self._capturing():
            raise _uncapturable("send or receive")
        return self._p2p.post(tensor, sends, peer, tag)

    def stats(self) -> dict[str, Any]:
        def world(ranks: Sequence[int]) -> list[int]:
            return [self.peer_infos[rank].rank for rank in ranks]

        carrying = [link for (_, lane), link in self.links.existing().items() if lane != Lane.STAMP]
        links = sorted(carrying, key=lambda link: link.peer.rank)
        return {
            **self._stats.total()._asdict(),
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

    def on_tick(self) -> None:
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
        return self._calls

    @property
    def busy(self) -> bool:
        return self._in_call or self._executor.busy or self._p2p.busy

    def disown(self) -> None:
        """Closes a forked child's copy of the group, whose memory the peers still share."""
        self.health.disown()
        self._lock, self._in_call, self._closed_at = threading.RLock(), False, time.monotonic()

    def leave(self) -> None:
        """Tells the peers that this rank makes no more calls, even while a thread is in one."""
        if not self._closed_at:
            self._closed_at = time.monotonic()
            self.monitor.leave(self._p2p.stop_receiving())

    def close(self) -> None:
        """Finishes the calls that were made, unless the group fails, and frees its resources."""
        self.leave()
        # Waits for a thread that is still in a call.
        with self._lock:
            pass
        self._p2p.close()
        if not self._executor.close():
            return _abandoned.append(self)
        self.completer.close()
        self.links.flush()
        self._libraries.close()
        self._routines.clear()
        self.links.close()
        self._budget.release(self._reserved)

    def _launch(
        self,
        routine: Routine,
        tensors: list[Tensor],
        addresses: list[int],
        counts: Counts | None,
        stand_ins: StandIns | None,
        wait: bool,
        timeout: float | None,
    ) -> tuple[Pending, ...]:
        """Numbers a call, records it and starts it. From here on, any error fails the group."""
        executor = self._executor
        try:
            self._calls = number = self._calls + 1
            self._record(routine.signature)
            if counts and not routine.counts:
                self._record_counts((number, counts))
            if timeout:
                _core.guard_time_call(self.health.guard, number, timeout)
            if number > self.monitor.last_possible:
                self.monitor.fail_for_leaver()
                raise self.health.error()
            if not routine.compiled or (
                counts and routine.unused_peers and routine.new_peers(counts)
            ):
                routine.compile(executor, self.links, len(tensors), counts)
            binding = routine.binding
            if binding.needs_scratch:
                tensors = [*tensors, executor.scratch.tensor()]
                addresses.append(tensors[-1].data_ptr())
            elif counts and binding.needs_block_addresses:
                addresses = [addresses[index] + at for index, at, _ in binding.blocks(counts)]
            pending = executor.launch(
                routine.compiled, tensors, addresses, counts, stand_ins, number, wait
            )
        except BaseException as error:
            # The peers are in this call, and would wait for the rest of it.
            executor.fail_on(error)
            if isinstance(error, RuntimeError) and not isinstance(error, HetcclError):
                raise self.health.error() from error
            raise
        device_data = self.on_device and not (stand_ins and stand_ins.has_cpu_tensors)
        tally: Any = routine.tally
        self._stats.add(tally.of(counts, device_data) if counts else tally, device_data)
        return pending

    def _plain(
        self,
        call: Call,
        inputs: list[Tensor],
        outputs: list[Tensor],
        emulated_op: EmulatedOp | None,
    ) -> tuple[list[Tensor], StandIns | None]:
        """The tensors that the plan runs on, with stand-ins for any that it cannot use."""
        tensors, backend, count, executor = (
            inputs + outputs,
            self.backend,
            len(inputs),
            self._executor,
        )
        stand_ins = None
        needs_any = bool(emulated_op) or not all(is_plain(t, backend, self.device) for t in tensors)
        if executor.in_flight and (needs_any or self._has_stand_ins_in_flight):
            executor.follow_overlapping(tensors, needs_any)
        if needs_any:
            stand_ins = stand_ins_for(call, inputs, outputs, emulated_op, backend, self.rank)
            tensors = stand_ins.plain
        if count and overwrites_inputs(
            call, tensors[:count], tensors[count:], self.rank, self.size
        ):
            executor.follow_overlapping(tensors[:count], has_stand_ins=True)
            stand_ins = stand_ins or stand_ins_for(call, inputs, outputs, None, backend, self.rank)
            tensors = stand_ins.plain
            tensors[:count] = [tensor.detach().clone() for tensor in tensors[:count]]
        if stand_ins or not executor.in_flight:
            self._has_stand_ins_in_flight = bool(stand_ins)
        return tensors, stand_ins

    def _capture(
        self,
        routine: Routine,
        tensors: list[Tensor],
        counts: Counts | None,
        emulated_op: EmulatedOp | None,
    ) -> tuple[()]:
        """Records a call in a CUDA graph, if the vendor's library does all of it.

        hetccl's own steps wait for counters to reach values that would be long past at a replay.
        """
        assert isinstance(self._executor, StreamExecutor)
        self._refuse()
        plain = not emulated_op and all(
            not tensor.numel() or is_plain(tensor, self.backend, self.device) for tensor in tensors
        )
        steps = routine.binding.plan.steps if routine.compiled else None
        by_library = steps is not None and not any(isinstance(step, Fold) for step in steps)
        if not (by_library and plain and len(self.topology.domains) == 1):
            raise _uncapturable(routine.call.kind)
        self._executor.capture(routine.compiled, tensors, counts)
        return ()

    def _refuse_handler(self) -> NoReturn:
        self._refuse()
        raise ValueError(
            f"a signal handler on {self.health.me} interrupted a collective, and so cannot make "
            "another in its group; set a flag there, and make the call later"
        )

    def _refuse(self) -> None:
        """Raises if the group can take no more calls."""
        self.health.check()
        if self._closed_at:
            raise self.health.local_error(HetcclError, "the group has been destroyed")

    def _unfinished(self) -> int:
        """The number of the oldest collective that has not ended well, or 0."""
        number = self._calls + 1
        while number > 1 and not self._executor.has_succeeded(number - 1):
            number -= 1
        return number if number <= self._calls else 0


def _uncapturable(what: str) -> ValueError:
    return ValueError(
        f"hetccl cannot capture this {what} in a graph; make the call outside the capture. Only a "
        "collective in a group of one vendor domain can be, on contiguous device tensors, and "
        "after the same call has run once"
    )
