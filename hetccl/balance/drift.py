"""Finds replicas of a model that are no longer identical bit for bit, and repairs them."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..c10d.gathering import gather_checked
from .fingerprint import fingerprints
from .replicas import Replica, replicated_tensors


def find_drift(
    model: nn.Module,
    *optimizers: Optimizer,
    ignore: Collection[str] = (),
    running_stats: bool = False,
    group: dist.ProcessGroup | None = None,
) -> dict[str, list[int]]:
    """Maps the name of each tensor whose copies differ to the world ranks that are outvoted.

    Every rank of `group` must call it, between optimiser steps, and all get the same answer. A
    DTensor is compared along its Replicate dimensions, and any other tensor over the whole group.
    The most common copy wins the vote. In a tie, the first rank's copy wins.

    Args:
        model: Its parameters and buffers are compared.
        optimizers: Their state is compared too, under names such as `fc.weight:exp_avg`.
        ignore: Names of tensors that ranks do not share, with `*` as a wildcard.
        running_stats: Whether to include the running statistics of BatchNorm and InstanceNorm,
            which each rank takes from its own batches.
        group: The ranks that hold the model (default: DDP's group, or else the world).
    """
    return _compare(model, optimizers, ignore, running_stats, group, repair=False)


def resync(
    model: nn.Module,
    *optimizers: Optimizer,
    ignore: Collection[str] = (),
    running_stats: bool = False,
    group: dist.ProcessGroup | None = None,
) -> dict[str, list[int]]:
    """As `find_drift`, and then overwrites the outvoted copies. Only differing tensors are sent."""
    return _compare(model, optimizers, ignore, running_stats, group, repair=True)


def _compare(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    ignore: Collection[str],
    running_stats: bool,
    group: dist.ProcessGroup | None,
    repair: bool,
) -> dict[str, list[int]]:
    if group is None and isinstance(model, DistributedDataParallel):
        group = model.process_group
    replicas: list[Replica] = []

    def own_votes() -> tuple[str, list[tuple[int, int]]]:
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        tensors = replicated_tensors(model, optimizers, ignore, running_stats)
        replicas.extend(Replica(name, tensor, ranks) for name, tensor in tensors)
        listing = hashlib.sha256("\n".join(each.description for each in replicas).encode())
        # A shard that has no other copy needs no fingerprint.
        prints = iter(fingerprints(each.local for each in replicas if len(each.ranks) > 1))
        votes = [(each.ranks[0], next(prints) if len(each.ranks) > 1 else 0) for each in replicas]
        return listing.hexdigest(), votes

    all_votes = gather_checked(
        own_votes, group, lambda: {"the call": "resync" if repair else "find_drift"}
    )
    if len({listing for listing, _ in all_votes.values()}) > 1:
        raise ValueError(
            _difference(gather_checked(lambda: [r.description for r in replicas], group))
        )

    drift: dict[str, list[int]] = {}
    for index, replica in enumerate(replicas):
        votes = {rank: theirs[index] for rank, (_, theirs) in all_votes.items()}
        for source, outvoted in _disputes(votes):
            drift[replica.name] = sorted(drift.get(replica.name, []) + outvoted)
            if repair and source in replica.ranks:
                replica.copy_from(source, group)
    return drift


def _disputes(votes: Mapping[int, tuple[int, int]]) -> Iterator[tuple[int, list[int]]]:
    """For each shard whose copies differ, yields a rank with the winning copy, and the losers.

    A rank's vote is its shard, identified by the first rank that holds the shard, and the
    fingerprint of its copy.
    """
    shards: dict[int, dict[int, list[int]]] = {}
    for rank, (shard, fingerprint) in votes.items():
        shards.setdefault(shard, {}).setdefault(fingerprint, []).append(rank)
    for holders in shards.values():
        winners, *losers = sorted(holders.values(), key=len, reverse=True)
        if losers:
            yield winners[0], [rank for ranks in losers for rank in ranks]


def _difference(listings: Mapping[int, list[str]]) -> str:
    """Returns an error message for the first place where the ranks' lists of tensors differ."""
    first, expected = next(iter(listings.items()))
    return next(
        f"rank {first} has {ours} where rank {rank} has {theirs}; list what the ranks do not "
        "share in `ignore`, or give a group whose ranks hold the same tensors"
        for rank, listing in listings.items()
        for ours, theirs in zip_longest(expected, listing, fillvalue="nothing")
        if ours != theirs
    )
