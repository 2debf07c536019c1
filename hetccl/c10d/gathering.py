"""Gathers small Python values from all ranks, and checks that the ranks agree on their settings.

Values travel as JSON, because torch's object collectives would unpickle bytes sent by a peer. The
checks raise on every rank together, so that no rank is left waiting in a later collective.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..comm.communicator import Communicator
from ..comm.requests import ALL_GATHER
from ..common.torch_internals import device_for_objects

_Result = TypeVar("_Result")
_COMMUNICATOR_JSON_BYTES = 1024


def member_of(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """Returns `group`, or the world if `group` is None. Raises if this rank is not a member.

    Call `rank()` on the result. `dist.get_rank(group)` is wrong for a group made outside the world.
    """
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup):
        raise ValueError(f"{chosen!r} is not a group that this rank is in; make one first")
    return chosen


def gather_json(value: Any, group: dist.ProcessGroup | Communicator | None = None) -> list[Any]:
    """Returns every member's `value`, in the group's order.

    Tuples come back as lists, and dict keys as strings. On a communicator, the JSON must fit 1 KiB.
    """
    text = json.dumps(value).encode()
    if isinstance(group, Communicator):
        own = _padded(text, _COMMUNICATOR_JSON_BYTES)
        everyone = own.new_empty(group.size, len(own))
        for part in group.collective(ALL_GATHER, [own], [everyone], True):
            part.wait(math.inf)
    else:
        size, device = dist.get_world_size(group), device_for_objects(group)
        longest = torch.tensor(len(text), device=device)
        dist.all_reduce(longest, dist.ReduceOp.MAX, group)
        own = _padded(text, int(longest)).to(device)
        everyone = own.new_empty(size, len(own))
        dist.all_gather(list(everyone), own, group)
    return [json.loads(row.tobytes()) for row in everyone.cpu().numpy()]


def require_same(
    settings: Sequence[Mapping[str, object]], ranks: Sequence[object], owner: str = ""
) -> None:
    """Raises ValueError unless the gathered `settings` are the same on all ranks.

    The message names the members by `ranks`, which are numbers or peer infos, and the class that
    was given the settings by `owner`.
    """
    names = [f"rank {rank}" if isinstance(rank, int) else rank for rank in ranks]
    for who, theirs in zip(names, settings, strict=True):
        for name, value in settings[0].items():
            if theirs.get(name) != value:
                setting = f"{owner} has {name}={value}" if owner else f"{name} is {value}"
                raise ValueError(
                    f"{setting} on {names[0]}, but {theirs.get(name)} on {who}; "
                    "give every rank the same"
                )


def gather_checked(
    prepare: Callable[[], _Result],
    group: dist.ProcessGroup | None,
    settings: Callable[[], Mapping[str, object]] = dict,
) -> dict[int, _Result]:
    """Calls `prepare` on each member, and returns the results by world rank, in the group's order.

    Every member raises ValueError if either callback raises on any member, or if the members'
    `settings` differ. The results pass through JSON.
    """
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the group; call this only on members")
    failure = None
    try:
        own: tuple[Any, ...] = None, prepare(), settings()
    except Exception as error:
        failure = error
        own = str(error) if isinstance(error, ValueError) else repr(error), None, None
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    messages, results, all_settings = zip(*gather_json(own, group), strict=True)
    for rank, message in zip(ranks, messages, strict=True):
        if message is not None:
            raise ValueError(f"rank {rank}: {message}") from failure
    require_same(all_settings, ranks)
    return dict(zip(ranks, results, strict=True))


def _padded(text: bytes, nbytes: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(text.ljust(nbytes)), dtype=torch.uint8)
