"""Kernels for the two functional collectives whose own C++ ones cannot call a Python group."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..common import torch_internals as internals
from ..common.constants import NAME
from ..common.torch_internals import never_traced


@cache
def install_kernels(device_type: str) -> torch.library.Library:
    """Installs the kernels for hetccl's groups only. They last as long as the cached result."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    key = internals.dispatch_key_for_device(device_type)
    for name, kernel in _KERNELS.items():
        if internals.has_functional_op(name):
            original = torch.library.get_kernel(f"_c10d_functional::{name}", key)
            library.impl(name, _for_our_groups(kernel, original), key, with_keyset=True)
    return library


def _for_our_groups(kernel: Callable[..., Any], original: Any) -> Callable[..., Any]:
    @never_traced
    def dispatch(keys: Any, *arguments: Any, **named: Any) -> Any:
        *rest, group = arguments
        if isinstance(group, str):
            group = internals.group_named(group)
        if isinstance(group, dist.ProcessGroup) and group.name() == NAME:
            return kernel(group, *rest, **named)
        return original.call_boxed(keys, *arguments, **named)

    return dispatch


def _all_gather_into_tensor_out(group: Any, tensor: Tensor, size: int, *, out: Tensor) -> Tensor:
    internals.register_work(out, group.all_gather_single(out, tensor))
    return out


def _batch_p2p_ops(
    group: Any, ops: list[str], peers: list[int], tags: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    results = []
    for op, peer, tag, tensor in zip(ops, peers, tags, tensors, strict=True):
        work = {"isend": group.send, "irecv": group.recv}[op]([tensor], peer, tag)
        results.append(tensor if op == "irecv" else tensor.new_empty(0))
        internals.register_work(results[-1], work)
    return results


_KERNELS: dict[str, Callable[..., Any]] = {
    "all_gather_into_tensor_out": _all_gather_into_tensor_out,
    "batch_p2p_ops": _batch_p2p_ops,
}
