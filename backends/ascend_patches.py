"""Keeps torch_npu's replacements for some of torch's functions away from hetccl's groups.

In a mixed group only the Ascend ranks have the replacements, so the ranks would disagree.
torch_npu's `gather` makes a broadcast and an all-gather, which the other ranks never make. Its
`batch_isend_irecv` needs an HCCL group, and drops tags. In torch_npu 2.10, its SyncBatchNorm
exchanges sums, where torch's exchanges means.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import SyncBatchNorm

from hetccl.c10d.process_group import Group
from hetccl.common.torch_internals import GatherOptions


def divert_patches(npu_c10d: Any) -> None:
    """Wraps each replacement, so that it behaves as before only for other backends' groups."""
    _divert(npu_c10d._gather, _gather)
    _divert(npu_c10d._batch_isend_irecv, _batch_isend_irecv)
    normalise: Any = SyncBatchNorm.forward
    if normalise.__module__.startswith("torch_npu"):
        _divert(normalise, _sync_batch_norm)


def _divert(patch: FunctionType, ours: Callable[..., Any]) -> None:
    """Makes the function `patch` call `ours`, passing a copy of the original `patch` first.

    The function object is changed in place, since programs and torch_npu already hold references to
    it.
    """
    if patch.__code__ is not _forward.__code__:
        theirs = FunctionType(patch.__code__, patch.__globals__, argdefs=patch.__defaults__)
        patch.__code__, patch.__defaults__ = _forward.__code__, None
        patch.__kwdefaults__ = {"_ours": ours, "_theirs": theirs}


def _forward(*arguments: Any, _ours: Callable[..., Any], _theirs: object, **named: Any) -> Any:
    return _ours(_theirs, *arguments, **named)


def _gather(
    theirs: Callable[..., Any],
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, Group):
        newer = {} if group_dst is None else {"group_dst": group_dst}
        return theirs(tensor, gather_list, dst or 0, group, async_op, **newer)
    options = GatherOptions()
    options.rootRank = dist.get_group_rank(chosen, dst or 0) if group_dst is None else group_dst
    options.asyncOp = async_op
    work = chosen.gather([gather_list or []], [tensor], options)
    if work is not None and not async_op:
        work.wait()
    return work if async_op else None


def _batch_isend_irecv(theirs: Callable[..., Any], p2p_op_list: list[dist.P2POp]) -> Any:
    if not (p2p_op_list and isinstance(p2p_op_list[0].group, Group)):
        return theirs(p2p_op_list)
    return [each.op(each.tensor, each.peer, each.group, each.tag) for each in p2p_op_list]


def _sync_batch_norm(theirs: Callable[..., Any], module: SyncBatchNorm, batch: Tensor) -> Any:
    group = module.process_group or dist.group.WORLD
    if module.training and isinstance(group, Group):
        vendors = {info.vendor for info in group.communicator.peer_infos}
        if len(vendors) > 1:
            raise ValueError(
                f"this torch_npu's SyncBatchNorm would get wrong statistics in a group of "
                f"{sorted(vendors)}; give it a group of Ascend ranks, or use torch_npu 2.13"
            )
    return theirs(module, batch)
