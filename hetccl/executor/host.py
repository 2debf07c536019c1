"""The host executor: a plan becomes an array of steps that the C core runs without the GIL."""

from __future__ import annotations

import threading
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _core
from ..common.constants import SLICE_SECONDS
from ..device.contract import Backend
from ..fault.health import Health
from ..planner.steps import Fold
from .base import MASK, Executor, Queued, Shortcut
from .binding import Binding
from .pending import Pending
from .program import program_of
from .stand_ins import StandIns
from .vendor import VendorCalls


class _Compiled(NamedTuple):
    program: _core.Program
    binding: Binding


class _Queued(Queued):
    def __init__(self, executor: HostExecutor, number: int, stand_ins: StandIns | None) -> None:
        super().__init__(executor.health)
        self._executor, self._number = executor, number
        self.tensors, self.stand_ins = executor.running[number][1], stand_ins

    def ended(self, limit: float = 0.0) -> bool:
        if not _core.runner_wait(self._executor.runner, self._number, limit):
            return False
        self._executor.running.pop(self._number, None)
        self.tensors, self.stand_ins = [], None
        return True

    def wait(self, limit: float) -> None:
        self._block(self.ended, limit)
        if not _core.runner_succeeded(self._executor.runner, self._number):
            raise self.health.error()


class HostExecutor(Executor):
    def __init__(
        self, backend: Backend, scratch_bytes: int, health: Health, vendor: VendorCalls
    ) -> None:
        super().__init__(backend, scratch_bytes, health, vendor)
        self.runner = _core.runner_new(health.guard)
        # The core holds only addresses; these keep a call's program and tensors alive.
        self.running: dict[int, tuple[_Compiled, list[Tensor], StandIns | None]] = {}
        self._server: threading.Thread | None = None

    def compile(self, binding: Binding) -> _Compiled:
        return _Compiled(program_of(binding, folds=True), binding)

    def launch(
        self,
        compiled: _Compiled,
        tensors: list[Tensor],
        stand_ins: StandIns | None,
        number: int,
        wait: bool,
    ) -> tuple[Pending, ...]:
        number &= MASK
        if len(tensors) < compiled.binding.tensor_count:
            tensors = [*tensors, self.scratch.tensor()]
        self.running[number] = compiled, tensors, stand_ins
        addresses = [tensor.data_ptr() for tensor in tensors]
        copies_back = bool(stand_ins and stand_ins.writes_back)
        succeeded = _core.runner_launch(
            self.runner, compiled.program, wait, self._vendor_step, number, addresses, copies_back
        )
        if succeeded is None:
            return (self._queued(number, stand_ins),)
        del self.running[number]
        if not succeeded:
            raise self.health.error()
        return ()

    def shortcut(self, compiled: _Compiled) -> Shortcut | None:
        """The core runs it alone, if it needs no scratch or vendor and no call is in flight."""
        plan = compiled.binding.plan
        if any(plan.scratch) or not all(isinstance(step, Fold) for step in plan.steps):
            return None
        run = partial(_core.runner_launch, self.runner, compiled.program, True, self._vendor_step)
        return Shortcut(self.in_flight.__len__, run)

    def has_succeeded(self, number: int) -> bool:
        return _core.runner_succeeded(self.runner, number & MASK)

    def close(self) -> bool:
        _core.runner_stop(self.runner)
        while self._server and self._server.is_alive():
            self._server.join(SLICE_SECONDS)
        self.reap()
        self.scratch.release()
        return True

    def _queued(self, number: int, stand_ins: StandIns | None) -> _Queued:
        pending = _Queued(self, number, stand_ins)
        self.in_flight.append(pending)
        if self._server is None:
            # A Python thread that lives in the core, and comes out only for a vendor's call.
            self._server = threading.Thread(
                target=_core.runner_serve,
                args=(self.runner, self._vendor_step),
                name="hetccl-runner",
                daemon=True,
            )
            self._server.start()
        self.reap()
        return pending

    def _vendor_step(self, number: int, index: int, chunk: int) -> bool:
        (_, binding), tensors, stand_ins = self.running[number]
        try:
            if stand_ins and index == len(binding.plan.steps):
                stand_ins.finish()
                return True
            step = binding.plan.steps[index]
            assert not isinstance(step, Fold)
            self.vendor.agree(step.members, binding.signature, number)
            with torch.inference_mode():
                self.vendor.run(step, chunk, binding, tensors)
        except Exception as error:
            self.fail_on(error)
            return False
        return True
