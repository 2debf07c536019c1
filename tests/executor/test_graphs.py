"""CUDA graphs, on the doubles. tests/hardware/test_cuda_graphs.py has the same on a GPU."""

import signal

import pytest
import torch.distributed as dist
from support.doubles import needs_vendor, nvrtc
from support.doubles.memory import Memory
from support.doubles.nics import with_nics
from support.harness import (
    SMALL_BUFFERS,
    each_with,
    layout,
    on_doubles,
    outcomes,
    run,
    running_late,
)
from support.scenarios import graphed_models, graphs

pytestmark = nvrtc.needs_compiler
slow = pytest.mark.slow


def late(domains="ab", devices="cuda:0 cpu", queues=64, **settings):
    ranks = each_with(on_doubles(layout(domains, **settings), devices), SMALL_BUFFERS)
    return running_late(ranks, queues)


@pytest.mark.parametrize(
    ("domains", "devices", "transport", "queues"),
    [
        pytest.param("ab", "cuda:0 cpu", "shm", 1, marks=slow),
        pytest.param("ab", "cuda:0 cuda:1", "ipc", 64, marks=slow),
        pytest.param("ab", "cuda:0 rocm:0", "tcp", 1, marks=[slow, needs_vendor("hip")]),
        pytest.param("aab", "cuda:0 cuda:1 cuda:2", "rdma", 64, marks=slow),
    ],
)
def test_every_call_is_replayed_among_eager_ones(domains, devices, transport, queues, tmp_path):
    ranks = late(domains, devices, queues, transport=transport)
    ranks = with_nics(ranks, tmp_path) if transport == "rdma" else ranks
    run(graphs.every_call_is_replayed, ranks, (9_003,), 3)


def test_replays_are_counted_and_the_host_may_run_ahead():
    run(graphs.many_replays, late(), 40, 300)


def on_several_streams(rank, can_wait):
    if not (rank or can_wait):
        dist.group.WORLD.communicator.backend.can_wait = lambda first, last: False
        del Memory.wait
    graphs.replays_on_several_streams(rank)


@pytest.mark.parametrize("can_wait", [True, pytest.param(False, marks=slow)])
def test_replays_keep_their_order_on_several_streams(can_wait):
    run(on_several_streams, late(), can_wait, timeout=3, limit=15)


def test_the_edges_of_a_graph():
    run(graphs.edges, late(), timeout=3)


@pytest.mark.parametrize("peer", ["cpu", pytest.param("cuda:1", marks=slow)])
def test_captured_transfers_match_by_tag(peer):
    run(graphs.captured_transfers, late(devices=f"cuda:0 {peer}"), 70_001)


def test_what_cannot_be_captured_says_why():
    run(graphs.refusals, late())


@slow
def test_a_graph_keeps_its_lease_and_no_longer():
    run(graphs.a_graph_keeps_its_lease_and_no_longer, late(), 100_000)


@slow
def test_a_group_that_captured_on_a_small_lease_keeps_to_it():
    run(graphs.captured_on_a_small_lease, late(), 100_000)


@slow
@pytest.mark.parametrize("kind", ["all_reduce", "send"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_peer_stops_in_mid_replay(kind, how):
    results, codes = outcomes(graphs.a_peer_stops_in_mid_replay, late(), kind, how)
    assert (results, codes) == (["raised", None], [0, -signal.SIGKILL])


@slow
def test_a_peer_makes_another_call():
    run(graphs.a_peer_makes_another_call, late())


@slow
@pytest.mark.parametrize("kind", ["all_reduce", "send"])
def test_a_launch_that_torch_does_not_see_fails_the_group(kind):
    run(graphs.a_launch_behind_torchs_back, late(), kind)


def test_a_group_ends_after_its_replays_and_then_refuses_them():
    run(graphs.replays_around_the_groups_end, late())


@slow
def test_a_tensor_parallel_llama_decodes():
    run(graphed_models.llama_decodes, late(), False)


@slow
def test_an_moe_layer_is_replayed_with_changing_routing():
    run(graphed_models.moe_layer_is_replayed, late())


@slow
@pytest.mark.parametrize(
    ("scenario", "ranks", "arguments"),
    [
        (graphs.three_groups_in_one_graph, late(), [100_000]),
        (graphs.captured_again, late(), []),
        (graphs.a_strided_send_follows_an_async_call, late(), []),
        (graphs.a_replayed_receive_beside_an_eager_transfer, late(queues=1), [70_001]),
        (graphs.one_domain_refuses_cpu_tensors, late("aa", "cuda:0 cuda:1"), []),
    ],
    ids=lambda given: getattr(given, "__name__", ""),
)
def test_a_program_with_graphs(scenario, ranks, arguments):
    run(scenario, ranks, *arguments, timeout=10)
