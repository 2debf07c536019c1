"""What DistributedDataParallel needs from a c10d backend that is written in Python.

DDP's reducer is C++, so it keeps neither a Python exception nor the Python half of a Work. Nothing
in a call's arguments says that DDP made it, so these functions look at the stack.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from itertools import islice, takewhile

from ..common.torch_internals import call_after_backward, is_in_backward

_KNOWN_CALLERS = "hetccl.", "torch.distributed.algorithms.ddp_comm_hooks."


def is_for_join() -> bool:
    """Whether DDP's Join is making the current call.

    Join keeps only the C++ half of the call's Work. If the Python half were freed, waiting for that
    Work would never return.
    """
    callers = islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_code.co_name == "notify_join_context" for frame, _ in callers)


def raise_failure_from_backward(finish: Callable[[], None]) -> None:
    """If DDP's reducer is asking for a future, makes `backward()` raise what `finish` raises.

    The reducer waits for its futures at the end of the backward pass, and turns any failure into a
    plain RuntimeError. `finish` runs just before that wait, so hetccl's error keeps its type.
    """
    if is_in_backward() and _is_for_reducer():
        call_after_backward(finish)


def _is_for_reducer() -> bool:
    """Whether the reducer is sure to wait for the future when this backward pass ends."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    for frame in takewhile(lambda frame: frame.f_code.co_name != "_engine_run_backward", callers):
        # A user's hook may start a call that is meant to end after the pass.
        if not frame.f_globals.get("__name__", "").startswith(_KNOWN_CALLERS):
            return False
    # Activation checkpointing runs nested backward passes, which must not wait.
    return not any(
        frame.f_globals.get("__name__") == "torch.autograd.function" for frame in callers
    )
