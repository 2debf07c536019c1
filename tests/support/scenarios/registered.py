"""Collectives on registered memory."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import hetccl
from hetccl.errors import MismatchError, PeerError
from hetccl.planner.registered import FEWEST_BYTES

from . import Suite, check_reduced, device, meet, raises_within, same, synchronize, values

LONG = FEWEST_BYTES // 2 + 3


def backend():
    return dist.group.WORLD._get_backend(device())


def registered(data, skip=0):
    """A registered copy of `data`, which begins `skip` elements into its allocation."""
    memory = backend().allocate_tensor(skip + len(data), dtype=data.dtype, device=device())
    return memory[skip:].copy_(data)


def used_no_long_lane():
    """Every rank must call this."""
    lanes = {lane.value for _, lane in dist.group.WORLD.communicator.links.existing()}
    # A peer that went on to a long call would dial this rank, which makes the link here too.
    dist.barrier()
    return lanes <= {"short", "prelude"}


def every_verb(rank, async_op):
    """The ranks' tensors lie at different offsets, and at different alignments."""
    suite = Suite(async_op=async_op)
    size, root = suite.size, suite.size - 1
    assert backend().supports_tensor_alloc(device())

    def data(count, dtype, skip=0):
        everyone, mine = suite.data(count, dtype)
        return everyone, registered(mine, skip)

    for dtype, op, skip in [
        (torch.float32, ReduceOp.SUM, 64 * rank),
        (torch.bfloat16, ReduceOp.AVG, rank),
        (torch.int64, ReduceOp.MAX, 0),
    ]:
        everyone, mine = data(LONG, dtype, skip)
        suite.call(dist.all_reduce, mine, op)
        check_reduced(mine, everyone, op)
        suite.digest.update(mine.cpu().view(torch.uint8).numpy().tobytes())

        everyone, mine = data(LONG, dtype, skip)
        suite.call(dist.reduce, mine, root, op)
        check_reduced(mine, everyone, op) if rank == root else same(mine, everyone[rank])
        suite.call(dist.broadcast, mine.copy_(everyone[rank]), 0)
        same(mine, everyone[0])

        everyone, whole = data(size * LONG, dtype, skip)
        own = whole.view(size, LONG)[rank]
        blocks = [each.view(size, LONG)[rank] for each in everyone]
        for part in (registered(torch.zeros_like(own)), own):
            suite.call(dist.reduce_scatter_tensor, part, whole, op)
            check_reduced(part, blocks, op)
        everyone, part = data(LONG, dtype)
        for source in (part, own):
            whole.zero_()
            suite.call(dist.all_gather_into_tensor, whole, source.copy_(everyone[rank]))
            same(whole, torch.cat(everyone))
    stats = hetccl.stats()
    assert used_no_long_lane() and stats["cross_domain_bytes_sent"] > 0
    assert stats["host_staged_bytes"] == 0
    # Other memory, other verbs and other dtypes go through slots as before.
    suite.all_reduce(LONG)
    everyone, mine = data(LONG, torch.float64)
    suite.call(dist.all_reduce, mine)
    check_reduced(mine, everyone, ReduceOp.SUM)
    assert not used_no_long_lane()
    return suite.digest.hexdigest()


def synchronize_covers_an_async_call(rank):
    """Each rank in turn is early, and so has yet to hear where its peers' tensors are."""
    everyone = [values(each, LONG) for each in range(dist.get_world_size())]
    mine = registered(everyone[rank])
    for early in range(len(everyone)):
        mine.copy_(everyone[rank])
        time.sleep(0.2 * (rank != early))
        work = dist.all_reduce(mine, async_op=True)
        if hetccl.stats()["device"] == "cpu":
            work.wait()
        else:
            synchronize()
        check_reduced(mine, everyone, ReduceOp.SUM)


def only_one_rank_registers(rank):
    data = values(rank, LONG)
    mine = registered(data) if rank else data.to(device())

    def call():
        dist.all_reduce(mine)
        dist.barrier()

    raises_within(10, MismatchError, "on registered memory", call)


def a_peer_dies(rank):
    mine = registered(values(rank, LONG))
    dist.all_reduce(mine)
    mine.cpu()
    meet()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)

    def call():
        dist.all_reduce(mine)
        dist.barrier()

    raises_within(10, PeerError, "rank 1", call)
    return "raised"


def fsdp_with_the_groups_allocator(rank):
    trained_by_fsdp(rank)
    assert used_no_long_lane()


def trained_by_fsdp(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(2))).to(device())

    size, sharded, alone = dist.get_world_size(), model(), model()
    mesh = init_device_mesh(device().type, (size,))
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh).set_allocate_memory_from_process_group_for_comm(True)
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (sharded, alone)]
    for step in range(3):
        batches = [values(r, 4 * 512, salt=step).view(4, 512).to(device()) for r in range(size)]
        sharded(batches[rank]).square().mean().backward()
        alone(torch.cat(batches)).square().mean().backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    for got, wanted in zip(sharded.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(got.to_local(), wanted.chunk(size)[rank])
    return sharded


def a_users_pool(rank):
    """For NVIDIA ranks. Segments come after the registration, and the pool goes and is replaced."""
    suite = Suite()
    with pytest.raises(ValueError, match=r"takes a torch\.cuda\.MemPool"):
        backend().register_mem_pool("pool")
    for allocator in (backend().mem_allocator, backend().mem_allocator):
        pool = torch.cuda.MemPool(allocator)
        backend().register_mem_pool(pool)
        for count in (LONG, 30 * LONG):
            everyone, data = suite.data(count)
            with torch.cuda.use_mem_pool(pool):
                mine = data.clone()
            dist.all_reduce(mine)
            check_reduced(mine, everyone, ReduceOp.SUM)
        backend().deregister_mem_pool(pool)
        del pool, mine
    assert used_no_long_lane()
    suite.all_reduce(LONG)
