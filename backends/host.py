"""CPU ranks. The C core does their work, and Gloo joins those of several hosts."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hetccl.contracts import Backend, Joining
from hetccl.topology import Library


class HostBackend(Backend):
    preference = 0
    device_type = "cpu"
    can_abort = False
    library = Library(
        "gloo", frozenset({"avg", "int16", "exchange", "reduce_scatter", "read_only_reduce"})
    )

    def __init__(self, index: int | None, rank: int) -> None:
        self.device = torch.device("cpu")

    @classmethod
    def unavailable(cls) -> str | None:
        return None

    def join(self, joining: Joining) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=joining.address)]
        options._timeout = timedelta(days=20)
        options._threads = 1
        return gloo(joining.store, joining.rank, joining.size, options)
