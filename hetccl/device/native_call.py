"""Calls of a vendor's C functions, described so that the core can make them without Python.

hetccl/csrc/native_call.h has the layout into which they are packed.
"""

from __future__ import annotations

import ctypes
import struct
from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Any, NamedTuple

from .. import _core


class Hole(IntEnum):
    """An argument that the core fills in when it makes the call."""

    STREAM = 2


class Given(NamedTuple):
    """An argument that differs each time. A step gives its operands' addresses, then lengths."""

    position: int


class NativeCall(NamedTuple):
    """A call of a C function that takes only integers and pointers, and returns 0 for success."""

    name: str
    function: int
    arguments: tuple[int | Hole | Given, ...]
    # A copy is left out if its first two arguments are the same place.
    is_copy: bool = False
    # A send or receive is left out if its second argument, a length, is 0.
    is_transfer: bool = False

    def packed(self) -> bytes:
        words = [self.function, 1 if self.is_copy else 2 * self.is_transfer]
        for argument in self.arguments:
            if isinstance(argument, Given):
                words += 1, argument.position
            else:
                words += (argument, 0) if isinstance(argument, Hole) else (0, argument)
        words += [0, 0] * (_core.CALL_ARGUMENTS - len(self.arguments))
        return struct.pack(f"{len(words)}Q32s", *words, self.name.encode())


COUNTER, VALUE = Given(0), Given(1)
# How many more counters are set straight after this one, with no work between.
SETS_TO_COME = Given(2)
MISSING = NativeCall("nothing", 0, ())
_HOST_COPY, _HOST_WRITE = _core.host_functions()
# These two act at once, and not in a stream's order. The first carries out a step that only copies.
COPY_ON_HOST = NativeCall("a host copy", _HOST_COPY, (Given(1), Given(0), Given(2)))
WRITE_ON_HOST = NativeCall("a host write", _HOST_WRITE, (COUNTER, VALUE))


class Signals:
    """The calls by which a stream uses counters, which are words in pinned host memory.

    `wait` holds the stream until COUNTER is at least VALUE, and is used only if the backend
    `can_wait`. `set` writes VALUE once all earlier writes are visible. `write_64` writes a 64-bit
    VALUE, at any time between the last `wait` and the next `set`. `copy_32` copies one word to
    Given(0) from Given(1).
    """

    def __init__(
        self,
        wait: NativeCall,
        set: NativeCall,
        write_64: NativeCall,
        copy_32: NativeCall = MISSING,
    ) -> None:
        self.wait, self.set, self.write_64 = wait.packed(), set.packed(), write_64.packed()
        self.packed = self.wait + self.set + self.write_64 + copy_32.packed()


# The arguments of cuLaunchKernel after the kernel's handle, for the values that `Kernels` lists.
LAUNCH_ARGUMENTS = Given(0), Given(1), 1, Given(3), 1, 1, 0, Hole.STREAM, Given(2), 0


class Kernels(NamedTuple):
    """The calls that launch a device's kernels; see csrc/table.h and csrc/p2p/captured.h.

    Each takes the grid's width and height, the list of parameters, and the threads in a block.
    """

    steps: NativeCall
    transfers: NativeCall
    # What the first kernel can reduce. It knows each by its position here.
    dtypes: tuple[str, ...]
    ops: tuple[str, ...]


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class DriverCalls(ABC):
    """The calls of a device's driver that carry out steps. Operands go by their index there."""

    signals: Signals
    kernels: Kernels | None = None

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int | Given) -> NativeCall: ...


class LibraryCalls(ABC):
    """The calls of one communicator of the vendor's library. Ranks are the communicator's own."""

    @abstractmethod
    def check(self) -> None:
        """Raises if the communicator has been ended."""

    @abstractmethod
    def collective(
        self, verb: str, length: int, dtype: str, op: str | None, root: int | None
    ) -> NativeCall:
        """A collective that reads operand 0 and writes operand 1."""

    @abstractmethod
    def exchange(self, ranks: int) -> list[NativeCall]:
        """An all-to-all. The operands are the blocks to send, and then those to receive."""
