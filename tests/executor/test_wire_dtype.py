"""HETCCL_WIRE_DTYPE=bf16."""

import pytest
import torch.distributed as dist
from support import scenarios
from support.harness import SMALL_BUFFERS, each_with, layout, on_doubles, outcomes, run


@pytest.mark.parametrize(
    "ranks",
    [
        layout("ab"),
        layout("aabc", transport="tcp"),
        pytest.param(layout("aabb", library="gloo"), marks=pytest.mark.slow),
        on_doubles(layout("aab"), "cuda:0 cuda:1 cpu"),
    ],
    ids=["shm", "tcp", "gloo", "doubles"],
)
def test_long_sums_take_half_the_bytes_and_all_ranks_get_the_same_bits(ranks):
    ranks = each_with(ranks, {**SMALL_BUFFERS, "HETCCL_WIRE_DTYPE": "bf16"})
    scenarios.assert_halved(run(scenarios.halved_on_the_wire, ranks, 120_007), 120_007)


def inside_one_domain(rank):
    scenarios.Suite(dist.new_group()).all_reduce(120_007)


def test_one_domain_loses_nothing():
    run(inside_one_domain, layout("aaa", wire_dtype="BFloat16"))


def test_ranks_must_agree_on_it():
    ranks = layout("ab")
    ranks[1]["HETCCL_WIRE_DTYPE"] = "bf16"
    for raised in outcomes(print, ranks)[0]:
        assert "HETCCL_WIRE_DTYPE is 'none' for rank 0" in str(raised.error)
