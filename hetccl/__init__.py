"""A torch.distributed backend for clusters that mix vendors.

The names in `__all__` are public; docs/reference.md lists the rest of the public surface.
Importing this package does not import torch, because torch imports it.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import autoload

if TYPE_CHECKING:
    from pathlib import Path

    from torch.distributed import ProcessGroup

__all__ = ["__version__", "dump", "stats"]
__version__ = "0.1.0"


def stats(group: ProcessGroup | None = None) -> dict[str, Any]:
    """This rank's traffic, links and buffers in `group` (default: the world)."""
    from .group import group_stats

    return group_stats(group)


def dump(folder: str | os.PathLike[str] | None = None) -> list[Path]:
    """Writes this rank's recent calls to `folder` (default: HETCCL_DUMP_DIR), a file a job."""
    from .job import dump_all

    return dump_all(folder)


def __getattr__(name: str) -> Any:
    if name in ("balance", "kv", "moe"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if "torch" in sys.modules or os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
    autoload.register()
