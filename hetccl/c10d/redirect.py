"""Redirects a program's default, NCCL and HCCL groups to hetccl, with no change to the program.

This runs inside `import torch`.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ..common.constants import NAME
from ..common.log import warn_once
from ..common.torch_internals import rendezvous_handlers

# "undefined" is torch's name for backend=None.
_REDIRECTED = {"undefined", "nccl", "hccl", NAME}


def install() -> None:
    _redirect_names()
    _allow_a_world_of_one()
    defaults = dist.Backend.default_device_backend_map
    defaults.update(dict.fromkeys(defaults, NAME))


def _redirect_names() -> None:
    """Patches `Backend(name)`, with which torch parses every request just before acting on it.

    No other function is safe to patch. Programs import torch's public ones by name, and torch_npu
    wraps those and replaces the private one that they call, either before or after this runs.
    """
    parse = dist.Backend.__new__

    def redirected(cls: type[dist.Backend], name: str) -> Any:
        parsed = parse(cls, name)
        if _is_redirected(parsed):
            return NAME
        if parsed == dist.Backend.GLOO and not dist.is_initialized():
            warn_once("the program asks for gloo by name, so its default group stays on Gloo")
        return parsed

    dist.Backend.__new__ = staticmethod(redirected)  # type: ignore[method-assign]


def _is_redirected(request: str) -> bool:
    """Whether any backend in a request such as "cpu:gloo,cuda:nccl" is redirected.

    A hetccl group takes CPU tensors too, so it replaces the whole request.
    """
    return any(pair.split(":", 1)[-1].strip() in _REDIRECTED for pair in request.split(","))


def _allow_a_world_of_one() -> None:
    """Lets a program that no launcher started make a world of one rank.

    This patches the env:// rendezvous, and does not set RANK. A program that starts its own workers
    would not start them if it saw RANK.
    """
    from_environment = rendezvous_handlers["env"]

    def meet(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
        # Whatever the caller gave as rank or world_size is in the URL's query.
        told = "rank=" in url or "world_size=" in url
        if told or any(os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):
            return from_environment(url, **options)
        warn_once("no launcher started this process, so it is a job of one rank")
        return iter([(dist.HashStore(), 0, 1)])

    rendezvous_handlers["env"] = meet
