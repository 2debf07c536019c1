"""The real source of hetccl.moe's kernels, run on the host as NVIDIA's and AMD's GPUs run it."""

import signal
import threading

import pytest
import torch
import torch.distributed as dist
from support.doubles import fibers, launches, needs_vendor
from support.harness import layout, on_doubles, outcomes, run, running_late
from support.scenarios import experts, fused_experts
from support.scenarios.rdma_scenarios import with_warnings

from hetccl.errors import HetcclError
from hetccl.moe import kernels

pytestmark = [
    pytest.mark.slow,
    needs_vendor("hip"),
    pytest.mark.skipif(not fibers.can_compile(), reason="needs g++ 12 or later"),
]

E4M3FN, E4M3FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def on_gpus(domains, architectures):
    vendors = ["rocm" if each.startswith("gfx") else "cuda" for each in architectures.split()]
    devices = " ".join(f"{vendor}:{rank + 1}" for rank, vendor in enumerate(vendors))
    return fibers.with_fused_kernels(on_doubles(layout(domains), devices), architectures)


# An H100 and a Radeon have 32 lanes and e4m3fn. An MI300 has 64 lanes and e4m3fnuz.
MIXED = on_gpus("abb", "sm_90 gfx1100 gfx942")


def test_the_row_operations_give_torchs_bits():
    assert run(fused_experts.rows_both_ways, MIXED) == [E4M3FN, E4M3FN, E4M3FNUZ]


@pytest.mark.exhaustive
def test_the_row_operations_of_an_mi350_with_its_64_lanes_and_e4m3fn():
    assert run(fused_experts.rows_both_ways, on_gpus("a", "gfx950")) == [E4M3FN]


def test_the_indices_are_torchs():
    run(fused_experts.placed_both_ways, MIXED)


def layers_and_their_kernels(rank):
    for mode in experts.MODES:
        with experts.made(mode=mode, alignment=4) as group:
            for kind in ("random", "idle rank", "nothing"):
                experts.matches_dense(group, kind)
        experts.in_fp8(rank, mode)
    experts.bad_input(rank, "low_latency", 1 << 40)
    return {name for name in launches.counts if not name.startswith("hetccl_")}


def test_a_layer_across_vendors_matches_a_dense_one_and_uses_every_kernel():
    moving = {"gather", "quantise", "dequantise", "convert", "sum"}
    indexing = {"keys", "by_expert", "send_tokens", "receive_tokens", "send_sums", "receive_sums"}
    assert run(layers_and_their_kernels, running_late(MIXED)) == [moving | indexing] * 3


def with_a_failing_compiler(rank, failing):
    compiler = type(dist.group.WORLD.communicator.backend.compiler())
    load = compiler.load

    def unless_it_fails(self, source, options):
        if failing in source:
            raise HetcclError("the compiler's log")
        return load(self, source, options)

    compiler.load = unless_it_fails
    for dtype in (torch.float32, torch.bfloat16):
        with experts.made(mode="low_latency", dtype=dtype) as group:
            experts.matches_dense(group, "random", dtype)
    return "by_expert" in launches.counts, "gather" in launches.counts


@pytest.mark.parametrize(("failing", "indexes"), [(b"KERNEL", False), (b"narrow(", True)])
def test_a_failure_to_compile_warns_once_and_leaves_the_work_to_torch(failing, indexes):
    ranks = on_gpus("ab", "sm_90 gfx942")
    for launched, _, warnings in run(
        with_warnings, ranks, with_a_failing_compiler, failing, init=False
    ):
        assert launched == (indexes, False)
        (warning,) = [each for each in warnings if "hetccl.moe" in each]
        assert "torch's slower kernels" in warning and "the compiler's log" in warning


def copied_on_a_new_thread(rank):
    rows = kernels.rows_for(dist.group.WORLD.communicator.backend)
    source, out = torch.rand(5, 128), torch.zeros(5, 128)
    (thread := threading.Thread(target=rows.copy, args=(source, out))).start()
    thread.join()
    return out.equal(source) and launches.counts["gather"] > 0


def test_a_thread_that_has_no_context_can_launch():
    assert run(copied_on_a_new_thread, on_gpus("a", "sm_90")) == [True]


def run_faulty(rank, body):
    source = f"""extern "C" __global__ void __launch_bounds__(THREADS) faulty(int *out) {{
        int thread = threadIdx.x; {body}; }}"""
    compiler, out = dist.group.WORLD.communicator.backend.compiler(), torch.zeros(128, dtype=int)
    module = compiler.load(source.encode(), kernels.options_for(torch.float32, E4M3FN, 64))
    module("faulty")(1, 128, [out.data_ptr()])
    return out.view(torch.int32)[:128].tolist()


def test_the_emulator_notices_a_missing_lane_and_a_missing_barrier():
    ranks = on_gpus("a", "gfx942")
    assert outcomes(run_faulty, ranks, "if (thread % 64 < 32) __ballot(1)")[1] == [-signal.SIGABRT]
    passing = "__shared__ int held[128]; held[thread] = thread; {}; out[thread] = held[thread ^ 1]"
    wanted = [[thread ^ 1 for thread in range(128)]]
    assert run(run_faulty, ranks, passing.format("__syncthreads()")) == wanted
    assert run(run_faulty, ranks, passing.format("")) != wanted
