"""A device's hardware queues, and the thread that runs their work as late as it plausibly can.

Each queue is first in, first out, so an operation that waits holds up every stream that shares its
queue. Between queues the newest operation usually goes first, so two operations that nothing orders
tend to run in reverse.
"""

import itertools
import os
import random
import threading
import traceback
from collections import deque
from contextlib import suppress

import torch

# The device starts once the host has queued nothing for this long, or waits for the device.
_LULL_SECONDS = 0.0005
# A host that never pauses must not starve it.
_MOST_HELD_BACK = 2000
_NEWEST_FIRST = 0.75


class Operation:
    """One entry of a queue. `attempt` does the work and returns True, or False if it must wait."""

    _numbers = itertools.count()

    def __init__(self, attempt):
        self.attempt, self.number, self.done = attempt, next(self._numbers), False
        self._running = threading.Lock()
        self._running.acquire()

    def end(self):
        self.attempt, self.done = None, True
        self._running.release()

    def join(self):
        with self._running:
            pass


class Queues:
    def __init__(self, count, seed):
        self._queues, self._random = [deque() for _ in range(count)], random.Random(seed)
        # A finaliser may queue work, so that must not take a lock. A SimpleQueue would not do:
        # its `get` blocks for ever if the thread is preempted for longer than the timeout.
        self._inbox, self._doorbell = deque(), threading.Lock()
        # How often in a row the device has looked for work and found that all of it must wait.
        self.idle_rounds = 0
        threading.Thread(target=self._run, name="double-device", daemon=True).start()

    def submit(self, stream_number, attempt):
        operation = Operation(attempt)
        self._post((self._queues[stream_number % len(self._queues)], operation))
        return operation

    def hurry(self):
        """Makes the device run its work now, without waiting for the host to stop submitting."""
        self._post(None)

    def _post(self, entry):
        self._inbox.append(entry)
        with suppress(RuntimeError):
            self._doorbell.release()

    def _run(self):
        try:
            with torch.inference_mode():
                while True:
                    self._collect()
                    self.idle_rounds += 1
                    while self._run_one():
                        self.idle_rounds = 0
        except BaseException:
            # No caller is there to raise it to, and the test must not pass.
            traceback.print_exc()
            os._exit(1)

    def _collect(self):
        backed_off = _LULL_SECONDS * min(1 + self.idle_rounds / 8, 8)
        patience = backed_off if any(self._queues) else -1
        for _ in range(_MOST_HELD_BACK):
            while not self._inbox:
                if not self._doorbell.acquire(timeout=patience):
                    return
            if not (entry := self._inbox.popleft()):
                return
            entry[0].append(entry[1])
            patience, self.idle_rounds = _LULL_SECONDS, 0

    def _run_one(self):
        busy = sorted(filter(None, self._queues), key=lambda each: -each[0].number)
        if len(busy) > 1 and self._random.random() > _NEWEST_FIRST:
            self._random.shuffle(busy)
        for each in busy:
            if each[0].attempt():
                each.popleft().end()
                return True
        return False
