"""The prefill rank's side of a connector."""

from __future__ import annotations

import itertools

from ..bootstrap.connection import Message
from .layout import Ids
from .load_task import LoadTask
from .peer import Peer
from .resources import Resources


class PrefillSide:
    """Keeps the load tasks that are under way, and passes decode ranks' messages to them."""

    def __init__(self, resources: Resources) -> None:
        self.resources, self._numbers = resources, itertools.count()
        self._tasks: dict[int, LoadTask] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def begin(self, peer: Peer | None, ids: Ids, keys: list[str], hit: int, path: str) -> LoadTask:
        """Starts a task with `hit` cached tokens. Raises if `peer` is already lost."""
        task = LoadTask(self.resources, peer, next(self._numbers), ids, keys, hit)
        self._tasks[task.number] = task
        try:
            task.lose_peer(peer.lost if peer else None)
            task.start(path if hit else "prefill")
        except BaseException:
            self.end(task)
            raise
        return task

    def end(self, task: LoadTask) -> None:
        if self._tasks.pop(task.number, None):
            task.close()

    def on_message(self, peer: Peer, message: Message) -> None:
        if task := self._tasks.get(message["number"]):
            task.on_message(message)
        else:
            peer.discard(message)

    def on_lost(self, peer: Peer) -> None:
        for task in list(self._tasks.values()):
            if task.peer is peer:
                task.lose_peer(peer.lost)

    def close(self) -> None:
        for task in list(self._tasks.values()):
            self.end(task)
