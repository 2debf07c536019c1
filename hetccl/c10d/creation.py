"""Makes a group from a store, a rank and a size, for torch or directly for the user.

A group that `new_group` makes under a hetccl world joins the world's job, whose processes have
already met. Any other group starts a job of its own with the processes that share its store.
"""

from __future__ import annotations

import weakref
from datetime import timedelta
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..comm.communicator import Communicator
from ..comm.job import Job
from ..common.settings import text
from ..common.torch_internals import default_store
from .arguments import check_rank
from .process_group import Group
from .reconfigurable import ReconfigurableGroup

_GLOOS_TIMEOUT = timedelta(minutes=30)


class ProcessGroupHetccl(Group):
    """A group of the `size` processes that give this same store, each with a different `rank`.

    Like ProcessGroupGloo, it needs no default group, and its members may belong to different
    launches. It ends at `shutdown()`, when it is garbage collected, or when the process exits.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta = _GLOOS_TIMEOUT
    ) -> None:
        if not isinstance(store, dist.Store):
            raise ValueError(f"store={store!r} is not a torch.distributed.Store")
        if not isinstance(timeout, timedelta) or timeout <= timedelta():
            raise ValueError(f"timeout={timeout!r} is not a positive datetime.timedelta")
        if not (isinstance(rank, Integral) and isinstance(size, Integral) and size > 0):
            raise ValueError(f"rank={rank!r} and size={size!r} must be integers, and size positive")
        rank, size = check_rank(int(rank), int(size), "rank"), int(size)
        ranks, seconds = range(size), timeout.total_seconds()
        job = Job(store, ranks, rank, seconds, _worlds_device(), one_launch=False)
        super().__init__(job, job.make_group(ranks, seconds, None), store)
        weakref.finalize(self, job.destroy_later, self.communicator).atexit = False


class Started(NamedTuple):
    """A world that has already started. Given as `pg_options`, it becomes torch's default group."""

    job: Job
    communicator: Communicator


def create_group(
    request: Any, pg_options: Any, device_id: torch.device | None, is_world: bool
) -> Group:
    """Makes the group for an `init_process_group` or `new_group` whose backend is "hetccl"."""
    if isinstance(pg_options, Started):
        return Group(*pg_options, request.store)
    if getattr(request, "enable_reconfigure", False):
        return ReconfigurableGroup(request, pg_options, device_id)
    # torch wraps the user's store in two PrefixStores: the group's name, and then a device type.
    # The device type differs between vendors, so hetccl's keys must leave it out.
    named = request.store.underlying_store
    given = named.underlying_store
    ranks, timeout = list(request.global_ranks_in_group), request.timeout.total_seconds()
    is_subgroup = bool(ranks) and given is default_store()
    if not is_subgroup:
        ranks = list(range(request.group_size))
    rank = ranks[check_rank(request.group_rank, len(ranks), "rank")]
    if is_subgroup and isinstance(world := dist.group.WORLD, Group):
        job = world.job
    else:
        # The world's name counts this process's attempts to make a world, so it may differ between
        # ranks. The world's keys leave that name out too.
        store = given if is_world else named
        device_id = device_id or _worlds_device()
        job = Job(store, ranks, rank, timeout, device_id, one_launch=is_world or is_subgroup)
    group = Group(job, job.make_group(ranks, timeout, pg_options), request.store)
    group.pg_options = pg_options
    return group


def _worlds_device() -> torch.device | None:
    """The default group's device, which later groups share unless HETCCL_DEVICE names one."""
    world = dist.group.WORLD
    if world is None or text("DEVICE"):
        return None
    return world.communicator.device if isinstance(world, Group) else world.bound_device_id
