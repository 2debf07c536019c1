"""CUDA graphs on a real GPU.

Ranks that share the card take a time slice of about 2 ms for each wait in a graph. So their long
runs are left to `-m exhaustive`.
"""

import signal

import pytest
from support.doubles.nics import with_nics
from support.harness import each_with, layout, needs_nvidia, on_devices, outcomes, run, with_nccl
from support.scenarios import graphed_models, graphs, halves

pytestmark = needs_nvidia

SMALL = {"HETCCL_HOST_MEMORY": "16M", "HETCCL_DEVICE_MEMORY": "16M"}
JOBS = {
    "ipc": ("ab", "cuda:0 cuda:0", "ipc"),
    "shm": ("ab", "cuda:0 cpu", "shm"),
    "tcp": ("ab", "cuda:0 cpu", "tcp"),
    "rdma": ("ab", "cuda:0 cpu", "rdma"),
    "nccl": ("aabb", "cuda:0 " * 4, "auto"),
}
with_queues = pytest.mark.parametrize("queues", ["8", "1"], ids=["eight-queues", "one-queue"])


def job(name, queues="8", folder=None):
    domains, devices, transport = JOBS[name]
    ranks = on_devices(layout(domains, transport=transport), *devices.split())
    ranks = each_with(with_nccl(ranks), {**SMALL, "CUDA_DEVICE_MAX_CONNECTIONS": queues})
    return with_nics(ranks, folder) if name == "rdma" else ranks


@with_queues
@pytest.mark.parametrize("name", JOBS)
def test_every_call_is_replayed_among_eager_ones(name, queues, tmp_path):
    counts = (5, 20_003) if name == "nccl" else (5, 1_000_003)
    run(graphs.every_call_is_replayed, job(name, queues, tmp_path), counts, 3)


@with_queues
@pytest.mark.parametrize(
    ("name", "replays"),
    [
        *[(name, 10_000) for name in ("shm", "tcp", "rdma")],
        *[(name, 50) for name in ("ipc", "nccl")],
        *[pytest.param(name, 10_000, marks=pytest.mark.exhaustive) for name in ("ipc", "nccl")],
    ],
)
def test_many_replays(name, replays, queues, tmp_path):
    run(graphs.many_replays, job(name, queues, tmp_path), replays, limit=500)


def order_transfers_refusals_and_the_end(rank):
    graphs.refusals(rank)
    graphs.edges(rank)
    graphs.captured_again(rank)
    graphs.three_groups_in_one_graph(rank, 3_000_001)
    graphs.a_replayed_receive_beside_an_eager_transfer(rank, 1_000_001)
    graphs.replays_on_several_streams(rank)
    graphs.captured_transfers(rank, 3_000_001)
    graphs.replays_around_the_groups_end(rank)


@with_queues
@pytest.mark.parametrize("name", ["shm", "ipc"])
def test_order_transfers_refusals_and_the_end(name, queues):
    run(order_transfers_refusals_and_the_end, job(name, queues))


@pytest.mark.parametrize("kind", ["all_reduce", "send"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_peer_stops_in_mid_replay(kind, how):
    results, codes = outcomes(graphs.a_peer_stops_in_mid_replay, job("shm"), kind, how)
    assert (results, codes) == (["raised", None], [0, -signal.SIGKILL])


def test_a_peer_makes_another_call():
    run(graphs.a_peer_makes_another_call, job("ipc"))


@pytest.mark.parametrize("kind", ["all_reduce", "send"])
def test_a_launch_that_torch_does_not_see_fails_the_group(kind):
    run(graphs.a_launch_behind_torchs_back, job("shm"), kind)


@pytest.mark.parametrize(("name", "compiles"), [("ipc", False), ("shm", False), ("shm", True)])
def test_a_tensor_parallel_llama_decodes(name, compiles):
    run(graphed_models.llama_decodes, job(name), compiles, timeout=150, limit=160)


@pytest.mark.parametrize("name", ["ipc", "shm"])
def test_a_whole_ddp_step_is_captured(name):
    run(graphed_models.ddp_step_is_captured, job(name))


@pytest.mark.parametrize("name", ["ipc", "shm"])
def test_an_moe_layer_is_replayed_with_changing_routing(name):
    run(graphed_models.moe_layer_is_replayed, job(name))


def moe_in_halves(rank):
    halves.inputs_change_after_send_only(rank)
    halves.deferred_calls(rank)
    halves.padding_left_undefined(rank)
    halves.deep_ep_layer_is_replayed(rank)
    halves.the_caller_edits_the_counts(rank)
    halves.load_is_reset_beside_a_dispatch(rank)
    halves.first_calls_in_a_capture(rank)
    halves.a_buffers_bad_arguments_and_repeated_hook(rank)
    halves.an_expert_overflows(rank)
    halves.a_launch_behind_torchs_back(rank)


@pytest.mark.parametrize(("name", "queues"), [("shm", "8"), ("ipc", "1"), ("rdma", "8")])
def test_moes_kernels_work_in_the_slots(name, queues, tmp_path):
    run(moe_in_halves, job(name, queues, tmp_path), limit=200)


def test_an_moe_block_takes_several_slots_or_else_a_buffer():
    run(halves.blocks_of_several_slots, on_devices(layout("abc"), "cuda:0", "cuda:0", "cpu"))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_peer_stops_in_an_moe_layers_replay(how):
    results, codes = outcomes(halves.a_peer_stops_in_mid_replay, job("shm"), how)
    assert (results, codes) == (["raised", None], [0, -signal.SIGKILL])
