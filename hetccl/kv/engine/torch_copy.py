"""A plan's copy by torch's operations, for a device that does not run hetccl's kernels."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from ..layout import INTEGERS
from .geometry import Plane
from .plans import Pair, Plan


def copy_with_torch(
    plan: Plan, blocks: Tensor, tokens: range, span: range, dense: Tensor, gathers: bool
) -> None:
    """Copies between a cache's `blocks` and `dense`, which begins with the bytes `span`."""
    wire, count = plan.wire, len(plan.pairs)
    first, end = plan.item_at(span.start), plan.item_at(span.stop)
    block_tokens = plan.source_tokens if gathers else plan.target_tokens

    @cache
    def indices(cells: range) -> tuple[tuple[Tensor, slice, Tensor], ...]:
        start, stop = cells.start * wire.cell_tokens, cells.stop * wire.cell_tokens
        token = torch.arange(max(start, tokens.start), min(stop, tokens.stop), device=dense.device)
        return (
            (blocks[token // block_tokens], slice(None), token % block_tokens),
            (token // wire.cell_tokens - cells.start, slice(None), token % wire.cell_tokens),
        )

    for number, pair in enumerate(plan.pairs):
        cells = range(-((number - first) // count), -((number - end) // count))
        if not cells or cells.start * wire.cell_tokens >= tokens.stop:
            continue
        paged, flat = pair[:2] if gathers else (pair.target, pair.source)
        assert paged.tensor is not None
        offset = paged.address - paged.tensor.data_ptr()
        pages = _view(paged.tensor, offset, paged, len(paged.tensor), block_tokens)
        offset = cells.start * wire.cell_bytes + flat.address - span.start
        rows = _view(dense, offset, flat, len(cells), wire.cell_tokens)
        in_pages, in_rows = indices(cells)
        if gathers:
            rows[in_rows] = _converted(pages[in_pages], pair)
        else:
            pages[in_pages] = _converted(rows[in_rows], pair)


def _view(tensor: Tensor, offset: int, plane: Plane, blocks: int, tokens: int) -> Tensor:
    """A plane that begins `offset` bytes after a tensor does, as integers."""
    whole = tensor.view(INTEGERS[itemsize := plane.itemsize])
    strides = [stride // itemsize for stride in plane.strides]
    start = int(whole.storage_offset()) + offset // itemsize
    return whole.as_strided((blocks, plane.heads, tokens, plane.width), strides, start)


def _converted(elements: Tensor, pair: Pair) -> Tensor:
    if not pair.converts:
        return elements
    source, target = getattr(torch, pair.source.dtype), getattr(torch, pair.target.dtype)
    numbers = elements.view(source).float() * pair.factor
    if target != torch.float32:
        numbers = numbers.clamp(-torch.finfo(target).max, torch.finfo(target).max)
    return numbers.to(target).view(INTEGERS[target.itemsize])
