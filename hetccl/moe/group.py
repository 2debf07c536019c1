"""What users call: a group with two verbs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Generic, Literal, NamedTuple, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor

from ..c10d.gathering import member_of
from ..c10d.own_group import agree, wait_for
from ..comm.requests import SUM
from ..common.torch_internals import never_traced
from . import cargo, layouts
from .errand import ROWS, WEIGHTS, Errand
from .forwarding import Forwarder
from .fp8 import Fp8
from .gradients import Combine, Dispatch
from .latency import LatencyRoute, Mailboxes
from .peers import Peers
from .placement import Experts, Placement, by_rank
from .route import Route
from .throughput import ThroughputRoute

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
    """All that `combine` needs. It holds none of the group's buffers, and can be used again."""

    def __init__(
        self, route: Route, layout: layouts.Layout, weights: Tensor, link: Tensor | None = None
    ) -> None:
        self._route, self._layout, self._weights, self._link = route, layout, weights, link

    @property
    def offsets(self) -> Tensor | None:
        """In the expert-major layout: where each expert's rows begin, and where the last end."""
        return self._layout.offsets

    @property
    def ids(self) -> Tensor:
        """For each row, the local number of each of its token's experts, or -1 if not here."""
        ids = self._route.ids
        return self._by_row(ids.where(ids < len(self._route.placement.own), -1), -1)

    @property
    def weights(self) -> Tensor:
        """For each row, its token's weights, or 0 for an expert that is not here."""
        return self._by_row(self._weights, 0)

    def _by_row(self, of_arena: Tensor, hole: int) -> Tensor:
        return torch.cat([of_arena, of_arena.new_full((1, of_arena.shape[1]), hole)])[
            self._layout.picks
        ]


class Dispatched(NamedTuple):
    tokens: Tensor | Fp8
    counts: Tensor
    handle: Handle


@never_traced
class InFlight(Generic[_Result]):
    """A call that has only sent."""

    def __init__(self, finish: Callable[[], _Result]) -> None:
        self._finish, self._results = finish, list[_Result]()

    def complete(self) -> _Result:
        if not self._results:
            self._results.append(self._finish())
            del self._finish
        return self._results[0]


@never_traced
class Group:
    """One serves every layer of its shape. All ranks of `group` make it, and each of its calls."""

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
        wires = [cargo.wire_for(hidden, dtype, each, 2 * topk) for each in (False, fp8)]
        held = by_rank(experts, member_of(group).size())
        self.mode, self._hidden, self._topk, self._dtype = mode, hidden, topk, dtype
        self._is_flat, self._alignment, self._fp8 = layout == "flat", alignment, fp8
        self._peers = peers = Peers(group, timeout)
        peers.rows.multiprocessors = multiprocessors or 0
        digest = hashlib.sha256(repr(held).encode()).hexdigest()[:8]
        placed = f"{sum(map(len, held))} (placed as {digest})"
        shared = {**sizes, "alignment": 0, "dtype": str(dtype), "mode": mode, "fp8": fp8}
        try:
            agree(peers.everyone, "hetccl.moe.Group", {**shared, "experts": placed})
        except ValueError:
            peers.close()
            raise
        self._placement = placement = Placement(held, peers.rank, peers.device)
        self.device, self.local_experts = peers.device, placement.own
        self._load = torch.zeros(len(placement.own), dtype=torch.int64, device="cpu")
        self._boxes = None
        if mode == "low_latency":
            widest = max(wires, key=lambda wire: wire.nbytes)
            self._boxes = Mailboxes(peers, placement, max_tokens, widest)
            self._load = self._load.to(peers.device)
        self._forwarder = Forwarder(peers, placement, max_tokens)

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
        """Sends each token to its experts: by `topk_ids`, or else as `handle`'s tokens went."""
        if (topk_ids is None) == (handle is None) or (not handle and topk_weights is None):
            raise ValueError("dispatch takes topk_ids and topk_weights, or else an earlier handle")
        if not dequantise and not self._fp8:
            raise ValueError("dequantise=False needs a group that was made with fp8=True")
        count = self._own(handle)._route.tokens if handle else len(tokens)
        self._check("tokens", tokens, (count, self._hidden), [self._dtype])
        self._check("topk_ids", topk_ids, (count, self._topk), [torch.int64, torch.int32])
        self._check("topk_weights", topk_weights, (count, self._topk), _CHOICES["dtype"])
        weights = None if topk_weights is None else topk_weights.float()
        errand = Errand.differentiable("dispatch", tokens, weights, is_idle=not count)
        has_grad = torch.is_grad_enabled()
        route = handle._route if handle else self._route(topk_ids, errand.needs)
        quantising: cargo.Quantising = "exact" if self._fp8 else "no"
        arrival = cargo.send(errand, route, tokens, weights, quantising, send_only)

        def finish() -> Dispatched:
            with arrival as arrived:
                layout = handle._layout if handle else self._lay_out(route)
                rows = arrived.unpacked(layout, self._dtype if dequantise else None)
                received = handle._weights if handle and weights is None else arrived.weights()
            link = None
            if has_grad and errand.needs & (ROWS | WEIGHTS) and isinstance(rows, Tensor):
                results = (rows, rows.new_empty(0), *([] if weights is None else [received]))
                for_weights = None if weights is None else errand.tracked(weights, WEIGHTS)
                inputs = errand.tracked(tokens, ROWS), for_weights
                rows, link, *tied = _dispatched(route, layout, results, *inputs)
                received = tied[0] if tied else received
            return Dispatched(rows, layout.counts, Handle(route, layout, received, link))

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
        """Each token's sum of its experts' rows: weighted, unless the layout is flat."""
        route, layout, weights = self._own(handle)._route, handle._layout, handle._weights
        self._check("expert_out", expert_out, (len(layout.picks), self._hidden), [self._dtype])
        applied = None if self._is_flat else weights
        is_idle = not (route.tokens and len(expert_out) and self.local_experts)
        errand = Errand.differentiable("combine", expert_out, None, is_idle)
        total = cargo.send_back(errand, route, layout, expert_out, applied, send_only=send_only)

        def finish() -> Tensor:
            summed = total()  # It also brings the other ranks' needs.
            rows = errand.tracked(expert_out, ROWS)
            return _combined(route, layout, (summed,), rows, weights, handle._link)

        return InFlight(finish) if send_only else finish()

    def load(self, reset: bool = False) -> Tensor:
        """How many tokens each expert of every rank has been sent. It waits for the device."""
        every = torch.zeros(self._placement.count, dtype=torch.int64, device="cpu")
        every[list(self.local_experts)] = self._load.cpu()
        self.check()
        wait_for(self._peers.everyone.collective(SUM, [], [every], True))
        if reset:
            self._load = torch.zeros_like(self._load)
        return every

    def stats(self) -> dict[str, object]:
        """As `hetccl.stats`, for the group's calls across borders."""
        return self._peers.everyone.stats()

    def check(self) -> None:
        """Waits for the device, and raises if an earlier call has turned out to be wrong."""
        if self._boxes:
            self._load.cpu()
            self._boxes.check()
        self._peers.check()

    def close(self) -> None:
        boxes, self._boxes = self._boxes, None
        self._peers.close()
        if boxes and not self._peers.everyone.health.failed:
            boxes.check()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _route(self, ids: Tensor | None, needs: int) -> Route:
        assert ids is not None
        with self._peers.active():
            if self._boxes:
                return LatencyRoute(self._boxes, ids)
            found = self._forwarder.find(ids, self._hidden * self._dtype.itemsize, needs)
        return ThroughputRoute(self._peers, self._placement, found)

    def _lay_out(self, route: Route) -> layouts.Layout:
        layout = (
            layouts.flat(route) if self._is_flat else layouts.expert_major(route, self._alignment)
        )
        self._load = self._load + layout.counts
        return layout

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
