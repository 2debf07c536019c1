"""torch.distributed's surface, and what is built on it, on a real GPU that the ranks share."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.harness import each_with, layout, needs_nvidia, on_devices, outcomes, run, with_nccl
from support.scenarios import (
    Suite,
    built_on_torch,
    llama,
    raises_within,
    reduce_until_it_raises,
    same,
    surface,
    tensor_kinds,
    values,
)
from support.scenarios.balancing import in_turn
from support.scenarios.balancing.drift import DRIFT
from support.scenarios.balancing.measuring import MEASURING
from support.scenarios.balancing.mesh import MESH
from support.scenarios.balancing.training import TRAINING

import hetccl
from hetccl.errors import CallTimeoutError

pytestmark = needs_nvidia

GPU = torch.device("cuda:0")


def gpus(domains):
    return on_devices(layout(domains), *["cuda:0"] * len(domains))


RANKS = {
    "ipc": gpus("ab"),
    "one-queue": each_with(gpus("ab"), {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
    "gpu-and-cpu": on_devices(layout("ab"), "cuda:0", "cpu"),
    "nccl-domains": with_nccl(gpus("aab")),
    "one-nccl-domain": with_nccl(gpus("aa")),
    "only-torchs-events": each_with(gpus("ab"), {"DOUBLES": "plain_torch"}),
}


@pytest.mark.parametrize("name", RANKS)
@pytest.mark.parametrize("cases", [tensor_kinds.every_kind, surface.every_call])
def test_every_call_and_kind_of_tensor(name, cases):
    run(cases, RANKS[name])


@pytest.mark.parametrize("name", ["ipc", "gpu-and-cpu"])
def test_groups_on_threads_and_streams(name):
    run(surface.groups_on_threads, RANKS[name], 3_000_001, timeout=20)


def overtaking_transfers(rank):
    Suite().ring(300_000)
    first, second = (values(rank, 300_000, salt=salt).cuda() for salt in (1, 2))
    post = dist.irecv if rank else dist.isend
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(3_000_000_000)
        late = post(first, 1 - rank, tag=1)
    post(second, 1 - rank, tag=2).wait()
    assert not late.is_completed()
    late.wait()
    same(first, values(0, 300_000, salt=1))
    same(second, values(0, 300_000, salt=2))


def test_a_transfer_does_not_wait_for_another_streams():
    run(overtaking_transfers, RANKS["ipc"])


@pytest.mark.parametrize("name", ["ipc", "gpu-and-cpu"])
def test_more_than_two_to_the_31_elements(name):
    run(tensor_kinds.past_two_to_the_31, RANKS[name])


@pytest.mark.parametrize("name", ["ipc", "nccl-domains", "one-nccl-domain"])
def test_what_torch_builds_on_collectives(name, tmp_path):
    run(built_on_torch.everything, RANKS[name], tmp_path, "inductor", limit=180)


@pytest.mark.parametrize("name", ["ipc", "one-queue", "gpu-and-cpu"])
def test_llama_in_each_mode_matches_a_single_process(name):
    run(llama.matches_one_process, RANKS[name], ("ddp", "fsdp", "tp", "pipeline"), limit=180)


def test_llama_in_each_mode_over_two_nccl_domains():
    modes = ("ddp", "fsdp", "hsdp", "tp", "pipeline")
    run(llama.matches_one_process, with_nccl(gpus("aabb")), modes, 6, limit=180)


def test_balancing():
    run(in_turn, gpus("abab"), TRAINING + MEASURING + DRIFT + MESH)


def as_nccl_is_started(launch):
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = 2
    launch.init("cpu:gloo,cuda:hetccl", device_id=GPU)
    assert hetccl.stats()["device"] == str(GPU)
    Suite().all_reduce(99)
    home = dist.new_group([0, 1], pg_options=options, device_id=GPU)
    if launch.rank < 2:
        backend = home._get_backend(GPU)
        assert isinstance(backend, dist.ProcessGroupNCCL)
        assert backend.options.config.max_ctas == 2
        assert not backend._is_initialized()
        Suite(home).everything(99)
        assert backend._is_initialized()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    later = dist.new_group()
    if launch.rank == 0:
        raises_within(9, CallTimeoutError, "waited 2 s", reduce_until_it_raises)
    dist.barrier(later)


def test_device_id_options_and_the_real_backend():
    ranks = with_nccl(each_with(layout("aab"), {"HETCCL_DEVICE": ""}))
    run(as_nccl_is_started, ranks, init=False)


def with_device_id(launch):
    launch.init(device_id=GPU)


def test_a_device_id_that_contradicts_the_setting():
    results, _ = outcomes(with_device_id, layout("ab"), init=False)
    assert all("device_id=cuda:0 contradicts HETCCL_DEVICE=cpu" in str(r.error) for r in results)
