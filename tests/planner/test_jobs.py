"""The plans between libraries and on rails, run by jobs on the doubles."""

import pytest
from support import scenarios
from support.doubles import needs_vendor
from support.doubles.nics import with_nics
from support.harness import SMALL_BUFFERS, at_both_paces, each_with, layout, on_doubles, run
from support.scenarios import plans

pytestmark = [pytest.mark.slow, needs_vendor("hip"), needs_vendor("torch_npu")]


@at_both_paces
def test_whole_sections_and_one_crossing_between_two_vendors(pace):
    ranks = on_doubles(layout("aaabb"), "cuda:0 cuda:1 cuda:2 rocm:3 rocm:4")
    results = run(plans.between_two_libraries, each_with(pace(ranks), SMALL_BUFFERS), 6000)
    scenarios.assert_bit_identical(results)


@pytest.mark.parametrize(
    ("domains", "devices"),
    [("aabbc", "cuda:0 cuda:1 ascend:2 ascend:3 cpu"), ("abc", "rocm:0 ascend:1 cpu")],
)
def test_short_sums_cross_once_and_agree_between_vendors(domains, devices):
    scenarios.assert_bit_identical(run(plans.short_sums, on_doubles(layout(domains), devices)))


@pytest.mark.exhaustive
def test_two_vendors_in_racks(tmp_path):
    devices = (f"{'cuda' if rank < 8 else 'rocm'}:{rank % 8}" for rank in range(16))
    ranks = on_doubles(layout("a" * 8 + "b" * 8), " ".join(devices))
    ranks = with_nics(each_with(ranks, SMALL_BUFFERS), tmp_path, rails=2)
    plans.assert_on_rails(run(plans.on_hosts_of, ranks, 2, plans.in_racks, init=False, limit=240))


@pytest.mark.parametrize(
    ("domains", "vendors", "reduce"),
    [
        ("aaaabbbb", None, "auto"),
        pytest.param("aaaaaaaabbbb", ("cuda", "rocm"), "auto", marks=pytest.mark.exhaustive),
        ("aaaabbbb", ("cuda", "rocm"), "border"),
    ],
)
def test_four_rails_that_nothing_joins(domains, vendors, reduce, tmp_path):
    ranks = layout(domains, reduce=reduce)
    if vendors:
        devices = (f"{vendors[name == 'b']}:{rank % 8}" for rank, name in enumerate(domains))
        ranks = on_doubles(ranks, " ".join(devices))
    ranks = with_nics(each_with(ranks, SMALL_BUFFERS), tmp_path, rails=4)
    results = run(
        plans.on_hosts_of, ranks, 4, plans.every_collective_on_rails, (3, 10_002), init=False
    )
    plans.assert_on_rails(results)
    assert (results[0][1]["border_reductions"] > 0) == (reduce == "border")
