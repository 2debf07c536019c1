"""Keeps torch.compile out of hetccl's own frames, which it would trace after a graph break."""

from __future__ import annotations

from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Target = TypeVar("_Target")


def never_traced(target: _Target) -> _Target:
    """For a function or a class, and all that it calls. Unlike `compiler.disable`, it is free."""
    frames: Any = eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in vars(target).values() if isinstance(target, type) else [target]:
        if code := getattr(getattr(member, "fget", member), "__code__", None):
            frames.set_code_exec_strategy(code, skip)
    return target
