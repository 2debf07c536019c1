"""The order of hetccl's work on a device, against doubles that run late.

scripts/remove_synchronisations.py shows that these fail when a synchronisation is taken out.
"""

from datetime import timedelta

import pytest
import torch.distributed as dist
from support.doubles import needs_vendor, streams
from support.harness import SMALL_BUFFERS, each_with, layout, on_doubles, run, running_late
from support.scenarios import Suite, meet, reduce_until_it_raises, stream_order

from hetccl.errors import CallTimeoutError

slow, hip, npu = pytest.mark.slow, needs_vendor("hip"), needs_vendor("torch_npu")


def late(domains, devices, queues=64, **settings):
    ranks = on_doubles(layout(domains, **settings), devices)
    return running_late(each_with(ranks, SMALL_BUFFERS), queues)


def on_its_card(rank, *programs):
    streams.set_card(streams.own_card())
    for program in programs:
        program(rank)


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(late("ab", "cuda:1 cuda:2"), id="ipc"),
        pytest.param(late("aab", "cuda:1 cuda:2 cuda:3"), id="nccl-and-ipc", marks=slow),
        pytest.param(late("ab", "cuda:1 cuda:2", queues=1), id="one-queue", marks=slow),
        pytest.param(late("aa", "cuda:1 cuda:2"), id="nccl", marks=slow),
        pytest.param(late("ab", "cuda:1 cpu"), id="shm", marks=slow),
        pytest.param(late("ab", "cuda:1 cuda:2", transport="tcp"), id="tcp", marks=slow),
        pytest.param(late("aab", "rocm:1 rocm:2 rocm:3"), id="rccl-and-ipc", marks=[slow, hip]),
        pytest.param(late("aab", "ascend:1 ascend:2 cpu"), id="hccl-and-shm", marks=[slow, npu]),
    ],
)
def test_all_programs_in_one_job(ranks):
    run(on_its_card, ranks, *stream_order.ALL)


@slow
@npu
def test_hccl_runs_on_a_stream_of_its_own():
    run(on_its_card, late("aa", "ascend:1 ascend:2"), stream_order.async_calls, timeout=10)


def test_a_stand_in_outlives_a_wait_on_another_stream():
    program = stream_order.a_strided_call_waited_for_on_another_stream
    run(on_its_card, late("ab", "cuda:1 cuda:2"), program)


def able_to_abort(rank):
    dist.group.WORLD.communicator.backend.can_abort = True
    # A missing wait shows only if the caller outruns the call's last step, in about half the runs.
    for _ in range(8):
        stream_order.async_calls(rank)


@slow
@npu
def test_a_backend_with_only_torchs_events_that_can_abort():
    """As a plug-in's may. Its callers' streams follow a call, where Ascend's host waits for it."""
    run(on_its_card, late("ab", "ascend:1 ascend:2"), able_to_abort, timeout=10)


@pytest.mark.exhaustive
@pytest.mark.parametrize("program", stream_order.ALL, ids=lambda program: program.__name__)
@pytest.mark.parametrize("vendor", ["cuda", pytest.param("ascend", marks=npu)])
def test_one_program(vendor, program):
    """For the script, and to find which program fails."""
    run(on_its_card, late("ab", f"{vendor}:1 {vendor}:2"), program, timeout=10)


def with_an_absent_peer(rank):
    """Returns once the device is idle, which it is only if no counter wait or kernel is stuck."""
    Suite().all_reduce(1000)
    meet()
    if rank != 1:
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        with pytest.raises(CallTimeoutError, match="Missing: rank 1"):
            reduce_until_it_raises()
        streams.synchronize()
    meet("released")


@slow
@pytest.mark.parametrize("queues", [1, 8])
@pytest.mark.parametrize("vendor", ["cuda", pytest.param("rocm", marks=hip)])
def test_a_timeout_releases_counter_waits_and_library_kernels(vendor, queues):
    run(with_an_absent_peer, late("aab", f"{vendor}:0 {vendor}:1 {vendor}:2", queues), limit=40)
