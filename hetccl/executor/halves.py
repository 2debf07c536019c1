"""An all-to-all whose blocks the caller's own kernels write and read; see csrc/halves.h."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..device.contract import Event


class HalfKernel(NamedTuple):
    """A kernel's packed native call, its grid, and the bytes of its second parameter."""

    launch: bytes
    blocks: int
    threads: int
    parameter: bytes


@dataclass
class Halves:
    """The two kernels that take the place of an all-to-all's copies, and the tensors they use."""

    send: HalfKernel
    receive: HalfKernel
    tensors: list[Tensor]
    # Whether the caller goes on with other work before it waits for the call.
    overlaps: bool
    # The event after the first kernel. A call that overlaps has it once it has been enqueued.
    sent: Event | None = None
