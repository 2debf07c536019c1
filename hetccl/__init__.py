"""A torch.distributed backend for clusters that mix vendors.

The names in `__all__` are public; docs/reference.md lists the rest of the public surface.
Importing this package does not import torch, because torch imports it.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .c10d import register
from .common.constants import VERSION

if TYPE_CHECKING:
    from pathlib import Path

    from torch.distributed import ProcessGroup

    from .c10d.creation import ProcessGroupHetccl
    from .errors import HetcclError

__all__ = ["ProcessGroupHetccl", "__version__", "dump", "get_error", "stats"]
__version__ = VERSION


def stats(group: ProcessGroup | None = None) -> dict[str, Any]:
    """This rank's traffic, links and buffers in `group` (default: the world)."""
    from .c10d.process_group import as_hetccl

    return as_hetccl(group, "hetccl.stats").communicator.stats()


def get_error(group: ProcessGroup | None = None) -> HetcclError | None:
    """Why `group` (default: the world) has failed, or None if it has not."""
    from .c10d.process_group import as_hetccl

    health = as_hetccl(group, "hetccl.get_error").communicator.health
    return health.error() if health.failed else None


def dump(folder: str | os.PathLike[str] | None = None) -> list[Path]:
    """Writes this rank's recent calls to `folder` (default: HETCCL_DUMP_DIR), one file per job."""
    from .comm.job import dump_all

    return dump_all(folder)


def __getattr__(name: str) -> Any:
    """Imports on first use the names that need torch, and the `errors` module."""
    if name == "ProcessGroupHetccl":
        return import_module(f"{__name__}.c10d.creation").ProcessGroupHetccl
    if name in ("balance", "elastic", "errors", "kv", "moe"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if "torch" in sys.modules or os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
    register.register()
