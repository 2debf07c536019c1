"""Launch order, copied outputs, timeouts and groups between jobs, on a real GPU."""

import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.harness import each_with, layout, needs_nvidia, on_devices, run, store_of, with_nccl
from support.scenarios import Suite, meet, poison, same, values
from support.scenarios.copied_outputs import are_back_before_a_later_call_returns
from support.scenarios.faults import raised_by, signal_later, survivors_of
from support.scenarios.own_timeouts import longer_than_the_groups, shorter_than_the_groups
from torch.nn.parallel import DistributedDataParallel

import hetccl
from hetccl.errors import CallTimeoutError, PeerError

pytestmark = needs_nvidia


def gpus(domains, queues=8):
    ranks = with_nccl(on_devices(layout(domains), *["cuda:0"] * len(domains)))
    return each_with(ranks, {"CUDA_DEVICE_MAX_CONNECTIONS": str(queues)})


def reductions_beside_an_open_receive(rank):
    size, groups = dist.get_world_size(), [dist.new_group() for _ in range(2)]
    for turn in range(30):
        message = poison(1000)
        receive = dist.irecv(message, (rank - 1) % size)
        tensors = [values(rank, 50_000, torch.int64, turn + salt).cuda() for salt in range(4)]
        works = [
            dist.all_reduce(tensor, group=groups[salt % 2], async_op=True)
            for salt, tensor in enumerate(tensors)
        ]
        # Across a border, a thread may have yet to queue a call that nobody has waited for.
        for work in works if len(hetccl.stats()["domains"]) > 1 else ():
            work.wait()
        torch.cuda.synchronize()
        for salt, tensor in enumerate(tensors):
            same(tensor, sum(values(r, 50_000, torch.int64, turn + salt) for r in range(size)))
        dist.send(values(rank, 1000, salt=turn).cuda(), (rank + 1) % size)
        receive.wait()
        same(message, values((rank - 1) % size, 1000, salt=turn))


@pytest.mark.parametrize("queues", [1, 8])
@pytest.mark.parametrize("domains", ["aa", "aab"])
def test_two_groups_reduce_while_a_receive_is_open(domains, queues):
    run(reductions_beside_an_open_receive, gpus(domains, queues), timeout=20, limit=60)


def crossed_order(rank):
    groups = [dist.new_group() for _ in range(2)]
    for group in groups:
        Suite(group, async_op=True).all_reduce(50_000)
        group.set_timeout(timedelta(seconds=2))
    tensor = poison(50_000)
    meet()
    for group in groups[:: 1 - 2 * rank]:
        dist.all_reduce(tensor, group=group, async_op=True).wait()
    torch.cuda.synchronize()
    raised_by(CallTimeoutError, "waited 2 s", dist.barrier, groups[rank])


def test_nccl_groups_that_deadlock_each_other_end_at_the_timeout():
    run(crossed_order, gpus("aa", queues=1), limit=45)


@pytest.mark.parametrize("domains", ["ab", "aa"])
@pytest.mark.parametrize(
    "scenario",
    [are_back_before_a_later_call_returns, longer_than_the_groups, shorter_than_the_groups],
)
def test_copied_outputs_and_own_timeouts(scenario, domains):
    run(scenario, gpus(domains), limit=60)


def between_jobs(launch):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    group = hetccl.ProcessGroupHetccl(store_of(launch, "weights"), launch.rank, 2)
    weights = values(launch.rank, 3_000_000).cuda()
    group.broadcast(weights, 0).wait()
    same(weights, values(0, 3_000_000))
    assert hetccl.stats(group)["host_staged_bytes"] == 0
    dist.destroy_process_group()


@pytest.mark.parametrize("domains", ["ab", "aa"])
def test_a_group_between_two_nccl_jobs(domains):
    run(between_jobs, gpus(domains), init=False)


def a_replica_dies(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 4).cuda())

    def train():
        while True:
            model(values(rank, 4).cuda()).sum().backward()
            torch.cuda.synchronize()

    for _ in range(3):
        model(values(rank, 4).cuda()).sum().backward()
    torch.cuda.synchronize()
    meet()
    if rank == 1:
        signal_later(0.5, signal.SIGKILL)
        time.sleep(30)
    assert raised_by(PeerError, "rank 1 on .* died", train).ranks == (1,)


def test_ddp_raises_peer_error():
    survivors_of(1, a_replica_dies, gpus("ab"))
