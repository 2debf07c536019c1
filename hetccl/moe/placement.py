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
    """From their number, from how many each rank holds, or from which."""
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
    """Its tables have an entry for each expert, and a last one for "none"."""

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
        """Indices into the tables, whatever the ids. -1 is the last."""
        return ids.long().clamp(-1, self.count)

    def range_error(self, who: str, least: int, most: int) -> str | None:
        if least >= -1 and most < self.count:
            return None
        return (
            f"{who} has the expert id {least if least < -1 else most}; ids are 0 to "
            f"{self.count - 1}, or -1 for none"
        )
