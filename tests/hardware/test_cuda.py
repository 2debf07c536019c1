"""What needs a real GPU. One card is enough: the ranks share it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import scenarios
from support.doubles.nics import with_nics
from support.harness import each_with, layout, needs_nvidia, on_devices, outcomes, run, with_nccl
from support.scenarios import (
    Suite,
    faults,
    llama,
    plans,
    poison,
    raises_within,
    same,
    transport_suite,
    values,
)

import hetccl
from hetccl.errors import CallTimeoutError, PeerError

pytestmark = needs_nvidia

# Rings of a few MiB, so that tensors of a few MiB make many chunks.
SMALL = {"HETCCL_HOST_MEMORY": "16M", "HETCCL_DEVICE_MEMORY": "16M"}
LONG = 3_000_001


@pytest.fixture(params=["8", "1"], ids=["eight-queues", "one-queue"])
def gpus(request):
    def ranks(domains, devices=None, buffers=SMALL, **settings):
        placed = on_devices(layout(domains, **settings), *(devices or ["cuda:0"] * len(domains)))
        return each_with(placed, {**buffers, "CUDA_DEVICE_MAX_CONNECTIONS": request.param})

    return ranks


def every_collective(ranks, counts=(0, 1, 37, 700_001), dtypes=scenarios.REDUCIBLE):
    results = run(scenarios.every_collective, ranks, counts, dtypes)
    scenarios.assert_bit_identical(results)
    return [stats for _, stats in results]


@pytest.mark.parametrize("domains", ["ab", "aab"])
def test_cuda_domains_over_ipc(gpus, domains):
    for stats in every_collective(gpus(domains, require_direct="1")):
        assert set(stats["links"].values()) == {"ipc"}
        assert stats["host_staged_bytes"] == 0
        assert stats["cross_domain_bytes_sent"] > 0


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_cuda_domain_with_a_cpu_domain(gpus, transport):
    on_gpu, *on_cpu = every_collective(gpus("abb", ["cuda:0", "cpu", "cpu"], transport=transport))
    assert on_gpu["links"] == {1: transport, 2: transport}
    assert on_gpu["host_staged_bytes"] > on_gpu["cross_domain_bytes_sent"] > 0
    assert [stats["host_staged_bytes"] for stats in on_cpu] == [0, 0]


@pytest.mark.parametrize("devices", ["cuda:0 cuda:0 cuda:0", "cuda:0 cpu cpu"])
def test_bf16_on_the_wire(gpus, devices):
    ranks = gpus("aab" if "cpu" not in devices else "abb", devices.split(), wire_dtype="bf16")
    scenarios.assert_halved(run(scenarios.halved_on_the_wire, ranks, 700_001), 700_001)


@pytest.mark.parametrize("wire", ["none", "bf16"])
def test_the_kernel_rounds_as_the_host_does(wire):
    ranks = each_with(layout("abc", wire_dtype=wire), SMALL)
    on_the_host, *_ = run(scenarios.sums_of_any_bits, ranks)
    for results in run(scenarios.sums_of_any_bits, on_devices(ranks, "cuda:0", "cuda:0", "cpu")):
        assert all(map(torch.equal, results, on_the_host))


def test_two_domains_of_two_nccl_ranks(gpus):
    dtypes = (torch.bfloat16, torch.int16, torch.int64)
    for stats in every_collective(with_nccl(gpus("aabb", reduce="border")), (1, 100_003), dtypes):
        assert [domain["library"] for domain in stats["domains"].values()] == ["nccl", "nccl"]
        assert stats["border_reductions"] > 0
        assert stats["host_staged_bytes"] == 0


def test_whole_sections_and_one_crossing_on_nccl():
    ranks = with_nccl(each_with(on_devices(layout("aabb"), *["cuda:0"] * 4), SMALL))
    scenarios.assert_bit_identical(run(plans.between_two_libraries, ranks, 100_000))


def test_short_sums_agree_between_nccl_and_a_cpu():
    ranks = with_nccl(on_devices(layout("aab"), "cuda:0", "cuda:0", "cpu"))
    scenarios.assert_bit_identical(run(plans.short_sums, ranks))


@pytest.mark.parametrize("devices", ["cuda:0 cuda:0 cuda:0", "cuda:0 cpu cuda:0"])
def test_rdma_from_real_dma_bufs_against_the_verbs_double(gpus, devices, tmp_path):
    ranks = with_nics(gpus("abc", devices.split(), transport="rdma", require_direct="1"), tmp_path)
    for stats in every_collective(ranks, dtypes=(torch.bfloat16, torch.int32)):
        assert set(stats["links"].values()) == {"rdma"}
        assert stats["host_staged_bytes"] == 0
        assert stats["cross_domain_bytes_sent"] > 0


def test_rdma_between_nccl_domains(gpus, tmp_path):
    ranks = with_nics(with_nccl(gpus("aabb", transport="rdma")), tmp_path)
    for stats in every_collective(ranks, (100_003,), (torch.bfloat16,)):
        assert "rdma" in stats["links"].values()
        assert stats["border_reductions"] == 0
        assert stats["host_staged_bytes"] == 0


def test_a_backend_with_only_torchs_events_beside_one_with_stream_waits(gpus):
    ranks = with_nccl(gpus("aab", reduce="border"))
    ranks[:2] = each_with(ranks[:2], {"DOUBLES": "plain_torch"})
    stats, *_ = every_collective(ranks, (1, 700_001), (torch.float16, torch.float64, torch.int16))
    assert stats["domains"]["a"]["library"] == "nccl"
    assert stats["border_reductions"] > 0


def late_inputs(rank):
    on_several_streams(rank)
    scenarios.crossed_transfers(rank, LONG)
    scenarios.receive_across_a_collective(rank, LONG)
    scenarios.freed_after_an_async_call(rank, LONG)
    scenarios.awkward_tensors(rank)


def test_stream_order_with_only_torchs_events(gpus):
    run(late_inputs, each_with(gpus("ab"), {"DOUBLES": "plain_torch"}))


def test_llama_with_only_torchs_events(gpus):
    ranks = gpus("ab", buffers={})
    ranks[0]["DOUBLES"] = "plain_torch"
    run(llama.matches_one_process, ranks, limit=180)


def where_the_card_is(rank):
    from cuda.bindings import driver

    _, named = driver.cuDeviceGetPCIBusId(16, driver.cuDeviceGet(0)[1])
    assert (
        dist.group.WORLD.communicator.backend.pci_address == named.split(b"\0")[0].decode().lower()
    )


def test_the_pci_address_is_the_drivers(gpus):
    run(where_the_card_is, gpus("a"))


def all_to_nccl(rank):
    suite = Suite()
    suite.reductions(1001, [torch.float32, torch.int32])
    suite.all_gather(1001)
    suite.all_to_all(1001)
    suite.broadcast(1001, 1)
    suite.reduce(1001, 1)
    suite.gather(1001, 1)
    suite.scatter(1001, 0)
    dist.barrier()
    tensor, graph = poison(1001), torch.cuda.CUDAGraph()
    dist.all_reduce(tensor)
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    for salt in range(3):
        tensor.copy_(values(rank, 1001, salt=salt))
        graph.replay()
        same(tensor, values(0, 1001, salt=salt) + values(1, 1001, salt=salt))
    # A repeated call takes the shortcut, here from a new stream each time.
    for salt in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)
            dist.all_reduce(late := values(rank, 1001, salt=salt).cuda() * 1)
            same(late, values(0, 1001, salt=salt) + values(1, 1001, salt=salt))
    assert hetccl.stats()["links"] == {}
    del graph
    suite.everything(1001)
    scenarios.awkward_tensors(rank)
    scenarios.library_ended_by_the_user(torch.device("cuda"))


def test_one_nccl_domain_hands_its_calls_to_nccl_and_can_be_captured(gpus):
    run(all_to_nccl, with_nccl(gpus("aa")))


def nccl_on_several_streams(rank):
    tensors = [values(rank, LONG, salt=salt).cuda() for salt in range(12)]
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for index, tensor in enumerate(tensors):
        with torch.cuda.stream(streams[index // 3 % 2]):
            torch.cuda._sleep(20_000_000 * (index % 3 == 1 + rank))
            dist.all_reduce(tensor, async_op=index == 8)
    torch.cuda.synchronize()
    for salt, tensor in enumerate(tensors):
        same(tensor, values(0, LONG, salt=salt) + values(1, LONG, salt=salt))
    if rank == 1:
        return time.sleep(8)
    dist.group.WORLD.set_timeout(timedelta(seconds=2))
    raises_within(7, CallTimeoutError, "Missing: rank 1", scenarios.reduce_until_it_raises)


def test_one_nccl_domain_keeps_the_order_of_calls_and_the_timeout(gpus):
    run(nccl_on_several_streams, with_nccl(gpus("aa")))


def not_blocking(rank):
    """Rank 1 makes its call only once rank 0 is back from both the call and its wait."""
    store = dist.distributed_c10d._get_default_store()
    side = torch.cuda.Stream()
    data = values(rank, LONG).cuda()
    tensor = data * 0
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    if rank == 1:
        store.wait(["returned"])
    with torch.cuda.stream(side):
        # The input is written late, on the caller's stream, and the result is read there.
        torch.cuda._sleep(100_000_000)
        tensor.copy_(data)
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        data.copy_(tensor)
        if rank == 0:
            assert not work.is_completed()
            store.set("returned", "")
        same(data, values(0, LONG) + values(1, LONG))


def on_several_streams(rank):
    """Blocking calls run on their callers' streams, and still take the group's slots in turn."""
    streams = [torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()]
    tensors = [values(rank, LONG, salt=salt).cuda() for salt in range(9)]
    torch.cuda.synchronize()
    for index, tensor in enumerate(tensors):
        with torch.cuda.stream(streams[index % 3]):
            torch.cuda._sleep(20_000_000 * (index % 3 == rank))
            dist.all_reduce(tensor, async_op=index % 4 == 1)
    torch.cuda.synchronize()
    for salt, tensor in enumerate(tensors):
        same(tensor, values(0, LONG, salt=salt) + values(1, LONG, salt=salt))


def from_a_new_thread(rank):
    """It has made no call of the driver's, and so has no context."""
    tensor = values(rank, 1001).cuda()
    dist.all_reduce(tensor.clone())
    with ThreadPoolExecutor() as pool:
        pool.submit(dist.all_reduce, tensor).result()
    same(tensor, values(0, 1001) + values(1, 1001))


def stream_ordering(rank):
    not_blocking(rank)
    late_inputs(rank)
    from_a_new_thread(rank)


def two_ranks_over(transport, gpus, folder):
    ranks = gpus("ab", transport=transport)
    return with_nics(ranks, folder) if transport == "rdma" else ranks


@pytest.mark.parametrize("transport", ["ipc", "tcp", "rdma"])
def test_stream_order_crossed_transfers_and_freed_tensors(gpus, transport, tmp_path):
    run(stream_ordering, two_ranks_over(transport, gpus, tmp_path))


def many_groups(rank):
    Suite().all_reduce(40_000_000)
    return scenarios.many_groups(rank, 32, 300_000)


def test_32_live_groups(gpus):
    for stats in run(many_groups, gpus("ab", buffers={})):
        assert 128 << 20 < stats["reserved_device_bytes"] <= 512 << 20
        assert stats["reserved_host_bytes"] <= 256 << 20


@pytest.mark.parametrize("case", transport_suite.CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize("transport", ["ipc", "shm", "tcp", "rdma"])
def test_transport_conformance(gpus, transport, case, tmp_path):
    transport_suite.check(case, two_ranks_over(transport, gpus, tmp_path), transport)


def late_peer(rank):
    Suite().all_reduce(1000)
    if rank == 1:
        return time.sleep(8)
    words = "waited 5 s .* Missing: rank 1 on .* is alive"
    raises_within(8, CallTimeoutError, words, scenarios.reduce_until_it_raises)
    assert torch.ones(3, device="cuda").sum().item() == 3


def test_a_timeout_releases_the_stream(gpus):
    run(late_peer, gpus("ab"), timeout=5)


@pytest.mark.parametrize("transport", ["ipc", "shm", "tcp", "rdma"])
def test_a_killed_rank_is_named_and_the_stream_released(gpus, transport, tmp_path):
    ranks = two_ranks_over(transport, gpus, tmp_path)
    print(faults.survivors_of(1, faults.killed, ranks, 1, "in a call"))


@pytest.mark.parametrize("libraries", ["ipc", "nccl"])
def test_every_rank_gets_both_values_of_a_mismatch(gpus, libraries):
    run(faults.every_disagreement, with_nccl(gpus("aa")) if libraries == "nccl" else gpus("abb"))


def test_a_rank_may_destroy_a_group_long_before_its_peer(gpus):
    run(faults.destroys_ahead_of_its_peer, gpus("ab"))


def killed_inside_nccl(rank):
    Suite().all_reduce(1000)
    dist.barrier()
    # The others let go of this call while they are blocked behind the next.
    time.sleep(0.5 * (rank == 1))
    tensor = poison(1000)
    dist.all_reduce(tensor)
    if rank == 1:
        tensor.cpu()
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    raises_within(15, PeerError, "rank 1 on .* died", scenarios.reduce_until_it_raises)
    return "raised"


def test_a_dead_peer_ends_an_nccl_call(gpus):
    results, codes = outcomes(killed_inside_nccl, with_nccl(gpus("aab")))
    assert results == ["raised", None, "raised"], results
    assert codes == [0, -signal.SIGKILL, 0]
