"""On a real GPU: NCCL's connections and its abort, a proxy without the GIL, and hidden peers."""

import ctypes

import pytest
from support.doubles.nics import with_nics
from support.harness import each_with, layout, needs_nvidia, on_devices, run, with_nccl
from support.scenarios import blocked_libraries, rdma_scenarios

pytestmark = needs_nvidia


def gpus(domains, **settings):
    ranks = on_devices(layout(domains, **settings), *["cuda:0"] * len(domains))
    return each_with(ranks, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})


def test_nccl_makes_no_connection_behind_a_wait_for_another_domain():
    ranks = with_nccl(gpus("aaaabbbb"))
    run(blocked_libraries.first_uses_return_at_once, ranks, [3, 200_003], limit=120)


# An all-reduce blocks once the driver's queue is full, and a first all-to-all while it connects.
@pytest.mark.parametrize("verb", ["all_reduce", "all_to_all"])
def test_a_thread_that_is_blocked_in_nccl_survives_the_abort(verb):
    run(blocked_libraries.times_out_inside_the_library, with_nccl(gpus("aa")), verb, limit=90)


def synchronize_with_the_gil():
    assert ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize() == 0


def test_a_proxy_thread_does_not_deadlock_a_program_that_keeps_the_gil(tmp_path):
    ranks = on_devices(layout("ab", transport="rdma", ib_route="peer-memory"), "cuda:0", "cpu")
    ranks = with_nics(ranks, tmp_path, peer_memory=[True, False])
    scenario = rdma_scenarios.synchronizes_with_the_gil
    details, _ = run(scenario, ranks, synchronize_with_the_gil, timeout=20, limit=60)
    assert details.startswith("peer memory")


def posing_as_another_gpu(launch):
    from hetccl.backends.cuda import CudaBackend

    CudaBackend._identity = lambda backend, index: f"GPU-{launch.rank}"
    return rdma_scenarios.with_warnings(launch)


def test_ipc_is_tried_between_gpus_that_cannot_see_each_other():
    for _, stats, warnings in run(posing_as_another_gpu, gpus("ab"), init=False):
        assert (set(stats["links"].values()), warnings) == ({"ipc"}, [])
