"""Which rank holds each expert."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

Experts = int | Sequence[int] | Sequence[Sequence[int]]
_MOST_EXPERTS = 1 << 20


def by_rank(experts: Experts, ranks: int) -> list[tuple[int, ...]]:
    """Returns the ids of each rank's experts.

    `experts` is the total number of experts, or the number on each rank, or each rank's ids.
    """
    if isinstance(experts, int):
        experts = [experts // ranks + (rank < experts % ranks) for rank in range(ranks)]
    if len(experts) != ranks:
        raise ValueError(f"experts has {len(experts)} entries, but the group has {ranks} ranks")
    counts = [len(own) if isinstance(own, Sequence) else operator.index(own) for own in experts]
    if min(counts) < 0 or not 0 < sum(counts) <= _MOST_EXPERTS:
        raise ValueError(f"the ranks would hold {counts} experts; give 1 to {_MOST_EXPERTS} in all")
    spans = pairwise(accumulate(counts, initial=0))
    held = [
        tuple(map(operator.index, own)) if isinstance(own, Sequence) else tuple(range(*span))
        for own, span in zip(experts, spans, strict=True)
    ]
    holders = Counter(expert for own in held for expert in own)
    for expert in range(sum(counts)):
        if holders[expert] != 1:
            raise ValueError(f"expert {expert} is on {holders[expert]} ranks; put each on one")
    return held


class Placement:
    """Tables, on the device, that give each expert's rank (`owners`) and local number (`local`).

    Each table has an extra last entry for "no expert". That entry's owner is the number of ranks.
    Its local number, like that of every remote expert, is the number of local experts.
    """

    def __init__(self, held: list[tuple[int, ...]], rank: int, device: torch.device) -> None:
        self.own, self.count = held[rank], sum(map(len, held))
        owners, local = [len(held)] * (self.count + 1), [len(self.own)] * (self.count + 1)
        for owner, experts in enumerate(held):
            for expert in experts:
                owners[expert] = owner
        for index, expert in enumerate(self.own):
            local[expert] = index
        self.owners, self.local = (torch.tensor(each, device=device) for each in (owners, local))

    def safe(self, ids: Tensor) -> Tensor:
        """Clamps ids into indices of the tables. -1 and invalid ids select the last entry."""
        return ids.long().clamp(-1, self.count)

    def range_error(self, who: str, least: int, most: int) -> str | None:
        """Returns an error message if the least or the greatest id is out of range."""
        if least >= -1 and most < self.count:
            return None
        return (
            f"{who} has the expert id {least if least < -1 else most}; ids are 0 to "
            f"{self.count - 1}, or -1 for none"
        )
