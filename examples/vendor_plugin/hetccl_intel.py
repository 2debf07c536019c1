"""The smallest example backend, for Intel GPUs. It has run only against a test double.

Its data is staged through host memory. hetccl_acme.py shows how to go from device to device.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from hetccl.backend import Joining, Library, TorchBackend


class IntelBackend(TorchBackend):
    """An Intel GPU, with XCCL inside a domain."""

    device_type = "xpu"
    library = Library("xccl", lacks=frozenset({"int16", "band", "bor", "bxor"}))

    def join(self, joining: Joining) -> Any:
        xccl: Any = dist.ProcessGroupXCCL
        options = xccl.Options()
        options._timeout = timedelta(days=20)
        return xccl(joining.store, joining.rank, joining.size, options)
