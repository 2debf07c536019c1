"""A device's events, which are used again and never destroyed.

The driver can hold up a destruction for as long as another thread is in a blocking copy. That copy
may be waiting for the very thread that let go of the event: to set a counter, or to abort a call.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

_spare: defaultdict[torch.device, list[Any]] = defaultdict(list)


class PooledEvent:
    """A point in one of torch's streams."""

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
