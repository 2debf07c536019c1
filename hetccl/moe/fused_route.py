"""The low-latency mode on a GPU, where a dispatch and a combine are two kernels each.

The first kernel quantises or adds up rows, and writes them into the links' slots. The second waits
for the peers' rows, and unpacks or adds them up from there. If the slots cannot serve, the same two
kernels work on buffers, with an ordinary all-to-all between them. dispatch.cu and combine.cu have
the kernels, and say what their fields mean.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _core
from ..common.log import warn_once
from ..device.compiler import Module
from ..device.contract import DeviceBackend
from ..errors import HetcclError
from ..executor.halves import HalfKernel, Halves
from . import fp8
from .delivery import Delivered, Quantising, Wanted, row_format_for
from .fixed_buffers import FixedBuffers
from .kernels import MOST_RANKS, MOST_TOPK, MOST_WARPS, PIECE, RUN, THREADS, FusedRows
from .layouts import Arrangement, Layout
from .low_latency import LatencyRoute
from .operation import Operation
from .parameters import Value, packed
from .route import Route
from .row_format import RowFormat
from .rows import FORMATS, Terms

# A grid that waits leaves one in this many multiprocessors to the kernels of other streams.
_SPARED = 32


class _Half(NamedTuple):
    """A kernel's name, the largest grid that it could keep busy, and its structure's fields."""

    name: str
    grid: int
    fields: dict[str, Value]


def low_latency_route(fixed: FixedBuffers, ids: Tensor, dtype: torch.dtype) -> Route:
    """The route of tokens of `dtype`, by kernels if the device has them."""
    rows = fixed.peers.rows
    if not isinstance(rows, FusedRows) or dtype not in FORMATS:
        return LatencyRoute(fixed, ids)
    if fixed.peers.size > MOST_RANKS or ids.shape[1] > MOST_TOPK:
        limits = f"{MOST_RANKS} ranks or a topk of {MOST_TOPK}"
        warn_once(f"hetccl.moe's low-latency mode uses torch's slower kernels beyond {limits}")
    elif rows.module("low_latency", dtype):
        return FusedRoute(fixed, rows, ids, dtype)
    return LatencyRoute(fixed, ids)


class FusedRoute(Route):
    """A low-latency route that kernels follow. Its token buffer is the received blocks."""

    def __init__(
        self, fixed: FixedBuffers, rows: FusedRows, ids: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(fixed.peers, fixed.placement, len(ids))
        fixed.check_count(len(ids))
        fixed.check()
        self._fixed, self._rows, self._dtype, self._topk = fixed, rows, dtype, ids.shape[1]
        self.unsent_ids, self.capacity = ids.contiguous(), fixed.peers.size * fixed.most_tokens
        # The first dispatch fills these in.
        self.ids = self._indices(fixed.peers.size * fixed.block, self._topk)
        self._places = self._indices(*ids.shape)
        self._sent, self._received = (self._indices(fixed.peers.size) for _ in range(2))

    def dispatch(
        self,
        op: Operation,
        tokens: Tensor,
        weights: Tensor | None,
        wanted: Wanted,
        quantising: Quantising,
        send_only: bool,
    ) -> Callable[[], Delivered]:
        """As `exchange.dispatch`."""
        ids, placement = self.unsent_ids, self.placement
        weight_words = 0 if weights is None else self._topk
        words = weight_words + (0 if ids is None else self._topk)
        row_format = row_format_for(tokens.shape[1], tokens.dtype, quantising != "no", words)
        shared: dict[str, Value] = {
            "scales": row_format.scales, "scales_at": row_format.scales_at,
            "weights_at": row_format.tail_at, "ids_at": row_format.tail_at + 4 * weight_words,
            "all_experts": placement.count, "worst": self._fixed.seen,
        }  # fmt: skip
        source = _in_pieces(tokens) if wanted.layout else None
        send = shared | {
            "tokens": source, "count": self.tokens, "pieces": _pieces(source),
            "ids": ids, "id_bytes": 0 if ids is None else ids.itemsize,
            "weights": None if weights is None else weights.float().contiguous(),
            "round_up": quantising == "powers of two", "needs": op.needs,
            "owners": placement.owners, "places": self._places, "sent": self._sent,
        }  # fmt: skip
        received = None if weights is None else torch.empty_like(self.ids, dtype=torch.float32)
        receive = shared | {
            "is_new": ids is not None, "ids": self.ids, "received": self._received,
            "weights": received, "local": placement.local, "experts": len(placement.own),
        }  # fmt: skip
        layout = self._layout(wanted, receive)
        rows = self._output(wanted, layout, row_format, receive) if layout else None
        grid = max(_grid_for(len(self.ids), _pieces(source)), self.ids.numel() // THREADS)
        arrival = self._exchange(
            op, row_format, tokens.dtype if layout else self._dtype, send_only,
            _Half("send_tokens", self.tokens, send),
            _Half("receive_tokens", grid, receive),
        )  # fmt: skip
        self.unsent_ids = None

        def finish() -> Delivered:
            arrival()
            if isinstance(rows, Tensor):
                _trim(receive["out"], rows)
            return Delivered(rows, layout, received)

        return finish

    def combine(
        self, op: Operation, terms: Terms, out: Tensor, send_only: bool
    ) -> Callable[[], None]:
        source, total = _in_pieces(terms.source), _room_for(out)
        pieces = _pieces(source)
        send: dict[str, Value] = {
            "source": source, "picks": terms.picks, "columns": terms.picks.shape[1],
            "weights": terms.weights, "received": self._received, "pieces": pieces,
            "needs": op.needs,
        }  # fmt: skip
        receive: dict[str, Value] = {
            "places": self._places, "out": total, "count": self.tokens, "pieces": pieces,
        }  # fmt: skip
        arrival = self._exchange(
            op, RowFormat(out.shape[1], out.dtype), out.dtype, send_only,
            _Half("send_sums", _grid_for(self.capacity, pieces), send),
            _Half("receive_sums", -(-self.tokens * pieces // THREADS), receive),
        )  # fmt: skip

        def finish() -> None:
            arrival()
            _trim(total, out)
            self._fixed.check()

        return finish

    def _layout(self, wanted: Wanted, fields: dict[str, Value]) -> Layout | None:
        """The layout that the kernel is to fill in or to follow. Adds it to the kernel's fields."""
        layout, experts = wanted.layout, len(self.placement.own)
        if isinstance(layout, Arrangement):
            fields |= {
                "alignment": layout.alignment, "room": layout.room(self), "load": wanted.load,
                "narrow_counts": wanted.batches.counts if wanted.batches else None,
                "listed": self._indices(self.ids.numel() + THREADS),
                "next": self._indices(MOST_WARPS * experts // 2),
                "offsets": (offsets := self._indices(experts + 1)),
            }  # fmt: skip
            is_flat = layout.kind == "flat"
            layout = Layout(
                self._indices(layout.most_rows(self, self._topk)),
                layout.padding,
                self._indices(len(self.ids), 1 if is_flat else self._topk),
                self._indices(experts),
                None if is_flat else offsets,
            )
        if layout:
            fields.setdefault("offsets", layout.offsets)
            fields |= {
                "topk": self._topk, "length": len(layout.picks), "is_flat": layout.offsets is None,
                "picks": layout.picks, "rows": layout.rows, "counts": layout.counts,
                "holes": layout.holes,
            }  # fmt: skip
        return layout

    def _output(
        self, wanted: Wanted, layout: Layout, row_format: RowFormat, fields: dict[str, Value]
    ) -> Tensor | fp8.Fp8:
        """Allocates the experts' rows, and adds them to the kernel's fields."""
        rows = wanted.allocate(self, len(layout.picks), row_format)
        out = _room_for(rows if isinstance(rows, Tensor) else rows.values)
        fields |= {"out": out, "pieces": _pieces(out)}
        if row_format.scales:
            tables = fp8.tables(self._rows.fp8_dtype, self.peers.device)
            fields |= {"numbers": tables.numbers, "bytes": tables.bytes}
        if isinstance(rows, fp8.Fp8):
            scales = wanted.batches.scales if wanted.batches else rows.scales[None]
            assert scales is not None
            batch_stride, row_stride, column_stride = (4 * each for each in scales.stride())
            fields |= {
                "first_scale": scales, "batch": scales.shape[1], "batch_stride": batch_stride,
                "row_stride": row_stride, "column_stride": column_stride,
                "are_exponents": scales.dtype == torch.int32,
            }  # fmt: skip
        return rows

    def _exchange(
        self,
        op: Operation,
        row_format: RowFormat,
        dtype: torch.dtype,
        send_only: bool,
        send: _Half,
        receive: _Half,
    ) -> Callable[[], None]:
        """Starts a call, with the kernels for `dtype`. The returned function waits for its end."""
        fixed, peers, label = self._fixed, self.peers, self.label(op, row_format)
        backend, module = peers.backend, self._rows.module("low_latency", dtype)
        assert isinstance(backend, DeviceBackend)
        if not module:
            raise HetcclError(
                f"{peers.name()} cannot build its kernels for {dtype}; see the warning"
            )
        shape: dict[str, Value] = {
            "ranks": peers.size, "rank": peers.rank, "head": fixed.head, "block": fixed.block,
            "row_bytes": row_format.nbytes, "slot_bytes": fixed.slot, "width": self._topk,
        }  # fmt: skip
        most = backend.multiprocessors
        most = self._rows.multiprocessors or most - most // _SPARED

        def kernel(half: _Half, memory: Tensor, meeting: Tensor) -> HalfKernel:
            fields = shape | half.fields | {"memory": memory, "meeting": meeting}
            launch, structure = _launch_of(module, half.name)
            grid = min(most, max(1, half.grid))
            return HalfKernel(launch, grid, THREADS, packed(structure, fields))

        if fixed.suits_halves(op, row_format, send_only):
            own = row_format.empty(fixed.block, peers.device)
            given = own, fixed.meeting, *send.fields.values(), *receive.fields.values()
            held = [each for each in given if isinstance(each, Tensor)]
            first, second = (kernel(half, own, fixed.meeting) for half in (send, receive))
            with backend.active():
                return fixed.send_halves(
                    op, label, row_format, Halves(first, second, held, send_only)
                )

        def launch(half: _Half, blocks: Tensor) -> None:
            meeting, stream = torch.zeros_like(fixed.meeting), backend.callers_stream()
            assert stream
            with backend.active():
                _core.half_launch(stream.handle, kernel(half, blocks, meeting))

        sent = fixed.send(op, label, row_format, lambda blocks: launch(send, blocks), send_only)

        def finish() -> None:
            with sent as blocks:
                launch(receive, blocks)

        return finish

    def _indices(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int64, device=self.peers.device)


def _grid_for(rows: int, pieces: int) -> int:
    """A thread block for each run of pieces, since the kernels deal the runs out in turn."""
    return rows * -(-pieces // RUN)


@cache
def _launch_of(module: Module, name: str) -> tuple[bytes, str]:
    """A kernel's packed native call, and the name of its structure."""
    return module(name).native.packed(), name.title().replace("_", "")


def _pieces(rows: Tensor | None) -> int:
    return 0 if rows is None else rows.shape[1] * rows.itemsize // PIECE


def _room_for(rows: Tensor) -> Tensor:
    """`rows`, if they are contiguous and aligned pieces. Otherwise new rows that are."""
    odd = -rows.shape[1] % (PIECE // rows.itemsize)
    if rows.is_contiguous() and not (odd or rows.data_ptr() % PIECE):
        return rows
    return rows.new_empty(len(rows), rows.shape[1] + odd)


def _in_pieces(rows: Tensor) -> Tensor:
    if (room := _room_for(rows)) is not rows:
        room[:, : rows.shape[1]] = rows
    return room


def _trim(room: Value, rows: Tensor) -> None:
    """Copies what a kernel has written to `_room_for(rows)`."""
    if isinstance(room, Tensor) and room is not rows:
        rows.detach().copy_(room[:, : rows.shape[1]])
