"""The public API of hetccl.moe: a Group, its `dispatch` and `combine`, and their results."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Generic, Literal, NamedTuple, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor

from ..c10d.gathering import gather_json, member_of, require_same
from ..c10d.own_group import wait_for
from ..comm.requests import SUM
from ..common.torch_internals import never_traced
from . import exchange, layouts
from .delivery import Quantising, Wanted, row_format_for
from .fixed_buffers import FixedBuffers
from .fp8 import Fp8
from .fused_route import low_latency_route
from .gradients import Combine, Dispatch
from .high_throughput import ThroughputRoute
from .hops import HopFinder
from .operation import ROWS, WEIGHTS, Operation
from .peers import Peers
from .placement import Experts, Placement, by_rank
from .route import Route
from .rows import Holes

_Result = TypeVar("_Result")
_CHOICES = {
    "mode": ("auto", "low_latency", "high_throughput"),
    "layout": ("expert_major", "flat"),
    "dtype": (torch.bfloat16, torch.float16, torch.float32),
}
_MOST_FOR_LOW_LATENCY = 256
_dispatched: Callable[..., tuple[Tensor, ...]] = Dispatch.apply
_combined: Callable[..., Tensor] = Combine.apply


class Handle:
    """The record of a dispatch, which `combine` needs to send the experts' outputs back.

    A handle holds none of the group's buffers, so it can be kept and used again.
    """

    def __init__(
        self, route: Route, layout: layouts.Layout, weights: Tensor, anchor: Tensor | None = None
    ) -> None:
        self._route, self._layout, self._weights, self._anchor = route, layout, weights, anchor

    @property
    def offsets(self) -> Tensor | None:
        """The first row of each local expert, and then the end of the last. None if flat."""
        return self._layout.offsets

    @property
    def ids(self) -> Tensor:
        """For each row, its token's experts as local numbers, with -1 for remote experts."""
        ids = self._route.ids
        return self._by_row(ids.where(ids < len(self._route.placement.own), -1), -1)

    @property
    def weights(self) -> Tensor:
        """For each row, its token's router weights, with 0 for remote experts."""
        return self._by_row(self._weights, 0)

    def _by_row(self, buffer_rows: Tensor, hole: int) -> Tensor:
        return torch.cat([buffer_rows, buffer_rows.new_full((1, buffer_rows.shape[1]), hole)])[
            self._layout.picks
        ]


class Dispatched(NamedTuple):
    """The rows for this rank's experts, each expert's number of rows, and the handle."""

    tokens: Tensor | Fp8
    counts: Tensor
    handle: Handle


@never_traced
class InFlight(Generic[_Result]):
    """A call made with `send_only=True`, which has started sending but has not yet received."""

    def __init__(self, finish: Callable[[], _Result]) -> None:
        self._finish, self._results = finish, list[_Result]()

    def complete(self) -> _Result:
        """Finishes the call, and returns its result. Later calls return the same result."""
        if not self._results:
            self._results.append(self._finish())
            del self._finish
        return self._results[0]


@never_traced
class Group:
    """Sends tokens to experts on other ranks, and combines the experts' outputs.

    Every rank of `group` must construct it, and make the same calls in the same order. One Group
    serves all MoE layers of the same shape. docs/moe.md describes the arguments.
    """

    def __init__(
        self,
        experts: Experts,
        *,
        hidden: int,
        topk: int,
        max_tokens: int,
        group: dist.ProcessGroup | None = None,
        dtype: torch.dtype = torch.bfloat16,
        mode: str = "auto",
        layout: str = "expert_major",
        alignment: int = 1,
        fp8: bool = False,
        multiprocessors: int | None = None,
        timeout: timedelta | None = None,
        zero_padding: bool = True,
    ) -> None:
        sizes = {"hidden": hidden, "topk": topk, "max_tokens": max_tokens, "alignment": alignment}
        for name, size in {
            **sizes,
            "multiprocessors": 1 if multiprocessors is None else multiprocessors,
        }.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name}={size!r} is not a whole number of at least 1")
        for (name, choices), given in zip(_CHOICES.items(), (mode, layout, dtype), strict=True):
            if given not in choices:
                raise ValueError(f"{name}={given!r} is not one of: {', '.join(map(str, choices))}")
        if mode == "auto":
            mode = "low_latency" if max_tokens <= _MOST_FOR_LOW_LATENCY else "high_throughput"
        row_formats = [row_format_for(hidden, dtype, each, 2 * topk) for each in (False, fp8)]
        held = by_rank(experts, member_of(group).size())
        self.mode, self._hidden, self._topk, self._dtype = mode, hidden, topk, dtype
        self._fp8 = fp8
        self._arrangement = layouts.Arrangement(
            "flat" if layout == "flat" else "expert_major",
            alignment,
            Holes.ZERO if zero_padding else Holes.SKIP,
        )
        self._peers = peers = Peers(group, timeout)
        peers.rows.multiprocessors = multiprocessors or 0
        digest = hashlib.sha256(repr(held).encode()).hexdigest()[:8]
        placed = f"{sum(map(len, held))} (placed as {digest})"
        shared = {**sizes, "alignment": 0, "dtype": str(dtype), "mode": mode, "fp8": fp8}
        try:
            gathered = gather_json({**shared, "experts": placed}, peers.everyone)
            require_same(gathered, peers.everyone.peer_infos, "hetccl.moe.Group")
        except ValueError:
            peers.close()
            raise
        self._placement = placement = Placement(held, peers.rank, peers.device)
        self.device, self.local_experts = peers.device, placement.own
        self._fixed = None
        if mode == "low_latency":
            widest = max(row_formats, key=lambda row_format: row_format.nbytes)
            self._fixed = FixedBuffers(peers, placement, max_tokens, widest)
        # An ordinary tensor, which can be added to in inference mode and outside it.
        with torch.inference_mode(False):
            where = peers.device if self._fixed else "cpu"
            self._load = torch.zeros(len(placement.own), dtype=torch.int64, device=where)
        self._hop_finder = HopFinder(peers, placement, max_tokens)

    @overload
    def dispatch(
        self, tokens: Tensor, topk_ids: Tensor | None = ..., topk_weights: Tensor | None = ..., *,
        handle: Handle | None = ..., dequantise: bool = ..., send_only: Literal[False] = ...,
    ) -> Dispatched: ...  # fmt: skip

    @overload
    def dispatch(
        self, tokens: Tensor, topk_ids: Tensor | None = ..., topk_weights: Tensor | None = ..., *,
        handle: Handle | None = ..., dequantise: bool = ..., send_only: Literal[True],
    ) -> InFlight[Dispatched]: ...  # fmt: skip

    def dispatch(
        self,
        tokens: Tensor,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        handle: Handle | None = None,
        dequantise: bool = True,
        send_only: bool = False,
    ) -> Dispatched | InFlight[Dispatched]:
        """Sends each token to its experts, and returns the rows for this rank's experts.

        `tokens` is [tokens, hidden]. `topk_ids` and `topk_weights` are [tokens, topk], and an id of
        -1 selects no expert. Given a `handle` in place of ids, the tokens follow the route of that
        earlier dispatch.
        """
        if (topk_ids is None) == (handle is None) or (not handle and topk_weights is None):
            raise ValueError("dispatch takes topk_ids and topk_weights, or else an earlier handle")
        if not dequantise and not self._fp8:
            raise ValueError("dequantise=False needs a group that was made with fp8=True")
        count = self._own(handle)._route.tokens if handle else len(tokens)
        self._check("tokens", tokens, (count, self._hidden), [self._dtype])
        self._check("topk_ids", topk_ids, (count, self._topk), [torch.int64, torch.int32])
        self._check("topk_weights", topk_weights, (count, self._topk), _CHOICES["dtype"])
        weights = None if topk_weights is None else topk_weights.float()
        op = Operation.differentiable("dispatch", tokens, weights, is_idle=not count)
        has_grad = torch.is_grad_enabled()
        route = handle._route if handle else self._route(topk_ids, op.needs)
        quantising: Quantising = "exact" if self._fp8 else "no"
        how = handle._layout if handle else self._arrangement
        wanted = Wanted(how, self._dtype if dequantise else None, load=self._load)
        arrival = exchange.dispatch(op, route, tokens, weights, wanted, quantising, send_only)

        def finish() -> Dispatched:
            rows, layout, received = arrival()
            received = handle._weights if handle and weights is None else received
            assert rows is not None and layout and received is not None
            anchor = None
            if has_grad and op.needs & (ROWS | WEIGHTS) and isinstance(rows, Tensor):
                results = (rows, rows.new_empty(0), *([] if weights is None else [received]))
                for_weights = None if weights is None else op.tracked(weights, WEIGHTS)
                inputs = op.tracked(tokens, ROWS), for_weights
                rows, anchor, *tied = _dispatched(route, layout, results, *inputs)
                received = tied[0] if tied else received
            return Dispatched(rows, layout.counts, Handle(route, layout, received, anchor))

        return InFlight(finish) if send_only else finish()

    @overload
    def combine(
        self, expert_out: Tensor, handle: Handle, *, send_only: Literal[False] = ...
    ) -> Tensor: ...

    @overload
    def combine(
        self, expert_out: Tensor, handle: Handle, *, send_only: Literal[True]
    ) -> InFlight[Tensor]: ...

    def combine(
        self, expert_out: Tensor, handle: Handle, *, send_only: bool = False
    ) -> Tensor | InFlight[Tensor]:
        """Returns the sum of the experts' outputs for each of this rank's tokens.

        `expert_out` has a row for each dispatched row. The sum applies the router weights, unless
        the layout is flat.
        """
        route, layout, weights = self._own(handle)._route, handle._layout, handle._weights
        self._check("expert_out", expert_out, (len(layout.picks), self._hidden), [self._dtype])
        applied = None if self._arrangement.kind == "flat" else weights
        is_idle = not (route.tokens and len(expert_out) and self.local_experts)
        op = Operation.differentiable("combine", expert_out, None, is_idle)
        total = exchange.send_back(op, route, layout, expert_out, applied, send_only=send_only)

        def finish() -> Tensor:
            summed = total()  # This also merges the other ranks' needs into `op`.
            rows = op.tracked(expert_out, ROWS)
            return _combined(route, layout, (summed,), rows, weights, handle._anchor)

        return InFlight(finish) if send_only else finish()

    def load(self, reset: bool = False) -> Tensor:
        """Returns how many tokens each expert, on any rank, has been sent.

        Every rank must call it, and it waits for the device.
        """
        every = torch.zeros(self._placement.count, dtype=torch.int64, device="cpu")
        # A dispatch in flight may add to the load at any time, so a reset only subtracts.
        every[list(self.local_experts)] = (seen := self._load.clone()).cpu()
        self.check()
        wait_for(self._peers.everyone.collective(SUM, [], [every], True))
        if reset:
            self._load.sub_(seen)
        return every

    def stats(self) -> dict[str, object]:
        """As `hetccl.stats`, for the communicator that spans all of the group's ranks."""
        return self._peers.everyone.stats()

    def check(self) -> None:
        """Waits for the device, and raises any error that has been found in an earlier call."""
        if self._fixed:
            self._fixed.extremes.cpu()
            self._fixed.check()
        self._peers.check()

    def close(self) -> None:
        """Frees the group's buffers. Raises if the device has found an unreported bad id."""
        fixed, self._fixed = self._fixed, None
        self._peers.close()
        if fixed and not self._peers.everyone.health.failed:
            fixed.check()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _route(self, ids: Tensor | None, needs: int) -> Route:
        assert ids is not None
        with self._peers.active():
            if self._fixed:
                return low_latency_route(self._fixed, ids, self._dtype)
            found = self._hop_finder.find(ids, self._hidden * self._dtype.itemsize, needs)
        return ThroughputRoute(self._peers, self._placement, found)

    def _own(self, handle: Handle) -> Handle:
        if not isinstance(handle, Handle) or handle._route.peers is not self._peers:
            raise ValueError("the handle is not from this group's dispatch")
        return handle

    def _check(
        self, name: str, tensor: Tensor | None, shape: tuple[int, int], dtypes: Sequence[object]
    ) -> None:
        if tensor is None or (
            tensor.shape == shape and tensor.dtype in dtypes and tensor.device == self.device
        ):
            return
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        wanted = f"{' or '.join(map(str, dtypes))} {list(shape)} on {self.device}"
        raise ValueError(f"on {self._peers.name()}, {name} is {found}; it must be {wanted}")
