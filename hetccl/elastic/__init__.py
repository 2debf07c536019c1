"""A world that goes on without the ranks that it has lost, and admits new ones.

docs/elastic.md is the manual. `hetccl.elastic.torchft` has the process group for torchft.
"""

from __future__ import annotations

import math
import os
from datetime import timedelta
from numbers import Integral

import torch
import torch.distributed as dist

from ..c10d.process_group import Group, as_hetccl
from . import invitation, newcomer
from .agreement import Terms
from .succession import Succession

__all__ = ["grow", "join", "members", "shrink"]

_JOIN_TIMEOUT = timedelta(minutes=30)


def shrink(*, timeout: timedelta | None = None, min_size: int | None = None) -> None:
    """Replaces the default group by a world of the ranks that make this call.

    It destroys every group, as `dist.destroy_process_group()` does. The ranks keep their order.
    Ranks that have died or exited are not waited for; others get `timeout` (default: the world's).
    The call raises CallTimeoutError unless most of the ranks that may be alive come, or else
    `min_size` ranks if that is given.
    """
    world = _world("shrink")
    _check_count("min_size", min_size)
    if min_size and min_size > world.size():
        raise ValueError(
            f"min_size={min_size} is more than the world's {world.size()} ranks; pass a lower one"
        )
    usual = world.communicator.health.timeout
    seconds = usual if timeout is None else _seconds(timeout)
    Succession.of(world).replace(world, Terms(seconds, usual, min_size=min_size))


def grow(
    meeting_place: str | os.PathLike[str] | dist.Store, *, max_size: int | None = None
) -> bool:
    """Admits the processes that are waiting in `join`, and returns whether the world is a new one.

    This is a collective of the default group. If no process is waiting, it costs one broadcast.
    Otherwise it replaces the world as `shrink` does, with the newcomers as the last ranks.
    Processes that would take the world over `max_size` go on waiting.
    """
    world, place = _world("grow"), invitation.checked(meeting_place)
    _check_count("max_size", max_size)
    succession, most = Succession.of(world), max_size or math.inf
    will_grow = torch.zeros(1, dtype=torch.int32, device="cpu")
    if world.rank() == 0:
        succession.invite(place)
        will_grow[0] = world.size() < most and bool(succession.agreement.newcomers())
    dist.broadcast(will_grow, 0)
    if will_grow:
        seconds = world.communicator.health.timeout
        succession.replace(world, Terms(seconds, seconds, max_size=most))
    return bool(will_grow)


def join(
    meeting_place: str | os.PathLike[str] | dist.Store,
    *,
    timeout: timedelta = _JOIN_TIMEOUT,
    device_id: torch.device | None = None,
) -> None:
    """Joins a running world, in place of `dist.init_process_group`.

    It waits for up to `timeout` until that world calls `grow` with the same meeting place.
    """
    place, seconds = invitation.checked(meeting_place), _seconds(timeout)
    if not (device_id is None or isinstance(device_id, torch.device)):
        raise ValueError(f"device_id={device_id!r} is not a torch.device")
    if dist.is_initialized():
        raise ValueError(
            f"rank {dist.get_rank()} already has a default group; call hetccl.elastic.join in "
            "place of dist.init_process_group, or after dist.destroy_process_group"
        )
    newcomer.join(place, seconds, device_id)


def members() -> list[int]:
    """For each rank of the default group, the number that its process keeps from world to world.

    That is the process's rank in the first world. A newcomer gets the lowest number that is free.
    """
    return [member.number for member in Succession.of(_world("members")).agreement.formed.members]


def _world(name: str) -> Group:
    world = as_hetccl(None, f"hetccl.elastic.{name}")
    if world.supports_reconfigure:
        raise ValueError(
            f"hetccl.elastic.{name} cannot change a world that was made with "
            "enable_reconfigure=True; use dist._reconfigure, or leave that option out"
        )
    if world.communicator.health.is_inherited:
        raise world.communicator.health.error()
    return world


def _seconds(timeout: object) -> float:
    if not isinstance(timeout, timedelta) or timeout <= timedelta():
        raise ValueError(f"timeout={timeout!r} is not a positive datetime.timedelta")
    return timeout.total_seconds()


def _check_count(name: str, count: int | None) -> None:
    if not (count is None or (isinstance(count, Integral) and count > 0)):
        raise ValueError(f"{name}={count!r} is neither None nor a positive number of ranks")
