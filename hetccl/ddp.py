"""What DistributedDataParallel needs from a backend that is written in Python.

Its reducer is C++, so it can hold neither a Python exception nor the Python half of a Work. Nothing
in a call says that it is DDP's, so these functions look at the stack.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from itertools import islice
from types import FrameType

import torch
import torch.distributed as dist


def is_for_join() -> bool:
    """DDP keeps only the C++ half of that call's Work, whose own `wait` would never return."""
    callers = islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_code.co_name == "notify_join_context" for frame, _ in callers)


def raise_failure_from_backward(finish: Callable[[], None]) -> None:
    """If the reducer is asking for a future, makes `backward()` raise what `finish` raises.

    The reducer waits for its futures at the end of the backward pass, and turns any failure into a
    plain RuntimeError. This wait comes just before that one.
    """
    if torch._C._current_graph_task_id() != -1 and _is_for_reducer(sys._getframe()):
        torch.autograd.Variable._execution_engine.queue_callback(finish)


def _is_for_reducer(frame: FrameType | None) -> bool:
    """Other code may start a call in the backward pass that is meant to end after it."""
    has_python_hook = False
    while frame and frame.f_code.co_name != "_engine_run_backward":
        if not frame.f_globals.get("__name__", "").startswith("hetccl."):
            has_python_hook = True
            if any(type(value) is dist.GradBucket for value in frame.f_locals.values()):
                return True
        frame = frame.f_back
    return not has_python_hook
