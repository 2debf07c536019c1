"""MoE's low-latency kernels on the emulator, beside ranks that have none."""

import signal

import pytest
from support.doubles import fibers, needs_vendor
from support.doubles.nics import with_nics
from support.harness import layout, on_doubles, outcomes, run, running_late
from support.scenarios import expert_clients, graphed_models, halves

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not fibers.can_compile(), reason="needs g++ 12 or later"),
]


def job(devices="cuda:0 cpu", queues=64, **settings):
    ranks = on_doubles(layout("abc"[: len(devices.split())], **settings), devices)
    architectures = " ".join("gfx942" if "rocm" in each else "sm_90" for each in devices.split())
    return running_late(fibers.with_fused_kernels(ranks, architectures), queues)


@pytest.mark.parametrize(
    ("devices", "transport", "queues"),
    [
        ("cuda:0 cuda:1 cpu", "auto", 64),
        pytest.param("cuda:0 rocm:0 cpu", "tcp", 1, marks=needs_vendor("hip")),
        pytest.param("cuda:0 cuda:0 cpu", "rdma", 64, marks=pytest.mark.exhaustive),
    ],
)
def test_a_block_takes_several_slots_or_else_a_buffer(devices, transport, queues, tmp_path):
    ranks = job(devices, queues, transport=transport)
    run(
        halves.blocks_of_several_slots, with_nics(ranks, tmp_path) if transport == "rdma" else ranks
    )


def test_ranks_with_no_tokens_or_no_experts():
    run(halves.every_kind_of_batch, job("cuda:0 cuda:0 cpu", transport="tcp"))


def test_a_gpu_and_a_cpu_add_a_tokens_rows_in_the_same_order():
    first, *others = run(halves.sums_of_the_same_tokens, job("cuda:0 cuda:0 cpu"))
    assert others == [first] * 2


def test_a_caller_may_change_its_inputs_after_send_only():
    run(halves.inputs_change_after_send_only, job())


@pytest.mark.parametrize(
    "scenario",
    [
        halves.deferred_calls,
        halves.two_sends_wait_for_no_peer,
        halves.padding_left_undefined,
        halves.deep_ep_layer_is_replayed,
        halves.an_expert_overflows,
        halves.the_caller_edits_the_counts,
        halves.load_is_reset_beside_a_dispatch,
        halves.first_calls_in_a_capture,
        halves.a_buffers_bad_arguments_and_repeated_hook,
        halves.a_launch_behind_torchs_back,
        graphed_models.moe_layer_is_replayed,
    ],
    ids=lambda scenario: scenario.__name__,
)
def test_a_gpu_beside_a_cpu(scenario):
    run(scenario, job())


@needs_vendor("hip")
def test_the_buffer_takes_vllms_calls_in_both_fp8_formats():
    run(expert_clients.like_vllm, job("cuda:0 rocm:0"), init=False)


def test_a_peer_is_killed_in_mid_replay():
    results, codes = outcomes(halves.a_peer_stops_in_mid_replay, job(), signal.SIGKILL)
    assert (results, codes) == (["raised", None], [0, -signal.SIGKILL])
