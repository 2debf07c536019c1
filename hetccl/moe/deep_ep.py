"""DeepEP's `Buffer` API on top of hetccl. The names in `__all__` are public; see docs/moe.md.

Calls run on the caller's stream. Arguments that tune DeepEP's streams, queue pairs and buffer sizes
are accepted and ignored.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ..c10d.gathering import member_of
from ..common.log import warn_once
from ..executor.captured import uncapturable
from . import exchange, layouts
from .deep_ep_events import EventHandle, EventOverlap
from .delivery import Batches, Quantising, Wanted, row_format_for
from .fixed_buffers import FixedBuffers
from .fp8 import BLOCK, FORMATS, Fp8
from .fused_route import low_latency_route
from .group import Handle
from .high_throughput import ThroughputRoute
from .hops import HopFinder
from .operation import Operation
from .peers import Peers
from .placement import Placement, by_rank
from .route import Route
from .rows import Holes

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "install"]

_MEGATRON = "megatron.core.transformer.moe.fused_a2a"
_VLLM = "vllm.model_executor.layers.fused_moe.all2all_utils"
_BATCHED = layouts.Arrangement("batched", padding=Holes.SKIP)
_UNSUPPORTED = {
    "enable_shrink": "a lost rank fails the group",
    "use_nvfp4": "it has no NVFP4",
    "use_logfmt": "it has no LogFMT",
}
# The names of DeepEP's second API. vLLM looks for the first of them to choose between the APIs.
_ELASTIC_NAMES = "ElasticBuffer", "EPHandle"
# The accepted dtypes of expert ids. int64 holds all of their values, so converting cannot turn an
# invalid id into -1, as it could with uint64.
_ID_DTYPES = (
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.uint16,
    torch.uint32,
)


def install(replace: bool = False) -> None:
    """Makes `import deep_ep` give this module's classes. Call it before importing Megatron or vLLM.

    If the real DeepEP is installed, this raises unless `replace` is true.
    """
    if getattr(sys.modules.get("deep_ep"), "Buffer", None) is Buffer:
        return
    if not replace and ("deep_ep" in sys.modules or find_spec("deep_ep")):
        raise ValueError("DeepEP is installed; to use hetccl in its place, pass replace=True")
    if _MEGATRON in sys.modules:
        raise ValueError("Megatron has already looked for deep_ep; call this before importing it")
    if _VLLM in sys.modules:
        warn_once("vLLM may have looked for deep_ep already; call install() before importing it")
    stand_in()


def stand_in() -> None:
    """The work of `install`, for a caller that itself mends the modules that looked for DeepEP."""
    for name in ("deep_ep.utils", "deep_ep"):
        sys.modules[name] = module = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update({each: globals()[each] for each in __all__ if each != "install"})
    vars(module).update(utils=sys.modules["deep_ep.utils"], __getattr__=_absent)


def _absent(name: str) -> NoReturn:
    """Refuses a name that the module `deep_ep` lacks, so that `hasattr` says False."""
    cure = "; use Buffer, as vLLM's deepep_high_throughput and deepep_low_latency do"
    raise AttributeError(f"hetccl's deep_ep has no {name}{cure if name in _ELASTIC_NAMES else ''}")


class Config:
    """DeepEP's tuning parameters, which hetccl accepts and ignores."""

    def __init__(self, num_sms: int = 0, *tuning: int, **named: int) -> None:
        self.num_sms = num_sms

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


class _LowLatencyHandle(NamedTuple):
    """What `low_latency_dispatch` passes on to `low_latency_combine`."""

    route: Route
    # The shape and dtype of the experts' outputs.
    shape: tuple[int, int, int]
    dtype: torch.dtype
    # Empty until the tokens have arrived, and then holds their layout.
    layout: list[layouts.Layout]
    # Empty until `get_next_low_latency_combine_buffer` has made the experts' outputs.
    outputs: list[Tensor]


def _refuse(options: dict[str, Any]) -> None:
    for name, reason in _UNSUPPORTED.items():
        if options.get(name):
            raise ValueError(f"hetccl's Buffer cannot take {name}=True, as {reason}")


class Buffer:
    """A replacement for `deep_ep.Buffer`, whose methods take and return what DeepEP's do.

    `group` may be of any c10d backend. Handles are opaque, unlike DeepEP's tuples.
    """

    num_sms = 0

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        *tuning: Any,
        **options: Any,
    ) -> None:
        _refuse(options)
        group = member_of(group)
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self._peers = Peers(group, None)
        self._hop_finders: dict[int, tuple[Placement, HopFinder]] = {}
        self._fixed: dict[tuple[object, ...], FixedBuffers] = {}

    def destroy(self) -> None:
        self._peers.close()
        self._fixed.clear()

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Limits how many multiprocessors the kernels of high-throughput calls may use."""
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return 0

    def clean_low_latency_buffer(self, *shape: int, **named: int) -> None:
        """Does nothing, since hetccl's buffers need no cleaning."""

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: torch.Size | None = None, offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:  # fmt: skip
        """Returns an empty tensor, which callers may zero. hetccl does not lend out its buffers."""
        if offset or (size is not None and torch.Size(size).numel()):
            raise ValueError(
                f"on {self._peers.name()}, get_local_buffer_tensor cannot take size={size} and "
                f"offset={offset}, as hetccl does not lend out its buffers; allocate a tensor"
            )
        return torch.empty(size or 0, dtype=dtype, device=self._peers.device)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes a 0 for each rank, since none is ever masked. Raises if the group has failed."""
        self._peers.check()
        mask_status.zero_()

    def low_latency_clean_mask_buffer(self) -> None:
        """Has no mask to clean. Raises if the group has failed, since cleaning cannot mend that."""
        self._peers.check()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Refuses to mask a rank. Unmasking one changes nothing."""
        if mask:
            raise ValueError(
                f"on {self._peers.name()}, low_latency_update_mask_buffer cannot mask rank "
                f"{rank_to_mask}, as a lost rank fails the group; make a new Buffer without it"
            )
        self._peers.check()

    def get_dispatch_layout(
        self, topk_idx: Tensor, num_experts: int, previous_event: EventOverlap | None = None,
        async_finish: bool = False, allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:  # fmt: skip
        self._begin(previous_event)
        placement, _ = self._placed(num_experts)
        ids = placement.safe(self._ids(topk_idx)) % (num_experts + 1)
        is_in = ids.new_zeros((len(ids), self.group_size + 1), dtype=torch.bool)
        is_in = is_in.scatter_(1, placement.owners[ids], True)[:, :-1].contiguous()
        counts = layouts.counts_of(ids, num_experts)[:-1].int()
        return is_in.sum(0).int(), None, counts, is_in, self._end(async_finish)

    def dispatch(
        self, x: Tensor | tuple[Tensor, Tensor], handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None, num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None, num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None, topk_weights: Tensor | None = None,
        expert_alignment: int = 1, num_worst_tokens: int = 0, config: Config | None = None,
        previous_event: EventOverlap | None = None, async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:  # fmt: skip
        self._begin(previous_event, Buffer.num_sms)
        tokens = x if isinstance(x, Tensor) else self._quantised(*x)
        values = tokens if isinstance(tokens, Tensor) else tokens.values
        dtype = values.dtype if values is tokens else None
        if handle:
            self._check(values, handle._route.tokens)
            wanted = Wanted(handle._layout, dtype)
            rows = exchange.dispatch(
                Operation("dispatch"), handle._route, tokens, None, wanted
            )().rows
            return rows, None, None, None, None, self._end(async_finish)
        if topk_idx is None or topk_weights is None or num_tokens_per_expert is None:
            raise ValueError("dispatch needs a handle, or topk_idx, topk_weights and their layout")
        self._check(values, len(topk_idx))
        placement, hop_finder = self._placed(len(num_tokens_per_expert))
        with self._peers.active():
            found = hop_finder.find(self._ids(topk_idx), 2 * values.shape[1])
        route = ThroughputRoute(self._peers, placement, found)
        with exchange.send(Operation("dispatch"), route, tokens, topk_weights) as arrived:
            if 0 < num_worst_tokens < route.capacity:
                raise ValueError(
                    f"{route.capacity} tokens came, but num_worst_tokens={num_worst_tokens}"
                )
            layout = layouts.flat(route, num_worst_tokens or None)
            rows, _, weights = arrived.deliver(Wanted(layout, dtype))
        assert weights is not None
        handle = Handle(route, layout, weights)
        counts = (
            [] if num_worst_tokens else (layout.counts + -layout.counts % expert_alignment).tolist()
        )
        return rows, handle.ids, handle.weights, counts, handle, self._end(async_finish)

    def combine(
        self, x: Tensor, handle: Handle, topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, ...] | None = None, config: Config | None = None,
        previous_event: EventOverlap | None = None, async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:  # fmt: skip
        self._begin(previous_event, Buffer.num_sms)
        self._check(x, len(handle._layout.picks))
        back = partial(
            exchange.send_back, Operation("combine"), handle._route, handle._layout, weights=None
        )
        total, weights = back(x)(), None if topk_weights is None else back(topk_weights)()
        for term in [bias] if isinstance(bias, Tensor) else bias or ():
            total += term
        return total, weights, self._end(async_finish)

    def low_latency_dispatch(
        self, x: Tensor, topk_idx: Tensor, num_max_dispatch_tokens_per_rank: int, num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None, use_fp8: bool = True,
        round_scale: bool = False, use_ue8m0: bool = False, async_finish: bool = False,
        return_recv_hook: bool = False, **options: Any,
    ) -> tuple[Any, ...]:  # fmt: skip
        _refuse(options)
        self._begin(None)
        self._check(x, len(topk_idx))
        hidden, most = x.shape[1], num_max_dispatch_tokens_per_rank
        if use_ue8m0 and not (round_scale and hidden % (4 * BLOCK) == 0):
            raise ValueError(
                f"use_ue8m0 needs round_scale, and a hidden size that {4 * BLOCK} divides"
            )
        widest = row_format_for(hidden, x.dtype, False, 2 * topk_idx.shape[1])
        if (key := (most, num_experts, widest)) not in self._fixed:
            if self._peers.backend.capturing():
                why = "its shape is new to the Buffer; make the same call once before the capture"
                raise uncapturable("low_latency_dispatch", why)
            self._fixed[key] = FixedBuffers(self._peers, self._placed(num_experts)[0], most, widest)
        route = low_latency_route(self._fixed[key], self._ids(topk_idx), x.dtype)
        shape = len(route.placement.own), route.capacity, hidden
        batches = self._batches(x, shape, use_fp8, use_ue8m0)
        wanted = Wanted(_BATCHED, None if use_fp8 else x.dtype, batches)
        scaling: Quantising = "powers of two" if round_scale else "exact"
        op, handle = (
            Operation("low_latency_dispatch"),
            _LowLatencyHandle(route, shape, x.dtype, [], []),
        )
        arrival = exchange.dispatch(
            op, route, x, None, wanted, scaling if use_fp8 else "no", return_recv_hook
        )

        def receive() -> None:
            layout = arrival().layout
            assert layout
            handle.layout.append(layout)
            if cumulative_local_expert_recv_stats is not None:
                cumulative_local_expert_recv_stats.add_(batches.counts)

        rows = (batches.values, batches.scales) if use_fp8 else batches.values
        return rows, batches.counts, handle, *self._hooked(receive, return_recv_hook, async_finish)

    def get_next_low_latency_combine_buffer(self, handle: _LowLatencyHandle) -> Tensor:
        """The tensor from which a combine with `zero_copy` sends. The experts write into it."""
        if not handle.outputs:
            device = self._peers.device
            handle.outputs.append(torch.empty(handle.shape, dtype=handle.dtype, device=device))
        return handle.outputs[0]

    def low_latency_combine(
        self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, handle: _LowLatencyHandle,
        use_logfmt: bool = False, zero_copy: bool = False, async_finish: bool = False,
        return_recv_hook: bool = False, out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Any, ...]:  # fmt: skip
        _refuse({"use_logfmt": use_logfmt})
        if zero_copy and not handle.outputs:
            raise ValueError(
                f"on {self._peers.name()}, zero_copy=True has nothing to send; have the experts "
                "write into get_next_low_latency_combine_buffer(handle)"
            )
        x = handle.outputs[0] if zero_copy else x
        if not handle.layout:
            raise ValueError("the dispatch is not complete; call its hook first")
        self._begin(None)
        route, layout, rows = handle.route, handle.layout[0], x.flatten(0, 1)
        self._check(rows, len(layout.picks))
        topk_weights = self._from_host(topk_weights)
        self._check(topk_weights, route.tokens, "topk_weights")
        if topk_weights.shape[1] != route.ids.shape[1]:
            raise ValueError(
                f"on {self._peers.name()}, topk_weights has {topk_weights.shape[1]} columns; it "
                f"must have {route.ids.shape[1]}, as the dispatch's topk_idx had"
            )
        shape = route.tokens, rows.shape[1]
        if out is not None and (out.shape, out.dtype, out.stride(1)) != (shape, rows.dtype, 1):
            raise ValueError(
                f"out is {out.dtype} {list(out.shape)}; it must be {x.dtype} {list(shape)}"
            )
        # Send the weights to the experts' ranks first. Each rank can then add up its own experts'
        # rows, and return only one row for each token.
        op = Operation("low_latency_combine")
        unread = topk_weights[:, :1].float()
        weights = exchange.dispatch(op, route, unread, topk_weights, Wanted(None))().weights
        # The sums may arrive before the hook is called. Until then the caller may use its `out`.
        total = rows.new_empty(shape) if out is None or return_recv_hook else out
        arrival = exchange.send_back(op, route, layout, rows, weights, total, return_recv_hook)
        result = total if out is None else out

        def receive() -> None:
            if arrival() is not result:
                result.detach().copy_(total)

        return result, *self._hooked(receive, return_recv_hook, async_finish)

    def _batches(
        self, x: Tensor, shape: tuple[int, int, int], use_fp8: bool, use_ue8m0: bool
    ) -> Batches:
        (experts, room, hidden), scales = shape, None
        if use_fp8:
            kind, each = (torch.int32, 4 * BLOCK) if use_ue8m0 else (torch.float32, BLOCK)
            # DeepEP returns scales in column-major order, as its matrix multiplications require.
            scales = x.new_empty(experts, hidden // each, room, dtype=kind).mT
        values = x.new_empty(shape, dtype=self._peers.rows.fp8_dtype if use_fp8 else x.dtype)
        return Batches(values, scales, x.new_empty(experts, dtype=torch.int32))

    def _placed(self, experts: int) -> tuple[Placement, HopFinder]:
        """Returns the even placement of `experts` experts, and its hop finder. Both are cached."""
        if experts not in self._hop_finders:
            if experts % self.group_size:
                raise ValueError(f"{experts} experts do not divide among {self.group_size} ranks")
            placement = Placement(by_rank(experts, self.group_size), self.rank, self._peers.device)
            self._hop_finders[experts] = placement, HopFinder(self._peers, placement, None)
        return self._hop_finders[experts]

    def _ids(self, topk_idx: Tensor) -> Tensor:
        if topk_idx.dtype not in _ID_DTYPES:
            raise ValueError(
                f"on {self._peers.name()}, topk_idx is {topk_idx.dtype}; make it torch.int64"
            )
        topk_idx = self._from_host(topk_idx)
        self._check(topk_idx, len(topk_idx), "topk_idx")
        return topk_idx.long()

    def _quantised(self, values: Tensor, scales: Tensor) -> Fp8:
        # Scales travel as float32. Integers hold exponents, and would lose their meaning.
        is_number = scales.is_floating_point() and scales.element_size() > 1
        if values.dtype not in FORMATS or not is_number or scales.dim() != 2:
            raise ValueError(
                f"on {self._peers.name()}, x is {values.dtype} with scales of {scales.dtype} "
                f"{list(scales.shape)}; dispatch takes e4m3 values with rows of float32 scales, so "
                "quantise to other formats after it"
            )
        return Fp8(values, scales)

    def _from_host(self, routing: Tensor) -> Tensor:
        """Ids or weights on the rank's device, if the router left them on the CPU."""
        return routing.to(self._peers.device) if routing.is_cpu else routing

    def _check(self, rows: Tensor, count: int, name: str = "x") -> None:
        if rows.dim() != 2 or len(rows) != count or rows.device != self._peers.device:
            raise ValueError(
                f"on {self._peers.name()}, {name} is {list(rows.shape)} on {rows.device}; it must "
                f"have {count} rows, and be on {self._peers.device}"
            )

    def _begin(self, previous: EventOverlap | None, multiprocessors: int = 0) -> None:
        self._peers.rows.multiprocessors = multiprocessors
        if previous and previous.event:
            previous.current_stream_wait()

    def _end(self, async_finish: bool) -> EventOverlap:
        return EventOverlap(EventHandle() if async_finish else None)

    def _hooked(
        self, receive: Callable[[], object], as_hook: bool, async_finish: bool
    ) -> tuple[EventOverlap, Callable[[], object] | None]:
        """Runs `receive` now, or returns a hook that runs it at the hook's first call."""
        if not as_hook:
            receive()
        return self._end(async_finish), cache(receive) if as_hook else None
