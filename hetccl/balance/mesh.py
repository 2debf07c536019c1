"""A DeviceMesh whose inner dimensions never cross a border between domains."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .. import stats
from ..c10d.gathering import gather_checked
from ..common.log import warn_once
from .arguments import integer


def domain_mesh(inside: Mapping[str, int], across: str = "replicate") -> DeviceMesh:
    """Returns a mesh of the whole world, on this rank's device type. Every rank must call it.

    With domains of 16, 8 and 8 ranks, `domain_mesh({"shard": 8})` is a 4 x 8 mesh for HSDP.

    Args:
        inside: The names and sizes of the dimensions to keep inside domains, outermost first.
            One size may be -1, for the largest size that fits every domain. A warning is logged
            if that size is 1.
        across: The name of the first dimension, which spans the domains and takes the other ranks.
    """

    def can_order_groups() -> bool:
        return "sort_ranks" in inspect.signature(dist.new_group).parameters

    def settings() -> dict[str, object]:
        return {"inside": str(_checked(inside, across)), "across": across}

    all_can_order = all(gather_checked(can_order_groups, None, settings).values())
    own = stats()
    layout = arrange({name: each["ranks"] for name, each in own["domains"].items()}, inside)
    device, names = torch.device(own["device"]), (across, *inside)
    # Set the device first. Otherwise DeviceMesh would choose one, assuming that all hosts are
    # alike.
    torch.get_device_module(device).set_device(device)

    # DeviceMesh sorts each group's ranks, and uses a rank's position in the group as its
    # coordinate. That is right only if the ranks ascend along every dimension.
    if (layout.diff(dim=0) > 0).all():
        return DeviceMesh(device.type, layout, mesh_dim_names=names)
    if all_can_order:
        groups = [_own_group(layout, dim) for dim in range(layout.dim())]
        return DeviceMesh.from_group(groups, device.type, layout, mesh_dim_names=names)
    warn_once(
        f"the ranks along {across!r} cannot all ascend in the mesh {layout.tolist()}, and some "
        "rank's torch sorts every group. Replicating along that dimension works, but sharding "
        "along it misplaces shards; for that, give each domain consecutive ranks"
    )
    return DeviceMesh(device.type, layout, mesh_dim_names=names)


def arrange(domains: Mapping[str, Sequence[int]], inside: Mapping[str, int]) -> Tensor:
    """Returns the mesh's ranks, ascending along the inner dimensions and if possible the first."""
    counts = {name: len(ranks) for name, ranks in domains.items()}
    largest = math.gcd(*counts.values())
    stated = math.prod(size for size in inside.values() if size != -1)
    for name, count in counts.items():
        if count % stated:
            raise ValueError(
                f"inside={dict(inside)} needs blocks of {stated} ranks, but domain {name!r} has "
                f"{count}; for the domains {counts}, use sizes whose product divides {largest}"
            )
    shape = [largest // stated if size == -1 else int(size) for size in inside.values()]
    width = math.prod(shape)
    if -1 in inside.values() and width == stated:
        name = next(name for name, size in inside.items() if size == -1)
        warn_once(
            f"domain_mesh({dict(inside)}) gives {name!r} a size of 1, so nothing is split along "
            f"it: no larger block divides all of the domains {counts}. Give the domains rank "
            "counts with a larger common factor, or use init_device_mesh to split across them"
        )
    blocks = [
        sorted(ranks)[start : start + width]
        for ranks in domains.values()
        for start in range(0, len(ranks), width)
    ]
    return torch.tensor(sorted(blocks), dtype=torch.int, device="cpu").view(-1, *shape)


def _checked(inside: Mapping[str, int], across: str) -> list[tuple[str, int]]:
    if not isinstance(inside, Mapping) or not inside:
        raise ValueError(f"inside is {inside!r}; give names and sizes, such as {{'shard': 8}}")
    if across in inside or not all(isinstance(name, str) for name in (across, *inside)):
        raise ValueError(f"the dimensions are named {[across, *inside]}; give distinct strings")
    if list(inside.values()).count(-1) > 1:
        raise ValueError(f"inside is {dict(inside)}; give -1 for one size at most")
    return [
        (name, -1 if size == -1 else integer(f"the size of {name!r}", size))
        for name, size in inside.items()
    ]


def _own_group(layout: Tensor, dim: int) -> dist.ProcessGroup:
    """Makes every group along `dim` without sorting its ranks, and returns this rank's group."""
    lines = layout.movedim(dim, -1).reshape(-1, layout.size(dim)).tolist()
    groups = [dist.new_group(ranks, sort_ranks=False) for ranks in lines]
    own: dist.ProcessGroup = groups[[dist.get_rank() in ranks for ranks in lines].index(True)]
    return own
