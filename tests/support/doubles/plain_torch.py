"""A backend that uses a real NVIDIA GPU as Ascend's does: through torch, with no counter waits."""

from contextlib import contextmanager

from hetccl.backends.cuda import CudaBackend

from hetccl.backend import TorchBackend
from hetccl.device import registry


class PlainBackend(TorchBackend):
    device_type = "cuda"
    library, join = CudaBackend.library, CudaBackend.join

    def __init__(self, index, rank):
        super().__init__(index, rank)
        self._real = CudaBackend(index, rank)
        self.seat = self._real.seat

    @contextmanager
    def pinned(self, memory):
        """Pins the memory, since a copy to pageable memory blocks and hides a missing event."""
        with self._real.pinned(memory):
            yield memory.address


def install():
    registry.open_backend = lambda device, rank, device_id: ("plain", PlainBackend(0, rank))
