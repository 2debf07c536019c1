"""All-reduce of sparse tensors, done as a dense all-reduce over the entries that any rank has.

This gives every vendor the same bits. Gathering all values and summing them on each rank would not.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..errors import MismatchError

_MOST_DIMENSIONS = 64


def all_reduce(group: Any, tensor: Tensor, op: Any, timeout: timedelta) -> None:
    """Reduces `tensor` in place. It blocks the host, as later steps' sizes depend on the peers."""
    if tensor.layout != torch.sparse_coo:
        raise ValueError(f"a tensor has layout {tensor.layout}; convert it with to_sparse_coo()")
    if op.op not in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PREMUL_SUM):
        raise ValueError(f"hetccl has no {op.op.name} of sparse tensors; use SUM or to_dense()")
    with torch.no_grad():
        mine = tensor.coalesce()
        indices, values = mine.indices().t(), mine.values()
        counts = _entries_of_each(group, mine, timeout)
        padded = indices.new_zeros(max(counts), mine.sparse_dim())
        padded[: len(indices)] = indices
        gathered = _gathered(group, padded, timeout)
        everyones = torch.cat([rows[:n] for rows, n in zip(gathered, counts, strict=True)])
        # Sorting entries by their index in the flattened tensor gives the coalesced order.
        steps = torch.empty(mine.shape[: mine.sparse_dim()], device="meta").stride()
        places = (everyones * everyones.new_tensor(steps)).sum(1)
        union, slots = places.unique(return_inverse=True)
        united = everyones.new_empty(len(union), mine.sparse_dim()).index_put_((slots,), everyones)
        first = sum(counts[: group.rank()])
        totals = values.new_zeros(len(union), *values.shape[1:])
        totals[slots[first : first + len(values)]] = values
        group.allreduce(totals, op, timeout).wait()
        tensor.copy_(
            torch.sparse_coo_tensor(
                united.t().contiguous(), totals, mine.shape,
                is_coalesced=True, check_invariants=False,
            )
        )  # fmt: skip


def _entries_of_each(group: Any, mine: Tensor, timeout: timedelta) -> list[int]:
    """Every rank's number of entries. Fails the group if the ranks' shapes differ."""
    sizes = [*mine.shape, *[-1] * (_MOST_DIMENSIONS - mine.dim())]
    outline = torch.tensor([len(mine.values()), mine.sparse_dim(), *sizes], device="cpu")
    outlines = _gathered(group, outline, timeout).tolist()

    peer_infos = group.communicator.peer_infos

    def described(rank: int) -> str:
        _, sparse, *shape = outlines[rank]
        sizes = [size for size in shape if size >= 0]
        return f"{peer_infos[rank]} has shape {sizes} with {sparse} sparse dimensions"

    for rank, theirs in enumerate(outlines):
        if theirs[1:] != outlines[0][1:]:
            health = group.communicator.health
            cause = f"in a sparse all_reduce, {described(0)}, but {described(rank)}"
            health.fail(MismatchError, cause, [peer_infos[0].rank, peer_infos[rank].rank])
            raise health.error()
    return [theirs[0] for theirs in outlines]


def _gathered(group: Any, mine: Tensor, timeout: timedelta) -> Tensor:
    everyones = mine.new_empty(group.size(), *mine.shape)
    group.all_gather_single(everyones, mine, timeout).wait()
    return everyones
