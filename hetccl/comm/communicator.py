"""One group: numbers its calls, keeps their plans, and sees it through failure and exit."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from ..executor.binding import Binding
from ..executor.emulated_ops import EmulatedOp
from ..executor.futures import await_callbacks, debts
from ..executor.host import HostExecutor
from ..executor.pending import Pending
from ..executor.stand_ins import StandIns, is_plain, stand_ins_for
from ..executor.stream import StreamExecutor
from ..executor.vendor import VendorCalls, honoured
from ..fault.control_plane import ControlPlane
from ..fault.monitor import Monitor
from ..link.budget import Budget
from ..link.links import Links
from ..link.stats import Stats, Tally, tally_of_plan
from ..p2p.progress import PointToPoint
from ..planner import plan
from ..planner.call import Call
from ..planner.steps import Fold, Plan
from ..planner.topology import Lane
from .tracing import may_be_tracing, refuse_tracing

_CACHED_PLANS = 512
_PATIENT_SECONDS = 5.0

# Groups whose memory a stuck stream may still touch.
_abandoned: list[object] = []


@dataclass(frozen=True)
class Services:
    """What a job lends its groups."""

    backend: Backend
    listener: Listener
    control: ControlPlane
    after_failure: Callable[[], None]


class _Routine(NamedTuple):
    compiled: Any
    signature: str
    tally: Tally
    by_library: bool


# A call, and how many inputs and outputs it has.
_Form = tuple[Call, int, int]
# A form, its signature, the bytes that cross borders, and a Shortcut's two parts.
_Repeat = tuple[_Form, str, int, Callable[[], object], Callable[[int, list[int]], object]]


class Communicator:
    def __init__(
        self,
        name: str,
        peer_infos: Sequence[PeerInfo],
        rank: int,
        timeout: float,
        services: Services,
    ) -> None:
        """The group can hear notices from here on, and take calls once `assemble` returns."""
        self.name, self.peer_infos, self.rank, self.size = name, peer_infos, rank, len(peer_infos)
        self._services, self.backend = services, services.backend
        self.device = self.backend.device
        self.on_device = isinstance(self.backend, DeviceBackend)
        self._capturing = self.backend.capturing
        self.monitor = Monitor(
            name, peer_infos, rank, timeout, services.control, services.after_failure
        )
        self.monitor.unfinished = self._unfinished
        self.health, self._note = self.monitor.health, self.monitor.recorder.unreported.append
        self.assembled = threading.Event()
        self._lock = threading.RLock()
        # Whether a call in flight may have stand-ins for its tensors.
        self._in_call = self._has_staged = False
        self._routines: dict[_Form, _Routine] = {}
        self._repeats: dict[Hashable, _Repeat] = {}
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
        self._vendor = VendorCalls(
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
            StreamExecutor(self.backend, self.topology, health, self._vendor)
            if isinstance(self.backend, DeviceBackend)
            else HostExecutor(self.backend, self.topology.scratch_bytes, health, self._vendor)
        )
        self.completer = self._executor.completer
        self._p2p = PointToPoint(self.backend, peer_infos, self.links, health, self._stats)
        self.assembled.set()

    def library(self, device: torch.device) -> Any:
        """The vendor's own backend for `device`, if that spans the group."""
        spans = self._domain.library and len(self._domain.ranks) == self.size
        if not spans or device.type != self.device.type or self._closed_at:
            return None
        return self._vendor.expose(self._domain.ranks)

    def _join_host_library(self) -> None:
        domain = self._domain
        if domain.library and not self.on_device:
            self._vendor.join(domain.ranks)
            self._vendor.join(self.topology.teams.get(self.rank, domain.ranks))

    def collective(
        self,
        call: Call,
        inputs: list[Tensor],
        outputs: list[Tensor],
        wait: bool,
        emulated_op: EmulatedOp | None = None,
        timeout: float | None = None,
    ) -> tuple[Pending, ...]:
        """Starts a call. With no inputs, and some outputs, it may read those."""
        if self._closed_at:
            self._refuse()
        if may_be_tracing():
            refuse_tracing(call.kind)
        if self._capturing():
            return self._capture(call, inputs, outputs, emulated_op)
        if debts.turns:
            await_callbacks()
        tensors, stand_ins = self._plain(call, inputs, outputs, emulated_op)
        return self._launch((call, len(inputs), len(outputs)), tensors, stand_ins, wait, timeout)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """On this rank alone, but after the calls in flight that use either."""
        self._refuse()
        self._executor.follow_overlapping([target, source], staged=True)
        with torch.inference_mode():
            target.data.copy_(source.reshape(target.shape))

    def remember(self, key: Hashable, call: Call, tensor: Tensor) -> None:
        """Lets an all-reduce be repeated, if the executor has a shortcut for it."""
        routine = self._routines.get(form := (call, 0, 1))
        if key in self._repeats or not routine or len(self._repeats) >= _CACHED_PLANS:
            return
        shortcut = self._executor.shortcut(routine.compiled)
        if shortcut and is_plain(tensor, self.backend, self.device):
            crossed = routine.tally.cross_domain_bytes_sent
            self._repeats[key] = form, routine.signature, crossed, *shortcut

    def repeat(self, key: Hashable, tensors: list[Tensor]) -> bool:
        """A remembered blocking call, by the shortest path. False if it needs the full one."""
        known = self._repeats.get(key)
        if not known or debts.turns or not (address := tensors[0].data_ptr()):
            return False
        _, signature, crossed, is_barred, run = known
        with self._lock:
            if self._in_call:
                return False
            try:
                # Set first, so that a signal handler's call cannot take this one's number.
                self._in_call = True
                number = self._calls + 1
                if self._closed_at or number > self.monitor.last_possible or is_barred():
                    return False
                self._calls = number
                self._note(signature)
                if not run(number, [address]):
                    raise self.health.error()
            except BaseException as error:
                self._executor.fail_on(error)
                raise
            finally:
                self._in_call = False
            self._stats.crossed += crossed
        return True

    def repeat_async(self, key: Hashable, tensor: Tensor) -> tuple[Pending, ...]:
        """A remembered call, whose tensor is known to be plain. Empty if it needs the full path."""
        known = self._repeats.get(key)
        if not known or debts.turns or self._has_staged or self._capturing():
            return ()
        return self._launch(known[0], [tensor], None, False, None) if tensor.data_ptr() else ()

    def transfer(self, tensor: Tensor, sends: bool, peer: int | None, tag: int) -> Pending:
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
        """For a dump."""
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
        self.health.settle()
        self.health.log_if_unheard(time.monotonic())
        waiting = self._unfinished()  # A device's executor learns of progress only when asked.
        self.monitor.report()
        self._vendor.adopt_timeout()
        if self.health.failed:
            self._vendor.abort()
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
        """In a forked child, where the group's memory is still shared with the parent's peers."""
        self.health.disown()
        self._lock, self._in_call, self._closed_at = threading.RLock(), False, time.monotonic()
        self._repeats = {}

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
        self._vendor.close()
        self._routines.clear()
        self._repeats.clear()
        self.links.close()
        self._budget.release(self._reserved)

    def _plain(
        self,
        call: Call,
        inputs: list[Tensor],
        outputs: list[Tensor],
        emulated_op: EmulatedOp | None,
    ) -> tuple[list[Tensor], StandIns | None]:
        """The tensors that the plan runs on."""
        tensors, backend, count = inputs + outputs, self.backend, len(inputs)
        staged, stand_ins = bool(emulated_op), None
        for tensor in tensors:
            staged = staged or not is_plain(tensor, backend, self.device)
        if self._executor.in_flight and (staged or self._has_staged):
            self._executor.follow_overlapping(tensors, staged)
        self._has_staged = staged or (self._has_staged and bool(self._executor.in_flight))
        if staged:
            stand_ins = stand_ins_for(call, inputs, outputs, emulated_op, backend, self.rank)
            tensors = stand_ins.plain
        if count and overwrites_inputs(
            call, tensors[:count], tensors[count:], self.rank, self.size
        ):
            self._executor.follow_overlapping(tensors[:count], staged=True)
            stand_ins = stand_ins or stand_ins_for(call, inputs, outputs, None, backend, self.rank)
            tensors = stand_ins.plain
            tensors[:count] = [tensor.detach().clone() for tensor in tensors[:count]]
            self._has_staged = True
        return tensors, stand_ins

    def _launch(
        self,
        form: _Form,
        tensors: list[Tensor],
        stand_ins: StandIns | None,
        wait: bool,
        timeout: float | None,
    ) -> tuple[Pending, ...]:
        with self._lock:
            if self._in_call:
                self._refuse()
                raise ValueError(
                    f"a signal handler on {self.health.me} interrupted a collective, and so cannot "
                    "make another in its group; set a flag there, and make the call later"
                )
            try:
                # Set first, so that a signal handler's call cannot take this one's number.
                self._in_call = True
                if self._closed_at or _core.guard_failure(self.health.guard):
                    self._refuse()
                known = self._routines.get(form) or self._plan(form[0])
                return self._start(form, known, tensors, stand_ins, wait, timeout)
            finally:
                self._in_call = False

    def _start(
        self,
        form: _Form,
        known: _Routine | Plan,
        tensors: list[Tensor],
        stand_ins: StandIns | None,
        wait: bool,
        timeout: float | None,
    ) -> tuple[Pending, ...]:
        """Numbers the call and hands it to the executor. From here on, an error fails the group."""
        call = form[0]
        try:
            self._calls = number = self._calls + 1
            self._note(call.signature() if isinstance(known, Plan) else known.signature)
            if timeout:
                _core.guard_time_call(self.health.guard, number, timeout)
            if call.sends:
                self.monitor.recorder.note_exchange(number, call)
            if number > self.monitor.last_possible:
                self.monitor.fail_for_leaver()
                raise self.health.error()
            routine = self._compile(form, known) if isinstance(known, Plan) else known
            pending = self._executor.launch(routine.compiled, tensors, stand_ins, number, wait)
        except BaseException as error:
            # The peers are in this call, and would wait for the rest of it.
            self._executor.fail_on(error)
            if isinstance(error, RuntimeError) and not isinstance(error, HetcclError):
                raise self.health.error() from error
            raise
        self._stats.add(
            routine.tally, self.on_device and not (stand_ins and stand_ins.has_cpu_tensors)
        )
        return pending

    def _plan(self, call: Call) -> Plan:
        for domain in self.topology.domains:
            mine = self.rank in domain.ranks
            if mine and domain.library and not domain.library.serves(call.fold_op, call.dtype):
                warn_once(
                    f"{domain.library.name} has no {call.op} of {call.dtype}, so hetccl's own "
                    f"channels carry that inside domain {domain.name!r}"
                )
        return plan(self.topology, call, self.rank)

    def _compile(self, form: _Form, planned: Plan) -> _Routine:
        call, inputs, outputs = form
        peers = sorted({*planned.traffic("sources"), *planned.traffic("targets")})
        links = {peer: self.links.needed(peer, planned.lane) for peer in peers}
        binding = Binding(call, planned, links, self.rank, self.size, inputs, outputs)
        tally = tally_of_plan(planned, links, self.health.me.domain, call.itemsize)
        by_library = not any(isinstance(step, Fold) for step in planned.steps)
        if len(self._routines) >= _CACHED_PLANS:
            del self._routines[next(iter(self._routines))]
        compiled = self._executor.compile(binding)
        self._routines[form] = _Routine(compiled, sys.intern(call.signature()), tally, by_library)
        return self._routines[form]

    def _capture(
        self,
        call: Call,
        inputs: list[Tensor],
        outputs: list[Tensor],
        emulated_op: EmulatedOp | None,
    ) -> tuple[()]:
        """A replayed graph would wait for counter values long past, so only a library's can."""
        assert isinstance(self._executor, StreamExecutor)
        self._refuse()
        routine = self._routines.get((call, len(inputs), len(outputs)))
        tensors = inputs + outputs
        plain = not emulated_op and all(
            not tensor.numel() or is_plain(tensor, self.backend, self.device) for tensor in tensors
        )
        if not (routine and routine.by_library and plain and len(self.topology.domains) == 1):
            raise _uncapturable(call.kind)
        self._executor.capture(routine.compiled, tensors)
        return ()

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
