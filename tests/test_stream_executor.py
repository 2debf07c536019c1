"""The device executor's logic, against the CUDA driver's double."""

import pytest
import scenarios
from harness import SMALL_BUFFERS, each_with, layout, on_doubles, outcomes, run


@pytest.mark.parametrize(
    ("domains", "devices", "transport", "staged"),
    [
        ("ab", "cuda:0 cuda:0", "auto", False),
        ("aab", "cuda:0 cuda:0 cuda:0", "auto", False),
        ("abc", "cuda:0 cuda:0 cuda:0", "tcp", True),
        ("abb", "cuda:0 cpu cpu", "auto", True),
    ],
)
def test_every_collective(domains, devices, transport, staged):
    ranks = on_doubles(layout(domains, transport=transport), devices)
    counts = (0, 1, 37, 40_003)
    ranks = each_with(ranks, SMALL_BUFFERS)
    results = run(scenarios.every_collective, ranks, counts, scenarios.REDUCIBLE)
    scenarios.assert_bit_identical(results)
    assert (results[0][1]["host_staged_bytes"] > 0) == staged


def test_a_collective_is_driven_from_the_host_while_a_receive_is_outstanding():
    ranks = each_with(on_doubles(layout("ab"), "cuda:0 cuda:0"), SMALL_BUFFERS)
    run(scenarios.receive_across_a_collective, ranks, 200_000)


def test_staging_can_be_refused():
    results, _ = outcomes(print, on_doubles(layout("ab", require_direct="1"), "cuda:0 cpu"))
    for raised in results:
        assert isinstance(raised.error, ValueError)
        assert "HETCCL_REQUIRE_DIRECT=1, but rank 0" in str(raised.error)
        assert "over shm" in str(raised.error)


def test_a_group_that_is_all_the_librarys_repeats_blocking_calls_by_the_shortcut():
    ranks = on_doubles(layout("aa"), "cuda:0 cuda:1")
    # The double's current device is always 0, and a rank on another needs the full path.
    assert run(scenarios.repeated_all_reduces, ranks) == [17, 0]
