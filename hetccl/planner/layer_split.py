"""Splits a model's layers over the stages of a pipeline, given each rank's time and memory.

As in Megatron, a *pipeline rank* is one position along the pipeline, and may be several ranks that
share its work by tensor or data parallelism. With `n` pipeline ranks, stage `s` runs on pipeline
rank `s % n`. The first stage also holds the embedding, and the last stage holds the head.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

# torch's names for its schedules, and "inference" for a pipeline that has no backward pass.
ONE_STAGE_SCHEDULES = ("1F1B", "GPipe")
SCHEDULES = (
    *ONE_STAGE_SCHEDULES,
    "Interleaved1F1B",
    "InterleavedZeroBubble",
    "LoopedBFS",
    "inference",
)


@dataclass(frozen=True)
class PartCost:
    """What one part of a model costs on one rank. A part is a layer, the embedding or the head."""

    # The forward and the backward pass of one micro-batch.
    seconds: float = 0.0
    # Weights, gradients and optimiser state.
    state_bytes: int = 0
    # What the forward pass of one micro-batch saves for its backward pass.
    activation_bytes: int = 0
    # Temporary memory, which the part needs only while it runs.
    working_bytes: int = 0
    # Temporary memory for the optimiser's step, which may work on all of a rank's parts at once.
    update_bytes: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ValueError(f"{field.name} is {value!r}; give a finite number of at least 0")


@dataclass(frozen=True)
class RankCost:
    """What each part of a model costs on one rank, and the memory that the rank has for them."""

    layer: PartCost
    embedding: PartCost = PartCost()
    head: PartCost = PartCost()
    free_bytes: float = math.inf
    # The buffers that a stage keeps for each micro-batch of a step and each neighbouring stage.
    buffer_bytes: int = 0

    def __post_init__(self) -> None:
        for name in ("layer", "embedding", "head"):
            if not isinstance(part := getattr(self, name), PartCost):
                raise ValueError(f"{name} is {part!r}; give a PartCost")
        for name in ("free_bytes", "buffer_bytes"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not value >= 0:
                raise ValueError(f"{name} is {value!r}; give a number of at least 0")


@dataclass(frozen=True)
class LayerSplit:
    """The number of layers in each stage, and what the stages cost on each pipeline rank."""

    counts: tuple[int, ...]
    # The time of one micro-batch, for each stage.
    stage_seconds: tuple[float, ...]
    # For each pipeline rank, the peak and the free memory of its rank with the least to spare.
    peak_bytes: tuple[int, ...]
    free_bytes: tuple[float, ...]

    @property
    def seconds(self) -> float:
        """The time of one micro-batch on the busiest pipeline rank."""
        size = len(self.peak_bytes)
        return max(sum(self.stage_seconds[rank::size]) for rank in range(size))

    def stages_of(self, pipeline_rank: int) -> range:
        if not 0 <= pipeline_rank < len(self.peak_bytes):
            raise ValueError(
                f"pipeline_rank is {pipeline_rank}; give 0 to {len(self.peak_bytes) - 1}"
            )
        return range(pipeline_rank, len(self.counts), len(self.peak_bytes))

    def layers_of(self, stage: int) -> range:
        if not 0 <= stage < len(self.counts):
            raise ValueError(f"stage is {stage}; give 0 to {len(self.counts) - 1}")
        return range(sum(self.counts[:stage]), sum(self.counts[: stage + 1]))

    def megatron_layout(self) -> str:
        """The value for Megatron's `pipeline_model_parallel_layout`, such as "Et*9|t*3L"."""
        stages = (f"t*{count}" if count > 1 else "t" * count for count in self.counts)
        return f"E{'|'.join(stages)}L"

    def vllm_partition(self) -> str:
        """The value for vLLM's VLLM_PP_LAYER_PARTITION, such as "9,3"."""
        if len(self.counts) != len(self.peak_bytes):
            raise ValueError("vLLM runs one stage on each pipeline rank; give stages_per_rank=1")
        return ",".join(map(str, self.counts))

    def __str__(self) -> str:
        lines = []
        for rank, (peak, free) in enumerate(zip(self.peak_bytes, self.free_bytes, strict=True)):
            stages = self.stages_of(rank)
            counts = "+".join(str(self.counts[stage]) for stage in stages)
            seconds = sum(self.stage_seconds[stage] for stage in stages)
            limit = f" of {free / 2**20:,.1f}" if free < math.inf else ""
            lines.append(
                f"pipeline rank {rank}: {counts} of {sum(self.counts)} layers, "
                f"{1000 * seconds:.1f} ms a micro-batch, {peak / 2**20:,.1f}{limit} MiB"
            )
        lines.append(f"Megatron: --pipeline-model-parallel-layout '{self.megatron_layout()}'")
        if len(self.counts) == len(self.peak_bytes):
            lines.append(f"vLLM: VLLM_PP_LAYER_PARTITION={self.vllm_partition()}")
        return "\n".join(lines)


class DoesNotFitError(ValueError):
    """No split of the layers fits the ranks' memory."""


def split_layers(
    layers: int,
    costs: Sequence[RankCost | Sequence[RankCost]],
    microbatches: int,
    *,
    schedule: str = "1F1B",
    stages_per_rank: int = 1,
    min_layers: int = 1,
) -> LayerSplit:
    """Returns the split whose busiest pipeline rank is quickest, among all the splits that fit.

    A pipeline rank's layers are divided over its stages as evenly as its memory allows. Raises
    DoesNotFitError, which is a ValueError, if no split fits.

    Args:
        layers: The number of layers. All of them are taken to cost the same.
        costs: For each pipeline rank, the cost on its rank, or a list of the costs on its ranks.
        microbatches: The number of micro-batches in a step.
        schedule: torch's name for the schedule, or "inference". It decides how many micro-batches'
            activations each stage holds at once.
        stages_per_rank: The number of stages on each pipeline rank, for an interleaved schedule.
        min_layers: The fewest layers in a stage. With 0, a stage may be only the embedding, only
            the head, or empty.
    """
    for name, value, least in [
        ("layers", layers, 1),
        ("microbatches", microbatches, 1),
        ("stages_per_rank", stages_per_rank, 1),
        ("min_layers", min_layers, 0),
    ]:
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name} is {value!r}; give an integer of at least {least}")
    members = [list(each) if isinstance(each, Sequence) else [each] for each in costs]
    if not members or not all(m and all(isinstance(c, RankCost) for c in m) for m in members):
        raise ValueError(f"costs is {costs!r}; give one or more RankCosts for each pipeline rank")
    size = len(members)
    if layers < min_layers * size * stages_per_rank:
        raise ValueError(
            f"{layers} layers do not make {size * stages_per_rank} stages of at least "
            f"{min_layers}; use fewer stages, or a smaller min_layers"
        )
    ranks = [
        _PipelineRank(each, rank, size, schedule, stages_per_rank, microbatches, min_layers)
        for rank, each in enumerate(members)
    ]
    totals = _totals(layers, ranks)
    chosen = [(rank, rank.divide(total)) for rank, total in zip(ranks, totals, strict=True)]
    stages = [(rank, own, index) for index in range(stages_per_rank) for rank, own in chosen]
    peaks, frees = zip(*(rank.memory(own) for rank, own in chosen), strict=True)
    return LayerSplit(
        tuple(own[index] for _, own, index in stages),
        tuple(rank.stage_seconds(index, own[index]) for rank, own, index in stages),
        peaks,
        frees,
    )


def passes(
    schedule: str, rank: int, size: int, stages_per_rank: int, microbatches: int
) -> list[tuple[int, int]]:
    """The order in which pipeline rank `rank` of `size` saves and frees activations.

    Each item has the index of a stage among the rank's own, and then +1 for a forward pass or -1
    for the end of a backward pass. A stage's nth pass in either direction is of micro-batch n,
    except that LoopedBFS runs the backward passes in reverse.
    """
    if schedule not in SCHEDULES:
        raise ValueError(f"schedule is {schedule!r}; give one of {', '.join(SCHEDULES)}")
    if schedule in ONE_STAGE_SCHEDULES and stages_per_rank > 1:
        raise ValueError(
            f"{schedule} runs one stage on each pipeline rank, not {stages_per_rank}; "
            "give schedule='Interleaved1F1B'"
        )
    total, later_ranks = stages_per_rank * microbatches, size - 1 - rank
    # A stage runs `run` micro-batches before the next stage has its turn. `ahead` more forward
    # passes come before the first pair of a forward and a backward pass.
    run, ahead = microbatches, {"1F1B": later_ranks, "inference": 0}.get(schedule, total)
    if schedule.startswith("Interleaved"):
        rounds = max(1, microbatches // size)
        if microbatches % rounds:
            raise ValueError(
                f"{schedule} runs {microbatches} micro-batches in {rounds} rounds, which must be "
                f"equal; give a multiple of the {size} pipeline ranks"
            )
        run = microbatches // rounds
        # The zero-bubble schedule starts its backward passes sooner, but frees a micro-batch only
        # after the weights' gradients, which it puts off by `rank` passes.
        lead = 2 * later_ranks if schedule == "Interleaved1F1B" else later_ranks + rank
        ahead = (stages_per_rank - 1) * run + lead
    forward = [number // run % stages_per_rank for number in range(total)]
    backward = forward if schedule == "inference" else [stages_per_rank - 1 - s for s in forward]
    order = [(stage, +1) for stage in forward[:ahead]]
    for number, stage in enumerate(backward, ahead):
        order += [(forward[number], +1), (stage, -1)] if number < total else [(stage, -1)]
    return order


class _PipelineRank:
    """The time and the memory of one pipeline rank, for any numbers of layers in its stages.

    A micro-batch that is in flight in a stage is also in flight in all earlier stages. So moving a
    layer to a later stage of the same pipeline rank never takes more memory.
    """

    def __init__(
        self,
        members: Sequence[RankCost],
        rank: int,
        size: int,
        schedule: str,
        stages: int,
        microbatches: int,
        min_layers: int,
    ) -> None:
        self._members, self._stages, self._min_layers = set(members), stages, min_layers
        self._first, self._last = rank == 0, rank == size - 1
        self.least = stages * min_layers
        self._buffers = microbatches * (2 * stages - self._first - self._last)
        self._in_flight = set(
            _in_flight(passes(schedule, rank, size, stages, microbatches), stages)
        )
        # The ranks of a stage wait for each other, so the slowest sets the time of each part.
        self._layer_seconds = max(cost.layer.seconds for cost in members)
        self._end_seconds = [0.0] * stages
        self._end_seconds[0] += self._first * max(cost.embedding.seconds for cost in members)
        self._end_seconds[-1] += self._last * max(cost.head.seconds for cost in members)

    def seconds(self, layers: int) -> float:
        return sum(self._end_seconds) + layers * self._layer_seconds

    def stage_seconds(self, stage: int, layers: int) -> float:
        return self._end_seconds[stage] + layers * self._layer_seconds

    def memory(self, counts: Sequence[int]) -> tuple[int, float]:
        """The peak and the free bytes of the member with the least to spare."""
        each = [(self._peak_bytes(cost, counts), cost.free_bytes) for cost in self._members]
        return min(each, key=lambda pair: (pair[1] - pair[0], -pair[0]))

    def leanest(self, layers: int, most_seconds: float = math.inf) -> list[int]:
        """Places as many of `layers` as it can, in the latest stages that stay within the time."""
        counts = [self._min_layers] * self._stages
        for stage in reversed(range(self._stages)):
            sizes = range(counts[stage] + 1, counts[stage] + layers - sum(counts) + 1)
            times = [self.stage_seconds(stage, size) for size in sizes]
            counts[stage] += bisect_right(times, most_seconds)
        return counts

    def fits(self, counts: Sequence[int]) -> bool:
        peak, free = self.memory(counts)
        return peak <= free

    def divide(self, layers: int) -> list[int]:
        """Divides layers that fit over the stages, such that the slowest stage is quickest."""
        even = [self._min_layers] * self._stages
        for _ in range(layers - self.least):
            times = [(self.stage_seconds(s, n + 1), n, -s) for s, n in enumerate(even)]
            even[times.index(min(times))] += 1
        if self.fits(even):
            return even
        limits = {self.stage_seconds(s, n) for s in range(self._stages) for n in range(layers + 1)}
        choices = (self.leanest(layers, limit) for limit in sorted(limits))
        return next(counts for counts in choices if sum(counts) == layers and self.fits(counts))

    def _peak_bytes(self, cost: RankCost, counts: Sequence[int]) -> int:
        parts = [(cost.layer, stage, count) for stage, count in enumerate(counts) if count]
        parts += [(cost.embedding, 0, 1)] * self._first + [(cost.head, -1, 1)] * self._last
        activations = max(
            sum(part.activation_bytes * count * held[stage] for part, stage, count in parts)
            for held in self._in_flight
        )
        state = sum(part.state_bytes * count for part, _, count in parts)
        working = max((part.working_bytes for part, _, _ in parts), default=0)
        update = sum(part.update_bytes * count for part, _, count in parts)
        buffers = self._buffers * cost.buffer_bytes
        return math.ceil(state + buffers + max(activations + working, update))


def _in_flight(order: Sequence[tuple[int, int]], stages: int) -> Iterator[tuple[int, ...]]:
    """Yields the number of micro-batches in flight in each stage, before each backward pass."""
    held = [0] * stages
    for stage, step in order:
        if step < 0:
            yield tuple(held)
        held[stage] += step


def _totals(layers: int, ranks: Sequence[_PipelineRank]) -> list[int]:
    """Each pipeline rank's number of layers.

    A rank's time and memory depend only on its own layers, and grow with their number. So giving
    each layer in turn to the rank that then finishes soonest, and still fits, is optimal.
    """

    def offers(index: int, rank: _PipelineRank) -> Iterator[tuple[float, int, int]]:
        for total in range(rank.least + 1, layers + 1):
            if not rank.fits(rank.leanest(total)):
                return
            yield rank.seconds(total), total, index

    totals = [rank.least for rank in ranks]
    for index, rank in enumerate(ranks):
        peak, free = rank.memory(rank.leanest(rank.least))
        if peak > free:
            raise DoesNotFitError(
                f"the model does not fit: pipeline rank {index} needs {peak:,} bytes with only "
                f"{rank.least} layers, and has {int(free):,}; {_CURE}"
            )
    soonest = heapq.merge(*(offers(index, rank) for index, rank in enumerate(ranks)))
    while sum(totals) < layers:
        if (offer := next(soonest, None)) is None:
            raise DoesNotFitError(_shortfall(layers, ranks, totals))
        totals[offer[-1]] += 1
    return totals


_CURE = "add ranks, shard the stages, recompute activations, or use smaller micro-batches"


def _shortfall(layers: int, ranks: Sequence[_PipelineRank], totals: Sequence[int]) -> str:
    reasons = []
    for index, (rank, total) in enumerate(zip(ranks, totals, strict=True)):
        peak, free = rank.memory(rank.leanest(total + 1))
        reasons.append(
            f"pipeline rank {index} needs {peak:,} bytes for {total + 1} layers, "
            f"and has {int(free):,}"
        )
    return (
        f"the model does not fit: there is room for {sum(totals)} of its {layers} layers "
        f"({'; '.join(reasons)}); {_CURE}"
    )
