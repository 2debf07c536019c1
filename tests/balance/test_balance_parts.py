"""The parts of hetccl.balance that need no job."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scenarios import values

from hetccl.balance import Speed
from hetccl.balance import fingerprint as fingerprinting
from hetccl.balance.mesh import arrange
from hetccl.balance.schedule import Schedule, shuffled
from hetccl.balance.speed import fit
from hetccl.balance.split import Cost, shares

quickly = settings(max_examples=50, deadline=None, derandomize=True, database=None)
cost_lists = st.lists(
    st.builds(Cost, st.integers(0, 30), st.integers(1, 9), st.integers(1, 4)),
    min_size=1,
    max_size=3,
)


@quickly
@given(cost_lists, st.integers(1, 3), st.data())
def test_no_split_within_the_caps_finishes_sooner(costs, passes, data):
    total = data.draw(st.integers(1, passes * sum(cost.cap for cost in costs)))

    def seconds(split):
        pairs = zip(costs, split, strict=True)
        return max(
            passes * cost.fixed + max(share, passes) * cost.per_sample for cost, share in pairs
        )

    within_caps = itertools.product(*(range(passes * cost.cap + 1) for cost in costs))
    possible = [split for split in within_caps if sum(split) == total]
    chosen = tuple(shares(total, passes, costs))
    assert chosen in possible
    assert seconds(chosen) == min(map(seconds, possible))


@quickly
@given(cost_lists, st.integers(1, 3), st.integers(0, 60), st.data())
def test_each_step_takes_its_global_batch_once_in_equally_many_passes(costs, passes, samples, data):
    size = data.draw(st.integers(passes, passes * sum(cost.cap for cost in costs)))
    order = shuffled(samples, size, passes).tolist()
    assert sorted(order) == list(range(samples))
    taken, shapes = [[] for _ in range(0, samples, size)], set()
    for replica, cost in enumerate(costs):
        schedule = Schedule(samples, size, passes, costs, replica)
        batches = list(schedule.micro_batches(order))
        assert len(batches) == schedule.passes
        assert all(1 <= len(batch) <= cost.cap for batch in batches)
        shapes.add(tuple((step.total, len(step.sizes)) for step in schedule))
        for step, rows in zip(schedule, taken, strict=True):
            for counted in step.sizes:
                batch = batches.pop(0)
                assert len(batch) == max(counted, 1)
                rows += batch[:counted]
    assert taken == [order[start : start + size] for start in range(0, samples, size)]
    (shape,) = shapes
    assert [total for total, _ in shape] == [len(rows) for rows in taken]


def test_noise_never_gives_a_negative_time():
    assert fit({2: 1.0, 8: 0.5}) == Speed(16)
    assert fit({2: 0.25, 8: 4.0}) == Speed(2)
    assert fit({4: 2.0}) == Speed(2)


def test_a_mesh_of_16_8_and_8_ranks():
    domains = {"a": [*range(8), *range(16, 24)], "b": range(8, 16), "c": range(24, 32)}
    ranks = arrange(domains, {"shard": -1, "tp": 2})
    assert torch.equal(ranks, torch.arange(32, dtype=torch.int).view(4, 4, 2))


@pytest.mark.parametrize(
    ("counts", "inside", "warns"),
    [((3, 2), {"shard": -1}, True), ((6, 4), {"shard": -1, "tp": 2}, True),
     ((6, 4), {"shard": -1}, False), ((3, 2), {"shard": 1}, False)],
)  # fmt: skip
def test_a_mesh_warns_if_the_size_left_to_it_comes_to_1(counts, inside, warns, caplog):
    arrange({"a": range(counts[0]), "b": range(counts[0], sum(counts))}, inside)
    assert ("gives 'shard' a size of 1" in caplog.text) == warns
    assert (f"{{'a': {counts[0]}, 'b': {counts[1]}}}" in caplog.text) == warns


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int8, torch.complex64, torch.float8_e4m3fn]
)
def test_a_fingerprint_follows_the_bits_and_their_places(dtype):
    count = 9 * 2**14 + 3
    base = values(0, count).mul(20).to(dtype)
    variants = [base, base[:-1], base[:0]]
    for place in (0, 2**14, count - 1):
        flipped, swapped = base.clone(), base.clone()
        flipped.view(torch.uint8)[(place + 1) * dtype.itemsize - 1] ^= 0x80
        swapped[place], swapped[2**15] = base[2**15], base[place]
        variants += [flipped, swapped]
    assert len(set(fingerprinting.fingerprints(variants))) == len(variants)

    transposed, strided, single = base[:12].view(3, 4).T, base[1::2], base[5::count]
    dense = [transposed.contiguous(), strided.clone(), base[5].clone()]
    assert fingerprinting.fingerprints([transposed, strided, single]) == (
        fingerprinting.fingerprints(dense)
    )


@pytest.mark.parametrize(
    "kernel",
    [
        mock.Mock(side_effect=NotImplementedError("no such kernel")),
        lambda tensor, dim: torch.sum(tensor.double(), dim).long(),
    ],
    ids=["missing", "floating"],
)
def test_a_device_without_exact_integer_sums_is_not_trusted(kernel):
    adds_exactly = fingerprinting.adds_exactly.__wrapped__
    assert adds_exactly(torch.device("cpu"))
    with mock.patch.object(torch.Tensor, "sum", kernel):
        assert not adds_exactly(torch.device("cpu"))
