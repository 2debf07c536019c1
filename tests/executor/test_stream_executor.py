"""The device executor's logic, against the CUDA driver's double."""

from unittest import mock

import pytest
import torch
from support import scenarios
from support.harness import (
    SMALL_BUFFERS,
    at_both_paces,
    each_with,
    layout,
    on_doubles,
    outcomes,
    run,
    running_late,
)


@pytest.mark.parametrize(
    ("domains", "devices", "transport", "staged"),
    [
        pytest.param("ab", "cuda:0 cuda:0", "auto", False, marks=pytest.mark.exhaustive),
        pytest.param("aab", "cuda:0 cuda:0 cuda:0", "auto", False, marks=pytest.mark.slow),
        pytest.param("abc", "cuda:0 cuda:0 cuda:0", "tcp", True, marks=pytest.mark.exhaustive),
        pytest.param("ab", "cuda:0 cuda:0", "tcp", True, marks=pytest.mark.slow),
        ("abb", "cuda:0 cpu cpu", "auto", True),
    ],
)
@at_both_paces
def test_every_collective(domains, devices, transport, staged, pace):
    ranks = on_doubles(layout(domains, transport=transport), devices)
    counts = (0, 1, 37, 40_003)
    ranks = pace(each_with(ranks, SMALL_BUFFERS))
    results = run(scenarios.every_collective, ranks, counts, scenarios.REDUCIBLE)
    scenarios.assert_bit_identical(results)
    assert (results[0][1]["host_staged_bytes"] > 0) == staged


def test_a_collective_is_driven_from_the_host_while_a_receive_is_outstanding():
    ranks = each_with(on_doubles(layout("ab"), "cuda:0 cuda:0"), SMALL_BUFFERS)
    run(scenarios.receive_across_a_collective, running_late(ranks, queues=1), 200_000, timeout=10)


def test_staging_can_be_refused():
    results, _ = outcomes(print, on_doubles(layout("ab", require_direct="1"), "cuda:0 cpu"))
    for raised in results:
        assert isinstance(raised.error, ValueError)
        assert "HETCCL_REQUIRE_DIRECT=1, but rank 0" in str(raised.error)
        assert "over shm" in str(raised.error)


def all_by_the_library(rank, through_torch):
    from support.doubles.library import ProcessGroupNCCL

    suite = scenarios.Suite()
    suite.all_reduce(1)
    with mock.patch.object(
        ProcessGroupNCCL, "allreduce", autospec=True, side_effect=ProcessGroupNCCL.allreduce
    ) as wrapper:
        suite.everything(1001)
    assert wrapper.called == through_torch
    scenarios.library_ended_by_the_user(torch.device("cpu"))


@pytest.mark.parametrize("non_blocking", ["0", "1"])
@at_both_paces
def test_the_core_calls_the_library_unless_that_may_not_block(non_blocking, pace):
    ranks = pace(on_doubles(layout("aa"), "cuda:0 cuda:1"))
    ranks = each_with(ranks, {"TORCH_NCCL_USE_COMM_NONBLOCKING": non_blocking})
    run(all_by_the_library, ranks, non_blocking == "1")
