"""The split of layers over stages, against a search of every split."""

import itertools
import math
import random

import pytest

from hetccl.planner.layer_split import (
    ONE_STAGE_SCHEDULES,
    SCHEDULES,
    DoesNotFitError,
    PartCost,
    RankCost,
    passes,
    split_layers,
)


def random_cost(rng):
    def part(scale):
        return PartCost(*(rng.randint(0, scale) for _ in range(5)))

    free = rng.choice([math.inf, rng.randint(40, 400), rng.randint(100, 250)])
    return RankCost(part(9), part(14), part(14), free, rng.randint(0, 1))


def every_split(layers, stages, least):
    for cuts in itertools.combinations_with_replacement(range(layers + 1), stages - 1):
        counts = [b - a for a, b in itertools.pairwise([0, *cuts, layers])]
        if min(counts) >= least:
            yield counts


def parts_of(cost, counts, stage):
    ends = [cost.embedding] * (stage == 0) + [cost.head] * (stage == len(counts) - 1)
    return [cost.layer] * counts[stage] + ends


def peak_bytes(cost, counts, rank, size, schedule, microbatches):
    """Walks through the rank's passes, and adds up what is held after each."""
    stages = range(rank, len(counts), size)
    parts = [parts_of(cost, counts, stage) for stage in stages]
    neighbours = sum((stage > 0) + (stage < len(counts) - 1) for stage in stages)
    state = held = peak = sum(part.state_bytes for own in parts for part in own)
    for stage, step in passes(schedule, rank, size, len(stages), microbatches):
        held += step * sum(part.activation_bytes for part in parts[stage])
        peak = max(peak, held)
    working = max((part.working_bytes for own in parts for part in own), default=0)
    updating = state + sum(part.update_bytes for own in parts for part in own)
    return max(peak + working, updating) + neighbours * microbatches * cost.buffer_bytes


def stage_seconds(costs, counts):
    def seconds(stage):
        by_member = [parts_of(cost, counts, stage) for cost in costs[stage % len(costs)]]
        return sum(max(part.seconds for part in same) for same in zip(*by_member, strict=True))

    return [seconds(stage) for stage in range(len(counts))]


def check_against_search(rng):
    """Returns what limited the split, so that the test can tell that it met every case."""
    schedule, size, least = rng.choice(SCHEDULES), rng.randint(1, 3), rng.randint(0, 1)
    each = 1 if schedule in ONE_STAGE_SCHEDULES else rng.randint(1, 6 // size if size > 1 else 3)
    layers, microbatches = least * size * each + rng.randint(1, 5), size * rng.randint(1, 3)
    costs = [[random_cost(rng) for _ in range(rng.randint(1, 2))] for _ in range(size)]
    options = {"schedule": schedule, "stages_per_rank": each, "min_layers": least}

    def memory(counts, rank):
        return [
            (peak_bytes(cost, counts, rank, size, schedule, microbatches), cost.free_bytes)
            for cost in costs[rank]
        ]

    def busiest(counts):
        return max(sum(stage_seconds(costs, counts)[rank::size]) for rank in range(size))

    def totals(counts):
        return [sum(counts[rank::size]) for rank in range(size)]

    splits = list(every_split(layers, size * each, least))
    fitting = [c for c in splits if all(p <= f for r in range(size) for p, f in memory(c, r))]
    if not fitting:
        with pytest.raises(DoesNotFitError):
            split_layers(layers, costs, microbatches, **options)
        return "no fit"
    split = split_layers(layers, costs, microbatches, **options)
    counts = list(split.counts)
    assert counts in fitting
    assert split.seconds == min(map(busiest, fitting))
    assert list(split.stage_seconds) == stage_seconds(costs, counts)
    rivals = [stage_seconds(costs, other) for other in fitting if totals(other) == totals(counts)]
    for rank in range(size):
        assert (split.peak_bytes[rank], split.free_bytes[rank]) in memory(counts, rank)
        assert max(split.stage_seconds[rank::size]) == min(max(s[rank::size]) for s in rivals)
    return "memory" if split.seconds > min(map(busiest, splits)) else "time"


def test_the_split_is_the_best_of_all_that_fit():
    limits = [check_against_search(random.Random(seed)) for seed in range(600)]
    assert min(map(limits.count, ("time", "memory", "no fit"))) >= 15


def test_a_slow_rank_gets_fewer_layers_and_the_head_counts():
    fast, slow = RankCost(PartCost(1.0)), RankCost(PartCost(3.0))
    assert split_layers(16, [fast, slow], 8).counts == (12, 4)
    heavy_head = RankCost(PartCost(3.0), head=PartCost(8.0))
    assert split_layers(16, [fast, heavy_head], 8).counts == (14, 2)


def test_early_stages_hold_more_micro_batches():
    cost = RankCost(PartCost(1.0, state_bytes=10, activation_bytes=10), free_bytes=120)
    assert split_layers(13, [cost] * 3, 8).counts == (3, 4, 6)
    with pytest.raises(DoesNotFitError, match=r"room for 3 of its 13.* 180 bytes for 2 .* has 120"):
        split_layers(13, [cost] * 3, 8, schedule="GPipe")


def test_layers_move_to_a_later_stage_when_only_that_fits():
    options = {"schedule": "Interleaved1F1B", "stages_per_rank": 2}
    layer = PartCost(1.0, activation_bytes=1)
    tight, idle = RankCost(layer, free_bytes=19), RankCost(PartCost(100.0))
    assert split_layers(10, [RankCost(layer), idle], 4, **options).counts == (4, 1, 4, 1)
    assert split_layers(10, [tight, idle], 4, **options).counts == (3, 1, 5, 1)


def test_the_printed_forms():
    costs = [RankCost(PartCost(0.001, 2**20), free_bytes=2**30), RankCost(PartCost(0.003))]
    split = split_layers(4, costs, 4)
    assert [split.layers_of(stage) for stage in (0, 1)] == [range(3), range(3, 4)]
    assert str(split).splitlines() == [
        "pipeline rank 0: 3 of 4 layers, 3.0 ms a micro-batch, 3.0 of 1,024.0 MiB",
        "pipeline rank 1: 1 of 4 layers, 3.0 ms a micro-batch, 0.0 MiB",
        "Megatron: --pipeline-model-parallel-layout 'Et*3|tL'",
        "vLLM: VLLM_PP_LAYER_PARTITION=3,1",
    ]
    interleaved = split_layers(16, costs, 4, schedule="Interleaved1F1B", stages_per_rank=2)
    assert interleaved.megatron_layout() == "Et*6|t*2|t*6|t*2L"
    assert list(interleaved.stages_of(1)) == [1, 3]
    with pytest.raises(ValueError, match="vLLM runs one stage"):
        interleaved.vllm_partition()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": 1}, "1 layers do not make 2 stages"),
        ({"layers": 2.5}, "layers is 2.5"),
        ({"microbatches": 0}, "microbatches is 0"),
        ({"costs": []}, r"costs is \[\]"),
        ({"costs": [1.0, 3.0]}, "RankCosts"),
        ({"schedule": "1f2b"}, "give one of 1F1B"),
        ({"stages_per_rank": 2}, "Interleaved1F1B"),
        ({"schedule": "Interleaved1F1B", "microbatches": 5}, "multiple of the 2"),
        ({"costs": [RankCost(PartCost(1, 70), free_bytes=69)]}, "needs 70 bytes .* has 69"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"layers": 8, "costs": [RankCost(PartCost(1.0))] * 2, "microbatches": 4}
    with pytest.raises(ValueError, match=message):
        split_layers(**arguments | change)


@pytest.mark.parametrize("value", [-1, math.nan, "8GB"])
def test_bad_costs(value):
    with pytest.raises(ValueError, match="state_bytes is"):
        PartCost(1.0, value)
    with pytest.raises(ValueError, match="free_bytes is"):
        RankCost(PartCost(), free_bytes=value)
    with pytest.raises(ValueError, match="give a PartCost"):
        RankCost(value)
