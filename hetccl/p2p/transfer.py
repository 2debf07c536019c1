"""One send or receive."""

from __future__ import annotations

from torch import Tensor

from ..device.contract import Backend, DeviceBackend, Event, Stream
from ..device.memory import Place
from ..errors import HetcclError
from ..executor.stand_ins import StandIns


class Transfer:
    """One send or receive: its tensor, and how many of its bytes have moved.

    `peer` is None for a receive from any source, until a message matches it.
    """

    def __init__(
        self, backend: Backend, tensor: Tensor, sends: bool, peer: int | None, tag: int
    ) -> None:
        self.sends, self.peer, self.tag = sends, peer, tag
        # hetccl can copy from both host and device memory, so a CPU tensor stays on the CPU.
        home = tensor.device if tensor.is_cpu else backend.device
        # A strided device tensor is copied to its stand-in even for a receive. That loads the
        # kernel which will later copy it back. Loading a kernel waits for all streams, which would
        # not be safe then.
        read = range(sends or not tensor.is_cpu)
        self._stand_ins = StandIns([tensor], backend, home, read, range(not sends))
        plain = self._stand_ins.plain[0]
        self.nbytes = plain.nbytes
        self._start: Event | None = None
        if isinstance(backend, DeviceBackend) and tensor.device == backend.device:
            self._start = backend.record_event()
        self.on_device = self._start is not None
        self._place = Place(plain.data_ptr(), plain if self.on_device else None)
        self.moved = 0
        self.done = False
        self.error: HetcclError | None = None

    def rest(self) -> Place:
        """The first byte that has yet to move."""
        return self._place.plus(self.moved)

    def copy_back(self, stream: Stream | None) -> None:
        """Fills a strided tensor from the stand-in that has received its message."""
        if self._stand_ins.writes_back and self.on_device and stream:
            with stream.current():
                self._stand_ins.finish()
            stream.synchronize()
        elif self._stand_ins.writes_back:
            self._stand_ins.finish()

    def ready(self) -> bool:
        """Whether the caller's stream has finished with the tensor."""
        return self._start is None or self._start.query()
