"""Calls into a vendor's C libraries, described so that the core can make them without Python.

The layout is hetccl/csrc/queue.h's.
"""

from __future__ import annotations

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from .. import _core
from ..planner.steps import Fold


class Hole(IntEnum):
    STREAM = 2
    # A kernel's two: the addresses of all the step's operands, and the call's recipe.
    PARAMETERS = 3


class Given(NamedTuple):
    """One of the values that come with each call. In a step, they are its operands' addresses."""

    position: int


class NativeCall(NamedTuple):
    """The function takes only integers and pointers, and returns 0 for success."""

    name: str
    function: int
    arguments: tuple[int | Hole | Given, ...]
    # Then it is left out if its first two arguments are the same.
    is_copy: bool = False
    recipe: bytes = b""

    def packed(self) -> bytes:
        words = [self.function, self.is_copy]
        for argument in self.arguments:
            if isinstance(argument, Given):
                words += 1, argument.position
            else:
                words += (argument, 0) if isinstance(argument, Hole) else (0, argument)
        words += [0, 0] * (_core.CALL_ARGUMENTS - len(self.arguments))
        return struct.pack(f"{len(words)}Q32s32s", *words, self.recipe, self.name.encode())


COUNTER, VALUE = Given(0), Given(1)
MISSING = NativeCall("nothing", 0, ())


class Signals:
    """How a stream uses counters, which are words in pinned host memory.

    `wait` holds it until COUNTER is at least VALUE; it is called only where the backend `can_wait`.
    `set` writes VALUE once all earlier writes are visible. `write_64` writes a long VALUE, after
    the last wait and before the next `set`. `copy_32` copies a word to Given(0) from Given(1).
    """

    def __init__(
        self,
        wait: NativeCall,
        set: NativeCall,
        write_64: NativeCall,
        copy_32: NativeCall = MISSING,
    ) -> None:
        self.wait, self.set = wait.packed(), set.packed()
        self.packed = self.wait + self.set + write_64.packed() + copy_32.packed()


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class DriverCalls(ABC):
    """Lets the core queue a step without Python. Operands go by their position in the step."""

    signals: Signals

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> NativeCall: ...

    def sum(
        self, dtype: str, step: Fold, halved: Sequence[bool], ranks: int, on_device: bool
    ) -> NativeCall | None:
        """One kernel for the whole step, if there is one. `halved` has an entry an operand."""
        return None


class LibraryCalls(ABC):
    """The same for one communicator of the vendor's library. Ranks are its own."""

    @abstractmethod
    def check(self) -> None:
        """Raises if the communicator has been ended."""

    @abstractmethod
    def collective(
        self, verb: str, length: int, dtype: str, op: str | None, root: int | None
    ) -> NativeCall:
        """From operand 0 to operand 1."""

    @abstractmethod
    def exchange(self, sends: Sequence[int], receives: Sequence[int]) -> list[NativeCall]:
        """Bytes by rank. The operands are the blocks that are not empty, in that order."""
