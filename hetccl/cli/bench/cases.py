"""The tensors, the call and the expected result for each collective that the benchmark times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

# A rank's data repeats with this period. It is prime, so that a misplaced chunk does not happen to
# match the data that belongs there.
_PERIOD = 65521
_ONE_BLOCK = ("all_reduce", "reduce", "broadcast", "sendrecv")
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass
class Case:
    """One collective at one size.

    As in nccl-tests, `nbytes` is the larger of a rank's two buffers.
    """

    collective: str
    nbytes: int
    dtype: torch.dtype
    op: str
    root: int
    device: torch.device
    pinned: bool = False

    def __post_init__(self) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        blocks = 1 if self.collective in _ONE_BLOCK else self.ranks
        self.count = self.nbytes // self.dtype.itemsize // blocks
        self.nbytes = self.count * blocks * self.dtype.itemsize
        self._first, self._second = (
            torch.empty(
                blocks * self.count, dtype=self.dtype, device=self.device, pin_memory=self.pinned
            )
            for _ in range(2)
        )

    @property
    def reduces(self) -> bool:
        return "reduce" in self.collective

    @property
    def has_in_place(self) -> bool:
        return self.collective not in ("all_to_all", "sendrecv")

    def fill(self, in_place: bool) -> None:
        """Writes this rank's input, and overwrites any earlier result with a wrong value."""
        source, target = self.tensors(in_place)
        target.fill_(-1 if self.dtype.is_signed else 255)
        source.copy_(self._tiled(self._patterns[self.rank], 0, len(source)))

    def call(self, in_place: bool, group: dist.ProcessGroup | None) -> Callable[[], object]:
        """A function that makes the call once on `group`."""
        source, target = self.tensors(in_place)
        root, op = self.root, getattr(dist.ReduceOp, self.op)

        def blocks(tensor: Tensor) -> list[Tensor] | None:
            return list(tensor.view(self.ranks, self.count)) if self.rank == root else None

        call: Callable[[], object] = {
            "all_reduce": lambda: dist.all_reduce(target, op, group),
            "reduce": lambda: dist.reduce(target, root, op, group),
            "broadcast": lambda: dist.broadcast(target, root, group),
            "all_gather": lambda: _all_gather(target, source, group),
            "reduce_scatter": lambda: _reduce_scatter(target, source, op, group),
            "gather": lambda: dist.gather(source, blocks(target), root, group),
            "scatter": lambda: dist.scatter(target, blocks(source), root, group),
            "all_to_all": lambda: dist.all_to_all_single(target, source, group=group),
            "sendrecv": lambda: self._pass_on(source, target, group),
        }[self.collective]
        if in_place or self.collective not in ("all_reduce", "reduce", "broadcast"):
            return call
        # torch has these three only in place, so the out-of-place form copies first.
        return lambda: (target.copy_(source), call())

    def wrong(self, in_place: bool) -> int:
        """How many elements of this rank's result differ from the expected values."""
        if self.collective in ("reduce", "gather") and self.rank != self.root:
            return 0
        _, target = self.tensors(in_place)
        wrong = 0
        for index, (pattern, start) in enumerate(self._expected()):
            got = target[index * self.count : (index + 1) * self.count]
            wanted = self._tiled(pattern, start, self.count)
            if self.reduces and self.dtype.is_floating_point:
                right = torch.isclose(got, wanted, self.ranks * torch.finfo(self.dtype).eps, 0)
            else:
                right = got == wanted
            wrong += self.count - int(right.sum())
        return wrong

    def tensors(self, in_place: bool) -> tuple[Tensor, Tensor]:
        """The call's input and output."""
        source, target = self._first, self._first if in_place else self._second
        own = slice(self.rank * self.count, (self.rank + 1) * self.count)
        if self.collective in ("all_gather", "gather"):
            return source[own], target
        if self.collective in ("reduce_scatter", "scatter"):
            return source, target[own]
        return source, target

    def _pass_on(self, source: Tensor, target: Tensor, group: dist.ProcessGroup | None) -> None:
        works = [
            dist.irecv(target, (self.rank - 1) % self.ranks, group),
            dist.isend(source, (self.rank + 1) % self.ranks, group),
        ]
        for work in filter(None, works):
            work.wait()

    def _expected(self) -> list[tuple[Tensor, int]]:
        """For each block of the result: the pattern that it repeats, and its offset in that."""
        patterns, own = self._patterns, self.rank * self.count
        if self.reduces:
            return [(self._reduced(), own if self.collective == "reduce_scatter" else 0)]
        return {
            "broadcast": [(patterns[self.root], 0)],
            "scatter": [(patterns[self.root], own)],
            "sendrecv": [(patterns[self.rank - 1], 0)],
            "all_to_all": [(pattern, own) for pattern in patterns],
        }.get(self.collective, [(pattern, 0) for pattern in patterns])

    @cached_property
    def _patterns(self) -> list[Tensor]:
        patterns = []
        for rank in range(self.ranks):
            unit = torch.rand(_PERIOD, generator=torch.Generator().manual_seed(rank))
            spread = 0.5 + unit if self.dtype.is_floating_point else 1 + 100 * unit
            patterns.append(spread.to(self.dtype))
        return patterns

    def _reduced(self) -> Tensor:
        floating = self.dtype.is_floating_point
        wide = torch.stack(self._patterns).to(torch.float64 if floating else torch.int64)
        if self.op == "AVG" and floating:
            return wide.mean(0).to(self.dtype)
        folds: dict[str, Callable[[int], Tensor]] = {
            "PRODUCT": wide.prod, "MIN": wide.amin, "MAX": wide.amax
        }  # fmt: skip
        total = folds.get(self.op, wide.sum)(0).to(self.dtype)
        return total.div(self.ranks, rounding_mode="trunc") if self.op == "AVG" else total

    def _tiled(self, pattern: Tensor, start: int, count: int) -> Tensor:
        rolled = pattern.roll(-(start % _PERIOD)).to(self.device)
        return rolled.repeat(-(-count // _PERIOD))[:count]
