"""A procedure that a link's two proxies run in step, without blocking either."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator
from typing import Any

from .events import Waits
from .lifeline import Lifeline
from .messages import Message


class Dialogue(ABC):
    """Either end may begin a run, or both at once. The other end joins at the first frame.

    In one run, both ends make the same number of exchanges.
    """

    # The kind of its frames on the lifeline.
    kind: str

    def __init__(self, lifeline: Lifeline) -> None:
        self._lifeline = lifeline
        self.inbox: deque[Message] = deque()
        self._waits: Waits | None = None

    @property
    def is_running(self) -> bool:
        return self._waits is not None

    def advance(self) -> None:
        """Goes on as far as possible, and begins a run if one is due."""
        while self._waits or self.inbox or self._is_due():
            self._waits = self._waits or self._run()
            for _ in self._waits:
                return
            self._waits = None

    @abstractmethod
    def _is_due(self) -> bool: ...

    @abstractmethod
    def _run(self) -> Waits: ...

    def _say(self, **fields: Any) -> None:
        self._lifeline.send(self.kind, **fields)

    def _hear(self) -> Generator[None, None, Message]:
        while not self.inbox:
            yield
        return self.inbox.popleft()

    def _exchange(self, **fields: Any) -> Generator[None, None, Message]:
        self._say(**fields)
        return self._hear()
