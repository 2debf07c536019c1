"""Device events that are reused and never destroyed.

The driver can block the destruction of an event for as long as another thread is inside a blocking
copy. That copy may itself be waiting for the destroying thread to set a counter or abort a call,
and then the two would deadlock.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

_spare: defaultdict[torch.device, list[Any]] = defaultdict(list)


class PooledEvent:
    """An event recorded on a torch stream. Its torch event returns to a pool when it is dropped."""

    event: Any = None

    def __init__(self, stream: Any, device: torch.device) -> None:
        self._spare = _spare[device]
        try:
            self.event = self._spare.pop()
        except IndexError:
            self.event = stream.record_event()
        else:
            self.event.record(stream)

    def query(self) -> bool:
        return bool(self.event.query())

    def __del__(self) -> None:
        if self.event is not None:
            self._spare.append(self.event)
