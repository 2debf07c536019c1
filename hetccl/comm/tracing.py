"""Refuses calls under the tracers that record only what goes through torch's dispatcher.

torch calls a Python backend directly, so such a graph would silently lack the call.
"""

from __future__ import annotations

import torch
from torch.utils import _python_dispatch as dispatch_modes

_PROXY = torch._C._TorchDispatchModeKey.PROXY
_is_jit_tracing = torch._C._is_tracing


def may_be_tracing() -> bool:
    """A quick test, which is also true under dispatch modes that do not trace."""
    return dispatch_modes._is_in_torch_dispatch_mode or _is_jit_tracing()


def refuse_tracing(what: str) -> None:
    if _is_jit_tracing():
        tracer = "torch.jit.trace"
    elif torch._C._get_dispatch_mode(_PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(_PROXY):
        tracer = "make_fx"
    else:
        return
    raise ValueError(
        f"{tracer} cannot record hetccl's {what}, which would be missing from the graph; use "
        "torch.distributed._functional_collectives, or torch.compile"
    )
