"""The Python half of the one path by which a group starts every collective.

The core's launch (hetccl/csrc/python/launch.c) takes the group's lock, finds the call's routine,
and numbers, records and starts the call. For anything unusual, it calls a method of the Launcher.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from functools import partial
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from .. import _core
from ..device.contract import Backend
from ..errors import HetcclError
from ..executor.aliasing import overwrites_inputs
from ..executor.base import Executor
from ..executor.captured import uncapturable
from ..executor.emulated_ops import EmulatedOp, premultiplied
from ..executor.futures import debts
from ..executor.halves import Halves
from ..executor.host import HostExecutor
from ..executor.pending import Pending
from ..executor.stand_ins import StandIns, is_plain, stand_ins_for
from ..fault.monitor import Monitor
from ..link.links import Links
from ..planner.call import BARRIER, Call, Counts
from ..planner.registered import suits
from ..planner.topology import Lane, Topology
from .capture import Capturer
from .lease import Declined, Lease
from .leases import Leases
from .registered import RegisteredMemory
from .requests import Request, call_of
from .routines import Routine, remember

# A call's routine, its plain tensors, their addresses, and its stand-ins.
Prepared = tuple[Routine, list[Tensor], list[int], StandIns | None]


class Collective(Protocol):
    def __call__(
        self,
        request: Request,
        inputs: list[Tensor],
        outputs: list[Tensor],
        wait: bool,
        timeout: float | None = None,
        counts: Counts | None = None,
        factor: float | Tensor | None = None,
        halves: Halves | None = None,
        /,
    ) -> tuple[Pending, ...]:
        """Starts a collective, and returns what is left to wait for.

        A call that works in place has only outputs. `wait` says that the call is blocking. `counts`
        are the sizes of an all-to-all's blocks, and `factor` is the multiplier of PREMUL_SUM.
        An all-to-all with `halves` leaves its tensors untouched; see `Communicator.suits_halves`.
        """


class Launcher:
    """Starts one group's collectives. It has the cache of routines, and the group's lock."""

    def __init__(
        self,
        backend: Backend,
        topology: Topology,
        rank: int,
        links: Links,
        leases: Leases,
        executor: Executor,
        monitor: Monitor,
        registered: RegisteredMemory,
    ) -> None:
        self._backend, self._topology, self._rank, self._links = backend, topology, rank, links
        self.executor, self.monitor, self._health = executor, monitor, monitor.health
        self._leases, self._registered = leases, registered
        registered.on_first_use = self._expect_registered
        self.routines: dict[Hashable, Routine] = {}
        # Reentrant, so that a signal handler's call gets far enough to be refused.
        self.lock, self.is_closed = threading.RLock(), False
        # Every call goes through `prepare` if the vendor has layouts of its own, or while a call in
        # flight has stand-ins. The core can see neither such a layout, nor an overlap with the
        # tensors that the stand-ins replace.
        self.must_prepare = self._may_be_opaque = type(backend).is_opaque is not Backend.is_opaque
        self._has_stand_ins_in_flight = False
        self.capturer = Capturer(self, links, leases)
        host = executor if isinstance(executor, HostExecutor) else None
        self.state = _core.launch_state_new(
            self._health.guard,
            host.runner if host else None,
            self.lock.acquire,
            self.lock.release,
            debts,
            backend.capturing,
            -1 if backend.device.index is None else backend.device.index,
            self.routines,
            monitor.recorder.unreported,
            monitor.recorder.counts,
            host.running if host else {},
        )
        self.collective: Collective = partial(_core.launch, self.state, self)

    def prepare(
        self,
        key: Hashable,
        request: Request,
        inputs: list[Tensor],
        outputs: list[Tensor],
        counts: Counts | None,
        factor: float | Tensor | None,
        halves: Halves | None,
        wait: bool,
    ) -> Prepared | list[Pending]:
        """Finds or makes the call's routine, and makes any stand-ins that its tensors need.

        If a graph captures the call, returns what is left to wait for instead. The call has no
        number yet, so a ValueError from here leaves the group usable.
        """
        routine = self.routines.get(key)
        if routine is None:
            call, emulated_op = call_of(request, inputs, outputs, self._topology.size)
            is_complex = (inputs + outputs)[0].is_complex()
            routine = Routine(
                call, emulated_op, is_complex, len(inputs), self._topology, self._rank
            )
            if self._registered.is_in_use and suits(self._topology, call):
                routine.always_prepare()
            remember(self.routines, key, routine)
        emulated_op = routine.emulated_op
        if factor is not None:
            emulated_op = premultiplied(emulated_op, outputs[0].dtype, factor)
        is_unlisted = len(inputs) <= 1 and len(outputs) == 1
        may_be_registered = (
            self._registered.is_in_use and is_unlisted and suits(self._topology, routine.call)
        )
        if self._backend.capturing():
            if may_be_registered and self._registered.holds(inputs + outputs):
                why = "the hosts tell each other where registered tensors are; use ordinary memory"
                raise uncapturable(routine.call.kind, why)
            make_plain = partial(self._plain, routine.call, inputs, outputs, emulated_op)
            given = inputs + outputs
            return self.capturer.capture(routine, given, counts, halves, make_plain, wait)
        tensors, stand_ins = self._plain(routine.call, inputs, outputs, emulated_op)
        addresses = [tensor.data_ptr() for tensor in tensors]
        if may_be_registered and not stand_ins:
            if not self._topology.workers:
                names = self._registered.names(tensors)
                is_agreed = None not in names and self._registered.lets_messages_land
                if is_agreed or any(names):
                    routine = self._on_registered_memory(key, routine, len(inputs), is_agreed)
                    addresses += [name or 0 for name in names]
            elif for_workers := self._registered.addresses(tensors):
                routine = self._on_registered_memory(key, routine, len(inputs), True)
                addresses += [0] * len(for_workers) + for_workers
        return routine, list(tensors), addresses, stand_ins

    def compile(
        self, routine: Routine, tensors: list[Tensor], counts: Counts | None, number: int
    ) -> tuple[Prepared, Exception] | None:
        """Compiles the routine of a call that has its number.

        If no lease can serve the call, every member finds so. This then returns an empty call to
        run under that number, and the error to raise afterwards. The group stays usable.

        If a rank left the group before making this call, fails the group and raises instead.
        """
        if number > self.monitor.last_possible:
            self.monitor.fail_for_leaver()
            raise self._health.error()
        lease, is_settled = None, True
        if routine.lane:
            try:
                lease, is_settled = self._lease_for(routine, routine.lane, counts, number)
            except Declined as declined:
                return self._empty_call(), declined.error
        routine.compile(self.executor, self._links, lease, is_settled, len(tensors), counts)
        return None

    def idle_after(self) -> int | None:
        """The number of calls made, if all have succeeded and the group can take more."""
        calls, in_call, _ = _core.launch_state_read(self.state)
        if in_call or self.is_closed or self._health.failed:
            return None
        return calls if self.executor.has_succeeded(calls) else None

    def pins(self, lease: Lease) -> bool:
        return self.capturer.pins(lease)

    def unbind(self, lease: Lease) -> None:
        """Makes the routines let go of a lease. The caller holds the group's lock."""
        for routine in self.routines.values():
            if routine.lease is lease:
                routine.unbind()

    def refuse(self) -> None:
        """Raises if the group can take no more calls."""
        self._health.check()
        if self.is_closed:
            raise self._health.local_error(HetcclError, "the group has been destroyed")

    def refuse_handler(self) -> NoReturn:
        """Raises for a call that a thread makes while it is already starting one."""
        self.refuse()
        raise ValueError(
            f"a signal handler on {self._health.me} interrupted a collective, and so cannot make "
            "another in its group; set a flag there, and make the call later"
        )

    def fail_group(self, error: BaseException) -> None:
        """Fails the group, since its peers would wait for a numbered call that has raised."""
        self.executor.fail_on(error)
        # Tells the peers of a Ctrl-C now, since the process may be about to end.
        self._health.settle()
        if isinstance(error, RuntimeError) and not isinstance(error, HetcclError):
            raise self._health.error() from error

    def _lease_for(
        self, routine: Routine, lane: Lane, counts: Counts | None, number: int
    ) -> tuple[Lease, bool]:
        """A lease that the call fits, as `Leases.for_call` returns one. Raises Declined if none."""
        # Only an all-to-all's sizes differ from rank to rank.
        nbytes, is_common = routine.link_bytes(counts), routine.call.kind != "all_to_all"
        lease, is_settled = self._leases.for_call(lane, number, nbytes, is_common)
        try:
            routine.fit(lease)
        except Declined:
            if not (full := self._leases.larger_than(lease, lane, number, nbytes)):
                raise
            routine.fit(full)
            return full, True
        return lease, is_settled

    def _empty_call(self) -> Prepared:
        nothing = BARRIER._replace(kind="all_reduce", count=0)
        routine = Routine(nothing, None, False, 0, self._topology, self._rank)
        routine.compile(self.executor, self._links, None, True, 1, None)
        return routine, [torch.empty(0, dtype=torch.int32, device=self._backend.device)], [0], None

    def _expect_registered(self) -> None:
        """Has every later call that could work on registered memory go through `prepare`."""
        with self.lock:
            for routine in self.routines.values():
                if suits(self._topology, routine.call):
                    routine.always_prepare()

    def _on_registered_memory(
        self, key: Hashable, usual: Routine, inputs: int, is_agreed: bool
    ) -> Routine:
        """The routine for the same call as `usual`, on registered memory.

        Unless that `is_agreed` among the ranks, the routine only sends in place.
        """
        # The usual routine must stay cached too, though the core never marks it as used.
        usual.last_used = _core.launch_state_read(self.state)[0]
        if not (routine := self.routines.get(key := (key, "registered", is_agreed))):
            call = usual.call._replace(registered=is_agreed)
            routine = Routine(call, None, False, inputs, self._topology, self._rank)
            routine.has_names = not self._topology.workers
            remember(self.routines, key, routine)
        return routine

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
            self._backend,
            len(inputs),
            self.executor,
        )
        stand_ins = None
        needs_any = bool(emulated_op) or not all(
            is_plain(t, backend, backend.device) for t in tensors
        )
        if needs_any or (executor.in_flight and self._has_stand_ins_in_flight):
            executor.follow_overlapping(tensors, needs_any)
        if needs_any:
            stand_ins = stand_ins_for(call, inputs, outputs, emulated_op, backend, self._rank)
            tensors = stand_ins.plain
        if count and overwrites_inputs(
            call, tensors[:count], tensors[count:], self._rank, self._topology.size
        ):
            executor.follow_overlapping(tensors[:count], has_stand_ins=True)
            stand_ins = stand_ins or stand_ins_for(call, inputs, outputs, None, backend, self._rank)
            tensors = stand_ins.plain
            tensors[:count] = [tensor.detach().clone() for tensor in tensors[:count]]
        if stand_ins or not executor.in_flight:
            self._has_stand_ins_in_flight = bool(stand_ins)
            self.must_prepare = self._may_be_opaque or bool(stand_ins)
        return tensors, stand_ins
