"""Private communicators that hetccl.moe and hetccl.kv make among the ranks of a user's group.

Each has buffers and a call order of its own, so its traffic never mixes with the user's calls.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta

import torch.distributed as dist

from ..comm import reentry
from ..comm.communicator import Communicator
from ..comm.job import Job
from ..common.torch_internals import store_of_group
from ..executor.pending import Pending
from ..link.budget import Budget, Bytes
from .gathering import member_of
from .process_group import Group

_DEFAULT_TIMEOUT = timedelta(minutes=10)


def wait_for(parts: Sequence[Pending]) -> None:
    """Waits for every part of a call. Only the communicator's own timeout limits the wait."""
    for part in parts:
        part.wait(math.inf)


class OwnGroups:
    """Makes private communicators among the ranks of `parent`, and closes them together.

    Every member of `parent` must construct an OwnGroups. If `parent` is a hetccl group, the
    communicators join its job and end when `parent` ends. Otherwise the members form a new job on
    `parent`'s store.
    """

    def __init__(self, parent: dist.ProcessGroup | None, timeout: timedelta | None) -> None:
        parent = member_of(parent)
        self._communicators: list[Communicator] = []
        # Closes the threads and buffers that use the communicators, before the communicators end.
        self.cleanup = ExitStack()
        if isinstance(parent, Group):
            self.ranks = [info.rank for info in parent.communicator.peer_infos]
            self._timeout = (
                timeout.total_seconds() if timeout else parent.communicator.health.timeout
            )
            self.job = parent.job
            parent.dependents.append(self)
        else:
            store = store_of_group(parent)
            self.ranks = dist.get_process_group_ranks(parent)
            self._timeout = (timeout or _DEFAULT_TIMEOUT).total_seconds()
            rank = self.ranks[parent.rank()]
            self.job = Job(store, self.ranks, rank, self._timeout, None, one_launch=False)

    def make(self, members: Sequence[int], nbytes: int) -> Communicator:
        """Makes a communicator of the parent's ranks `members`, with at most `nbytes` of slots."""
        world = [self.ranks[member] for member in members]
        budget = Budget(Bytes(nbytes, nbytes), for_one_group=True)
        self._communicators.append(self.job.make_group(world, self._timeout, None, budget))
        return self._communicators[-1]

    def fail(self, what_happened: str) -> None:
        """Fails every communicator. `what_happened` tells the peers what this rank did."""
        for group in self._communicators:
            group.health.fail_here(what_happened)

    def close(self) -> None:
        """Ends the communicators. Does nothing in a forked child, which does not own them."""
        if not any(group.health.is_inherited for group in self._communicators):
            reentry.end_safely(self._close, *self._communicators)

    def _close(self) -> None:
        self.cleanup.close()
        while self._communicators:
            self.job.destroy_group(self._communicators.pop())
