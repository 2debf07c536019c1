"""Sends the requests for default, NCCL and HCCL groups to hetccl. Runs inside `import torch`."""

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
    """torch parses every request with `Backend(name)`, just before it acts on it.

    The functions above that call are held by name all over, and torch_npu wraps them and replaces
    the one below it, before or after this runs.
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
    """A hetccl group takes CPU tensors too, so it replaces the whole of "cpu:gloo,cuda:nccl"."""
    return any(pair.split(":", 1)[-1].strip() in _REDIRECTED for pair in request.split(","))


def _allow_a_world_of_one() -> None:
    """Decided only when the group is made: a program that saw RANK would not start its workers."""
    from_environment = rendezvous_handlers["env"]

    def meet(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
        # Whatever the caller gave as rank or world_size is in the URL's query.
        told = "rank=" in url or "world_size=" in url
        if told or any(os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):
            return from_environment(url, **options)
        warn_once("no launcher started this process, so it is a job of one rank")
        return iter([(dist.HashStore(), 0, 1)])

    rendezvous_handlers["env"] = meet
