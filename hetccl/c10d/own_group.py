"""Groups that hetccl makes for itself among the ranks of a user's, each with buffers of its own."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..comm import reentry
from ..comm.communicator import Communicator
from ..comm.job import Job
from ..comm.requests import ALL_GATHER
from ..executor.pending import Pending
from ..link.budget import Budget, Bytes
from .gathering import member_of
from .process_group import Group

_USUAL_TIMEOUT = timedelta(minutes=10)
_SETTINGS_BYTES = 1024


def wait_for(parts: Sequence[Pending]) -> None:
    for part in parts:
        part.wait(math.inf)


class OwnGroups:
    """Every member of `parent` makes one. If that is not hetccl's, they form a job of their own."""

    def __init__(self, parent: dist.ProcessGroup | None, timeout: timedelta | None) -> None:
        parent = member_of(parent)
        self._made: list[Communicator] = []
        # What uses the groups, and so must end before them.
        self.users = ExitStack()
        if isinstance(parent, Group):
            self.ranks = [info.rank for info in parent.communicator.peer_infos]
            self._timeout = (
                timeout.total_seconds() if timeout else parent.communicator.health.timeout
            )
            self._job = parent.job
            parent.dependents.append(self)
        else:
            store = dist.distributed_c10d._get_process_group_store(parent)
            self.ranks = dist.get_process_group_ranks(parent)
            self._timeout = (timeout or _USUAL_TIMEOUT).total_seconds()
            rank = self.ranks[parent.rank()]
            self._job = Job(store, self.ranks, rank, self._timeout, None, one_launch=False)

    def make(self, members: Sequence[int], nbytes: int, is_bulk: bool = False) -> Communicator:
        """`members` are ranks within the parent. Its slots take at most `nbytes`."""
        world = [self.ranks[member] for member in members]
        budget = Budget(Bytes(nbytes, nbytes), for_one_group=True)
        self._made.append(self._job.make_group(world, self._timeout, None, budget, is_bulk))
        return self._made[-1]

    def fail(self, what_happened: str) -> None:
        for group in self._made:
            group.health.fail_here(what_happened)

    def close(self) -> None:
        if not any(group.health.is_inherited for group in self._made):
            reentry.end_safely(self._close, *self._made)

    def _close(self) -> None:
        self.users.close()
        while self._made:
            self._job.destroy_group(self._made.pop())


def agree(group: Communicator, what: str, settings: dict[str, Any]) -> None:
    """Raises on every rank unless all have the same settings, which must be short."""
    text = json.dumps(settings).encode().ljust(_SETTINGS_BYTES)
    own = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    every = own.new_empty(group.size, len(own))
    wait_for(group.collective(ALL_GATHER, [own], [every], True))
    first, *others = (json.loads(row.numpy().tobytes()) for row in every)
    for info, other in zip(group.peer_infos[1:], others, strict=True):
        for name, value in first.items():
            if other[name] != value:
                raise ValueError(
                    f"{what} has {name}={value} on {group.peer_infos[0]}, but {other[name]} on "
                    f"{info}; give every rank the same"
                )
