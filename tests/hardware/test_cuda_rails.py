"""A real GPU's link loses its only rail, on the verbs double, and goes on over TCP."""

import ctypes

from support.doubles.nics import with_nics
from support.harness import each_with, layout, needs_nvidia, on_devices, run
from support.scenarios import rail_faults
from support.scenarios.rdma_scenarios import on_own_hosts

pytestmark = needs_nvidia


def synchronize_with_the_gil():
    assert ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize() == 0


def test_slots_on_the_card_go_over_tcp(tmp_path):
    """The GPU has one hardware queue, and its rank holds the GIL while it waits for that."""
    ranks = on_devices(layout("ab", ib_route="dma-buf"), "cuda:0", "cpu")
    ranks = with_nics(each_with(ranks, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}), tmp_path)
    scenario = rail_faults.device_memory_over_tcp, tmp_path, synchronize_with_the_gil, 0.1
    for seconds, _, warnings in run(on_own_hosts, ranks, *scenario, init=False, timeout=45):
        print(f"The first call without a rail took {seconds:.1f} s.", *warnings, sep="\n")
