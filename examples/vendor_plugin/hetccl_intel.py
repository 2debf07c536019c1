"""A fourth vendor for hetccl, as an example. It has run only against a double."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from hetccl.backend import Joining, Library, TorchBackend


class IntelBackend(TorchBackend):
    device_type = "xpu"
    library = Library("xccl", lacks=frozenset({"int16", "band", "bor", "bxor"}))

    def join(self, joining: Joining) -> Any:
        xccl: Any = dist.ProcessGroupXCCL
        options = xccl.Options()
        options._timeout = timedelta(days=20)
        return xccl(joining.store, joining.rank, joining.size, options)
