"""Chunking and pipelining, written once for every algorithm.

An algorithm describes one chunk, stage by stage. All that a stage sends to one peer becomes one
message, which the peer must read, in the same order, in its next stage. Run in lock step, no rank
then waits for anything later than the tick before, so plans cannot deadlock.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .steps import SCRATCH, Buffer, Fold, Operand, Part, Span, Step, Vendor

# A length, its source and its target.
Move = tuple[int, Span, Span]


class Run(NamedTuple):
    """Consecutive chunks of one length, the first of them at element `start`."""

    chunks: range
    start: int
    length: int

    def span(self, buffer: Buffer, block: int, offset: int = 0) -> Span:
        if len(self.chunks) == 1:
            return Span(buffer, block, self.start + offset)
        first = self.start - self.chunks.start * self.length
        return Span(buffer, block, first + offset, self.length)


def cut(count: int, chunk: int, quantum: int = 1) -> list[Run]:
    """Full chunks, then the remaining multiple of `quantum`, then what is left."""
    full, rest = divmod(count, chunk)
    runs: list[Run] = []
    index = start = 0
    for repeats, length in ((full, chunk), (1, rest - rest % quantum), (1, rest % quantum)):
        if repeats and length:
            runs.append(Run(range(index, index + repeats), start, length))
            index, start = index + repeats, start + repeats * length
    return runs


class Builder:
    """Collects steps in any order, and lists them by stage."""

    def __init__(self) -> None:
        self._stages: dict[int, dict[range, list[Step]]] = defaultdict(lambda: defaultdict(list))
        self._scratch = dict.fromkeys(SCRATCH, 0)

    @property
    def scratch(self) -> tuple[int, ...]:
        return tuple(self._scratch.values())

    def reserve(self, buffer: Buffer, elements: int) -> None:
        self._scratch[buffer] = max(self._scratch[buffer], elements)

    def add(self, step: Step) -> None:
        if isinstance(step, Fold | Vendor) and not step.length:
            return
        self._stages[step.lag][step.chunks].append(step)

    def fold(
        self,
        stage: int,
        run: Run,
        length: int,
        sources: Sequence[Operand],
        targets: Sequence[Operand],
        scaled: Sequence[int] = (),
        divide: bool = False,
    ) -> None:
        if len(sources) == 1 and not scaled and not divide and isinstance(sources[0], Span):
            targets = [target for target in targets if target != sources[0]]
        if not (targets and length):
            return
        step = Fold(
            stage, run.chunks, length, tuple(sources), tuple(targets), tuple(scaled), divide
        )
        _append(self._stages[stage][run.chunks], step)

    def copies(
        self, stage: int, run: Run, moves: Iterable[Move], scaled: tuple[int, ...] = ()
    ) -> None:
        """A `fold` for each move, more quickly: a large group has thousands of blocks to pack."""
        steps, chunks = self._stages[stage][run.chunks], run.chunks
        for length, source, target in moves:
            _append(steps, Fold(stage, chunks, length, (source,), (target,), scaled))

    def steps(self) -> tuple[Step, ...]:
        return tuple(
            step
            for stage in sorted(self._stages)
            for steps in self._stages[stage].values()
            for step in _frame(_frame(steps, "sources"), "targets")
        )


def _append(steps: list[Step], step: Fold) -> None:
    last = steps[-1] if steps else None
    if isinstance(last, Fold) and _continues(last, step):
        steps[-1] = last._replace(length=last.length + step.length)
    else:
        steps.append(step)


def _continues(first: Fold, second: Fold) -> bool:
    # The quickest way to tell most steps apart.
    for one, other in (first.sources[0], second.sources[0]), (first.targets[0], second.targets[0]):
        if isinstance(one, Span) and isinstance(other, Span) and one.block != other.block:
            return False
    moved = [
        tuple(one.plus(first.length) if isinstance(one, Span) else one for one in side)
        for side in (first.sources, first.targets)
    ]
    alike = (first.scaled, first.divide) == (second.scaled, second.divide)
    return alike and moved == [second.sources, second.targets]


def _frame(steps: list[Step], side: str) -> list[Step]:
    """Lays one stage's parts end to end, in one message for those that are equal."""
    totals: Counter[Part] = Counter()
    with_parts = set()
    for index, step in enumerate(steps):
        for part in getattr(step, side, ()):
            if type(part) is Part and isinstance(step, Fold):
                totals[part] += step.length
                with_parts.add(index)
    placed: Counter[Part] = Counter()

    def place(operand: Operand, length: int) -> Operand:
        if isinstance(operand, Span):
            return operand
        offset = placed[operand]
        placed[operand] += length
        return Part(operand.peer, offset, offset + length == totals[operand])

    def framed(step: Fold) -> Fold:
        operands = tuple(place(operand, step.length) for operand in getattr(step, side))
        if side == "sources":
            return step._replace(sources=operands)
        return step._replace(targets=operands)

    return [
        framed(s) if i in with_parts and isinstance(s, Fold) else s for i, s in enumerate(steps)
    ]
