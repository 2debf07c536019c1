"""kv.Endpoint on a real GPU: its kernel, its stream, and a cache that another process maps."""

from support.doubles.nics import with_nics
from support.harness import layout, needs_nvidia, on_devices, run
from support.scenarios import paged

pytestmark = needs_nvidia


def test_two_gpu_endpoints_of_one_host_stage_nothing(tmp_path):
    ranks = on_devices(layout("ab"), "cuda:0", "cuda:0")
    run(paged.on_two_devices_of_one_host, ranks, tmp_path, init=False)


def test_two_gpu_endpoints_stage_nothing_over_rdma(tmp_path):
    ranks = on_devices(layout("ab", transport="rdma", require_direct="1"), "cuda:0", "cuda:0")
    ranks = with_nics(ranks, tmp_path)
    for (stats,) in run(paged.fetch_between, ranks, paged.UNLIKE[:1], init=False):
        assert ([*stats["links"].values()], stats["host_staged_bytes"]) == (["rdma"], 0)


def test_a_gpu_endpoint_sends_to_one_on_the_cpu():
    ranks = on_devices(layout("ab"), "cuda:0", "cpu")
    (stats,), _ = run(paged.fetch_between, ranks, paged.UNLIKE[2:3], init=False)
    assert stats["host_staged_bytes"] == stats["bytes_sent"] > 0


def test_two_gpu_endpoints_share_a_process():
    run(paged.within_one_process, on_devices(layout("a"), "cuda:0"), init=False)
