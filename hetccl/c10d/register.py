"""Registers the c10d backend "hetccl". This runs inside `import torch`, so it imports little."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..common.constants import NAME, REDIRECTING


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    # torch makes a new backend the default for each listed device that has no default yet. So list
    # only the CPU, which has one, and add CUDA afterwards.
    dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu"])
    dist.Backend.backend_capability[NAME] = ["cpu", "cuda"]
    if os.environ.get(REDIRECTING):
        from . import redirect

        redirect.install()


def _create_group(request: Any, pg_options: Any) -> Any:
    from .creation import create_group

    # hetccl needs `group_desc` and `device_id` now, but torch passes them on only after the group
    # is made. So read them from torch's frame.
    given = sys._getframe(1).f_locals
    is_world = given.get("group_desc") == "default_pg"
    return create_group(request, pg_options, given.get("device_id"), is_world)
