"""Reads and writes device memory for the detour, through the *copier*: a process with a driver.

The rank cannot make these copies. Its streams are waiting for the very messages that are to be
copied, so a copy could be stuck behind them in a hardware queue. And while one of its threads waits
for such a stream, as in `tensor.cpu()`, the driver may answer no other thread. The copier has
hardware queues, a driver and a GIL of its own, and maps the rank's memory by its IPC handle.

It takes seconds to start, and holds a context on the device. So it runs only while a link has no
rail. Its own code is in ../copier_main.py.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from hetccl.device.memory import HostMemory

from .events import Clock, Events
from .helper import Helper
from .messages import Message

_BUFFER_BYTES = 1 << 20
# The proxy blocks while the copier answers, which normally takes well under a millisecond.
_ANSWER_SECONDS = 5.0
# How long an idle copier is kept, and how long after a failure another is started.
_IDLE_TICKS = _RETRY_TICKS = 300


class CopyError(Exception):
    """A copy was not made, and no part of it will be made later."""


class _Stage(Enum):
    """The copier opens the device only if it is still wanted once it has imported torch."""

    IMPORTING, IMPORTED, OPENING, READY = auto(), auto(), auto(), auto()


class Copier(Helper):
    """The proxy's handle on the copier of one device. All links share it."""

    def __init__(self, events: Events, clock: Clock, command: Sequence[str]) -> None:
        super().__init__(events, clock, _IDLE_TICKS)
        self._command, self._stage = command, _Stage.IMPORTING
        # Why the last copier failed, until another is ready.
        self.failure, self._failed_at = "", 0
        # The handles of the blocks that the process has mapped.
        self._mapped: set[str] = set()

    @property
    def is_ready(self) -> bool:
        return self.is_running and self._stage is _Stage.READY

    def prepare(self) -> None:
        """Takes the next step towards being ready. It is called at each tick of a link's need."""
        self._used_at = self._clock.ticks
        try:
            if self.is_running and self._stage is _Stage.IMPORTED:
                self._open()
            elif not self.is_running and not (
                self.failure and self._clock.ticks < self._failed_at + _RETRY_TICKS
            ):
                self._stage, self._mapped = _Stage.IMPORTING, set()
                self._spawn(self._command)
        except OSError as error:
            self._fail(str(error))

    def read(self, block: Message, offset: int, nbytes: int) -> bytes:
        """`block` has the `handle` and the `block_bytes` of a block of device memory."""
        pieces = []
        for start in range(0, nbytes, _BUFFER_BYTES):
            count = min(_BUFFER_BYTES, nbytes - start)
            self._ask("read", **block, offset=offset + start, nbytes=count)
            pieces.append(ctypes.string_at(self._buffer.address, count))
        return b"".join(pieces)

    def write(self, block: Message, offset: int, data: memoryview) -> None:
        if not self.is_ready:
            raise CopyError
        for start in range(0, len(data), _BUFFER_BYTES):
            piece = data[start : start + _BUFFER_BYTES]
            self._buffer_view[: len(piece)] = piece
            self._ask("write", **block, offset=offset + start, nbytes=len(piece))

    def unmap(self, handle: str) -> None:
        """Makes sure that the process has let go of a block, which the rank may then free."""
        if handle in self._mapped:
            with suppress(CopyError):
                self._ask("unmap", handle=handle)
            self._mapped.discard(handle)

    def _open(self) -> None:
        with open(os.memfd_create("hetccl-copier"), "r+b", buffering=0) as file:
            file.truncate(_BUFFER_BYTES)
            self._buffer = HostMemory(_BUFFER_BYTES, file.fileno())
            content = (ctypes.c_char * _BUFFER_BYTES).from_address(self._buffer.address)
            self._buffer_view = memoryview(content).cast("B")
            self._stage = _Stage.OPENING
            self._send({"verb": "open"}, [file.fileno()])

    def _ask(self, verb: str, handle: str, **order: Any) -> None:
        if not self.is_ready:
            raise CopyError
        self._mapped.add(handle)
        self._send({"verb": verb, "handle": handle, **order})
        try:
            reply = self._receive(_ANSWER_SECONDS)
        except TimeoutError:
            reply = {"error": f"it did not answer within {_ANSWER_SECONDS:g} s"}
        self._on_reply(reply)
        if not self.is_ready:
            raise CopyError

    def _on_reply(self, reply: Message | None) -> None:
        if reply is None or "error" in reply:
            self._fail(reply["error"] if reply else "it has died")
        elif self._stage is _Stage.IMPORTING:
            self._stage = _Stage.IMPORTED
        else:
            self._stage, self.failure = _Stage.READY, ""

    def _fail(self, cause: str) -> None:
        # Only the end of the process stops a copy that it has begun.
        self.close()
        self.failure, self._failed_at = cause, self._clock.ticks
