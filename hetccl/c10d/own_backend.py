"""What `group._get_backend(device)` returns when no vendor's library spans the group."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..comm.communicator import Communicator
from ..common.constants import NAME


class OwnBackend:
    """A minimal c10d backend, with only the methods that frameworks use to inspect a group."""

    supports_splitting = supports_coalescing = supports_shrinking = False
    supports_time_estimate = False

    def __init__(self, group: Communicator) -> None:
        self._group = group

    def name(self) -> str:
        return NAME

    def rank(self) -> int:
        return self._group.rank

    def size(self) -> int:
        return self._group.size

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.health.set_timeout(timeout.total_seconds())

    _get_backend_name = name
    _set_default_timeout = set_timeout

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"hetccl's own backend has no {name}; a group has the vendor's backend only if it is "
            "one domain of several ranks that the vendor's library joins"
        )


class OwnHostBackend(OwnBackend):
    """An OwnBackend that passes for Gloo's in `isinstance`."""

    # Up to torch 2.13, `_set_pg_timeout` skips a backend that is neither Gloo nor NCCL.
    __class__: Any = dist.ProcessGroupGloo
