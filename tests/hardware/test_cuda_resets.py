"""Connections that are reset while a real GPU's streams wait for them."""

import pytest
from support.harness import each_with, layout, needs_nvidia, on_devices, run
from support.scenarios import graphs, resets

pytestmark = needs_nvidia


def job(devices, queues):
    ranks = on_devices(layout("ab", transport="tcp", host_memory="64M"), *devices.split())
    return each_with(ranks, {"CUDA_DEVICE_MAX_CONNECTIONS": queues})


@pytest.mark.parametrize(("devices", "queues"), [("cuda:0 cuda:0", "8"), ("cuda:0 cpu", "1")])
def test_no_call_fails(devices, queues):
    results = run(resets.calls_among_resets, job(devices, queues), 20, (3, 20_003, 1_000_003))
    assert len({tuple(digests) for digests, _ in results}) == 1


def replays_among_resets(rank):
    with resets.breaking_connections(rank) as broken:
        graphs.many_replays(rank, 10_000)
    assert any(broken)


def test_no_replay_fails():
    run(replays_among_resets, job("cuda:0 cpu", "8"))
