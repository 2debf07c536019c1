"""Makes the name "hetccl" known to torch. Runs inside `import torch`, so it loads no engine."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..common.constants import NAME, REDIRECTING


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    # torch makes a backend the default for each listed device that has none. The CPU has one.
    dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu"])
    dist.Backend.backend_capability[NAME] = ["cpu", "cuda"]
    if os.environ.get(REDIRECTING):
        from . import redirect

        redirect.install()


def _create_group(request: Any, pg_options: Any) -> Any:
    from .creation import create_group

    # torch passes these two on only once the group exists, which is too late.
    given = sys._getframe(1).f_locals
    is_world = given.get("group_desc") == "default_pg"
    return create_group(request, pg_options, given.get("device_id"), is_world)
