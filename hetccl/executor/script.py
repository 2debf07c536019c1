"""A script is a plan compiled for a device: the driver and library calls that enqueue each step."""

from __future__ import annotations

from array import array
from collections.abc import Container, Iterator

from .. import _core
from ..bootstrap.peer_info import PeerInfo
from ..device.contract import DeviceBackend, Stream
from ..device.native_call import COPY_ON_HOST, Given, LibraryCalls, NativeCall
from ..planner.batches import batches
from ..planner.call import Counts
from ..planner.steps import Buffer, Exchange, Fold, Operand, Part, Span, Step
from ..planner.topology import RING_SLOTS
from .binding import Binding
from .libraries import Libraries
from .program import operands_of, program_of
from .torch_steps import TorchSteps
from .workspace import Workspace

# From this size a copy to or from the host is left to a copy engine, which fills PCIe without
# taking a multiprocessor. So is a copy that is alone in its batch, since it saves no launch.
_LONG_COPY_BYTES = 256 << 10
_ANY_SIZE = 1 << 62
# In place of a number of calls: an earlier or later step of the batch carries this one out.
_BY_ANOTHER_STEP = -1
# A bound for a plan through gateways, which learns its blocks' sizes too late to count them.
_MOST_FORWARDED_MESSAGES = 1 << 24


class Script:
    """The calls that enqueue one plan on a stream.

    The core puts most folds into the table of one kernel for their batch. For most other steps it
    calls the driver's or the library's C functions. The rest are listed in `in_python`, and the
    core leaves them to `torch_steps`.
    """

    def __init__(
        self,
        binding: Binding,
        backend: DeviceBackend,
        libraries: Libraries,
        workspace: Workspace,
        me: PeerInfo,
        cpu_ranks: Container[int],
        may_spin: bool,
    ) -> None:
        """`may_spin` says that a kernel may wait for a counter, where that saves time."""
        self.binding, self._backend = binding, backend
        self._libraries, self._cpu_ranks = libraries, cpu_ranks
        plan, call = binding.plan, binding.call
        self._traffic = plan.traffic("targets"), plan.traffic("sources")
        uses, actions = array("q"), array("q")
        calls: list[bytes] = []
        for link in binding.links.values():
            uses.extend((link.device_shift, link.direct, link.needs_descriptors))
        self._kernels = kernels = backend.driver_calls and backend.driver_calls.kernels
        self.in_python: list[Step] = []
        home = {peer for peer, link in binding.links.items() if link.peer.domain == me.domain}
        self.torch_steps = TorchSteps(binding, backend, libraries, workspace)
        self.has_folds = any(isinstance(step, Fold) for step in plan.steps)
        # Whether the kernel can do all that is not the library's, as a graph needs.
        self.suits_tables = not binding.has_names and all(
            self._table_limit(step, is_alone=False) for step in plan.steps if isinstance(step, Fold)
        )
        for batch in batches(plan, call, home):
            absorbed = self.torch_steps.join_folds(batch)
            for index, step in zip(batch, plan.steps[batch.start : batch.stop], strict=True):
                if index in absorbed:
                    actions.extend((0, _BY_ANOTHER_STEP, 0, False, batch.stop))
                    continue
                limit = self._table_limit(step, is_alone=len(batch) == 1)
                own = self._calls_of(step) if limit < _ANY_SIZE else []
                touches_host = isinstance(step, Fold) and self._touches_host(step)
                actions.extend((len(calls), len(own), limit, touches_host, batch.stop))
                calls += [each.packed() for each in own]
                if not own and limit < _ANY_SIZE:
                    self.in_python.append(step)
        self.core = _core.script_new(
            program_of(binding, folds=False),
            actions.tobytes(),
            b"".join(calls),
            uses.tobytes(),
            kernels.steps.packed() if kernels else None,
            kernels.dtypes.index(call.dtype) if kernels and call.dtype in kernels.dtypes else 0,
            kernels.ops.index(call.fold_op) if kernels and call.fold_op else 0,
            may_spin,
            bool(kernels) and self.suits_tables,
        )

    def counter_ranges(self, counts: Counts | None) -> Iterator[tuple[int, int]]:
        """For each channel: bounds on the values of its counters during the next call."""
        binding = self.binding
        for side, traffic in enumerate(self._traffic):
            for peer, (messages, _) in traffic.items():
                link = binding.links[peer]
                if counts and binding.prelude:
                    messages = _MOST_FORWARDED_MESSAGES
                elif counts:
                    messages = max(counts) // (link.slot_bytes // binding.call.itemsize) + 1
                first = _core.link_counts(link.core)[side]
                yield first - RING_SLOTS, first + messages + RING_SLOTS

    def load_kernels(self, stream: Stream) -> None:
        folds = [step for step in self.in_python if isinstance(step, Fold)]
        self.torch_steps.load_kernels(stream, folds)

    def _table_limit(self, step: Step, is_alone: bool) -> int:
        """The size in bytes below which the step goes into its batch's table."""
        kernels, operands = self._kernels, operands_of(step)
        if not (kernels and isinstance(step, Fold)) or len(operands) > _core.MOST_TABLE_OPERANDS:
            return 0
        if not self.binding.only_copies(step):
            return _ANY_SIZE if self.binding.call.dtype in kernels.dtypes and not step.divide else 0
        suits_engine = (is_alone and len(operands) == 2) or not all(map(self._on_device, operands))
        return _LONG_COPY_BYTES if suits_engine else _ANY_SIZE

    def _touches_host(self, step: Fold) -> bool:
        return any(
            each.is_peers and each.block in self._cpu_ranks
            if isinstance(each, Span)
            else not self._on_device(each)
            for each in operands_of(step)
        )

    def _on_device(self, operand: Operand) -> bool:
        return not isinstance(operand, Part) or self.binding.links[operand.peer].direct

    def _calls_of(self, step: Step) -> list[NativeCall]:
        if isinstance(step, Fold):
            return self._copy_calls(step)
        library = self._libraries.native_calls(step.members)
        return self._library_calls(library, step) if library else []

    def _copy_calls(self, step: Fold) -> list[NativeCall]:
        driver = self._backend.driver_calls
        if not self.binding.only_copies(step):
            return []
        on_device = list(map(self._on_device, operands_of(step)))
        if not driver:
            # The enqueuing thread has itself waited for both slots, so it can copy between them.
            return [COPY_ON_HOST] if on_device == [False, False] else []
        # Copy once to an operand on the device, if there is one, and from there to the rest. Data
        # then passes between host and device as seldom as possible.
        first = on_device.index(True) if any(on_device) else 0
        copies = [(first, 0)] * bool(first)
        copies += [(target, first) for target in range(1, len(on_device)) if target != first]
        return [driver.copy(*ends, Given(len(on_device))) for ends in copies]

    def _library_calls(self, library: LibraryCalls, step: Step) -> list[NativeCall]:
        binding, call = self.binding, self.binding.call
        if isinstance(step, Exchange):
            return library.exchange(len(step.members))
        assert not isinstance(step, Fold)
        is_listed = any(map(binding.is_listed, (Buffer.INPUT, Buffer.OUTPUT)))
        if is_listed and (step.whole or step.spans):
            return []
        op = call.op if step.uses_calls_op else call.fold_op
        root = None if step.root is None else step.members.index(step.root)
        if op and "reduce" in step.verb:
            return [library.collective(step.verb, step.length, call.dtype, op, root)]
        return [library.collective(step.verb, step.length * call.itemsize, "uint8", None, root)]
