"""The kernels of stage.cu in whole jobs. The doubles run their real source on the host."""

import signal

import pytest
from support.doubles import launches, needs_vendor, nvrtc
from support.harness import each_with, layout, on_doubles, outcomes, run, running_late
from support.scenarios import Suite, many_peers

pytestmark = [nvrtc.needs_compiler, pytest.mark.slow]


def among_cpus(vendor):
    ranks = each_with(layout(many_peers.DOMAINS), {"HETCCL_HOST_MEMORY": "4M"})
    return on_doubles(ranks, f"{vendor}:0" + " cpu" * (len(ranks) - 1))


def batches_and_their_launches(rank):
    digest = many_peers.every_kind_of_batch(rank, (1, 20_003))
    launches.counts.clear()
    Suite().all_gather(3)
    return digest, dict(launches.counts)


@pytest.mark.parametrize("vendor", ["cuda", pytest.param("rocm", marks=needs_vendor("hip"))])
def test_a_short_call_with_many_peers_takes_one_launch(vendor):
    results = run(batches_and_their_launches, running_late(among_cpus(vendor)))
    digests, (launched, *_) = zip(*results, strict=True)
    assert len(set(digests)) == 1
    assert launched == {"hetccl_steps": 2}


def test_a_death_ends_the_kernels_wait():
    results, codes = outcomes(many_peers.a_peer_dies_during_the_wait, among_cpus("cuda"))
    assert results == ["raised", None] + ["raised"] * 5, results
    assert codes == [0, -signal.SIGKILL] + [0] * 5
