"""Small values between ranks, as JSON. torch's object collectives would unpickle a peer's bytes."""

from __future__ import annotations

import json
from typing import Any

import torch
import torch.distributed as dist


def member_of(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """`group`, or the world if that is None.

    Ask the result for its `rank()`: `dist.get_rank(group)` is right only for a part of the world.
    """
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup):
        raise ValueError(f"{chosen!r} is not a group that this rank is in; make one first")
    return chosen


def gather_json(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every member's value, in the group's order. Tuples come back as lists, and keys as text."""
    text, size = json.dumps(value).encode(), dist.get_world_size(group)
    device = dist.distributed_c10d._get_object_coll_device(group)
    longest = torch.tensor(len(text), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
    everyone = own.new_empty(size, len(own))
    dist.all_gather(list(everyone), own, group)
    return [json.loads(row.tobytes()) for row in everyone.cpu().numpy()]
