"""Logs and enforces the order in which a process calls its library, across all communicators.

NCCL promises progress only if every rank uses its communicators in the same order. A double that
runs late promises no more: it runs a process's library kernels one at a time, in the order of the
calls. So ranks whose orders differ deadlock every time.
"""

import queue
import threading
import traceback
from functools import cache
from typing import NamedTuple

import torch

from . import streams


class Entry(NamedTuple):
    # Communicators are numbered in the order of their first calls.
    communicator: int
    verb: str
    # Whether the process's previous call had ended on the device by then.
    found_it_idle: bool


entries = []
_numbers = {}
_entering = threading.RLock()
_last = None


class _Kernel:
    """A library's kernel. It waits for peers on another thread, so it stalls only its own queue."""

    def __init__(self, library, body, before):
        self._library, self._body, self._before = library, body, before
        self._started = self._ended = False
        self._error = None

    def attempt(self):
        if self._error:
            raise self._error
        if self._started:
            return self._ended or self._library.aborted
        if not self._library.aborted and (self._before is None or self._before.done):
            self._started = True
            _kernels().put(self._run)
        return self._library.aborted

    def _run(self):
        try:
            self._body()
            self._ended = True
        except RuntimeError:
            # As with NCCL, a kernel whose peer has gone waits until it is aborted.
            if not self._library.aborted:
                traceback.print_exc()
        except Exception as error:
            self._error = error
        streams.queues.hurry()


@cache
def _kernels():
    def serve():
        with torch.inference_mode():
            while True:
                kernels.get()()

    kernels = queue.SimpleQueue()
    threading.Thread(target=serve, name="double-library", daemon=True).start()
    return kernels


def enter(library, stream, verb, body):
    """Logs a call and queues its kernel. Returns the operation, or None if it has run at once."""
    global _last
    if stream.capture:
        return stream.capture.add(stream, lambda twin, _: enter(library, twin, verb, body))
    with _entering:
        number = _numbers.setdefault(library.stream.cuda_stream, len(_numbers))
        entries.append(Entry(number, verb, _last is None or _last.done))
        if streams.queues:
            _last = streams.wait_until(stream, _Kernel(library, body, _last).attempt)
            return _last
    body()
