"""Scenarios for the torch.distributed calls that `Suite` leaves out, on any ranks and devices."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from support.scenarios import Suite, device, poison, raises_within, same, values
from support.scenarios.tensor_kinds import everyones, own


def coalesced(rank):
    size, data = dist.get_world_size(), everyones(6000, torch.int64)
    for place in (None, device()):
        matrix, short = own(data).view(-1, 2), own(data)[:5]
        with dist._coalescing_manager(device=place, async_ops=True) as manager:
            dist.all_reduce(matrix[:, 0])
            dist.all_reduce(short)
        # The future must stand for the first call too, whose result has to be copied back.
        manager.works[0].get_future().wait()
        same(matrix[:, 0], sum(data)[::2])
        same(short, sum(data)[:5])
        gathered = [poison(size * count, torch.int64) for count in (3, 6000)]
        with dist._coalescing_manager(device=place):
            for output in gathered:
                dist.all_gather_into_tensor(output, own(data)[: len(output) // size])
        same(gathered[0], torch.cat([each[:3] for each in data]))
        same(gathered[1], torch.cat(data))
    outputs = [[poison(2, torch.int64), poison(4, torch.int64)] for _ in data]
    dist.all_gather_coalesced(outputs, [own(data)[:2], own(data)[2:6]])
    same(torch.cat([torch.cat(pair) for pair in outputs]), torch.cat([each[:6] for each in data]))


def blocking_calls_in_a_block(rank):
    """Every rank sends before it receives, which would deadlock outside a coalescing block."""
    size, data = dist.get_world_size(), everyones(40_000)
    output, shared = poison(40_000), own(data)
    sparse = own(everyones(5, torch.int64)).to_sparse()
    with dist._coalescing_manager(device=device()):
        dist.send(own(data), (rank + 1) % size)
        dist.broadcast(shared, 1)
        dist.all_reduce(sparse)
        dist.recv(output, (rank - 1) % size)
    same(output, data[rank - 1])
    same(shared, data[1])
    same(sparse.to_dense(), sum(everyones(5, torch.int64)))


def sends_to_itself(rank):
    for order in (1, -1):
        mine, output = own(everyones(40_000)), poison(80_000)[::2]
        posts = [dist.P2POp(dist.isend, mine, rank), dist.P2POp(dist.irecv, output, rank)]
        for work in dist.batch_isend_irecv(posts[::order]):
            work.wait()
        same(output, values(rank, 40_000))


def objects(rank):
    size = dist.get_world_size()
    things = [{"rank": peer, "text": "é" * 100 * peer} for peer in range(size)]
    shared, mine, gathered = [things[rank], None], [None], [None] * size
    dist.broadcast_object_list(shared, 1)
    dist.scatter_object_list(mine, things if rank == 1 else None, 1)
    dist.gather_object(things[rank], gathered if rank == 1 else None, 1)
    assert (shared, mine) == ([things[1], None], [things[rank]])
    assert rank != 1 or gathered == things
    if rank == size - 1:
        dist.send_object_list(things, 0)
    if rank == 0:
        assert dist.recv_object_list(gathered, size - 1) == size - 1
        assert gathered == things


def short_forms(rank):
    world, data = dist.group.WORLD, everyones(5, torch.int64)
    most = torch.stack(data).amax(0)
    for call, wanted in (
        (lambda mine: world.allreduce(mine), sum(data)),
        (lambda mine: world.allreduce([mine], ReduceOp.MAX), most),
        (lambda mine: world.allreduce(tensor=mine, op=ReduceOp.MAX), most),
        (lambda mine: world.broadcast(mine, 1, timedelta(seconds=30)), data[1]),
        (lambda mine: world.reduce(mine, 1, ReduceOp.MAX), most if rank == 1 else data[rank]),
        (lambda mine: world.scatter(mine, [d.to(device()) for d in data[::-1]], 1), data[~rank]),
        (lambda mine: world.reduce_scatter(input=[own(data)] * len(data), output=mine), sum(data)),
    ):
        work = call(mine := own(data))
        assert work.wait()
        same(mine, wanted)
        assert work.is_success()
    named = dist.new_group(group_desc="described")
    assert (named.group_desc, named._get_backend_name()) == ("described", "hetccl")
    before = world._get_sequence_number_for_group()
    world.barrier().wait()
    world.monitored_barrier(timedelta(seconds=30))
    dist.group.WORLD.barrier(timedelta(seconds=30)).wait()
    assert world._get_sequence_number_for_group() == before + 2
    whole = poison(5 * len(data), torch.int64)
    world.gather_single(whole, own(data), 1).wait()
    same(whole, torch.cat(data) if rank == 1 else poison(len(whole), torch.int64).cpu())


def functional_ops(rank):
    from torch.distributed import _functional_collectives as functional

    ops, size, name = torch.ops._c10d_functional, dist.get_world_size(), dist.group.WORLD.group_name
    data = everyones(6 * size, torch.int64)
    share = sum(data).view(size, 6)[rank]
    for result, wanted in (
        (ops.all_reduce(own(data), "sum", name), sum(data)),
        (ops.broadcast(own(data), 1, name), data[1]),
        (ops.all_gather_into_tensor(own(data), size, name), torch.cat(data)),
        (ops.reduce_scatter_tensor(own(data), "sum", size, name), share),
        (ops.reduce_scatter_tensor_out(own(data), "sum", size, name, out=own(data)[:6]), share),
        (ops.all_gather_into_tensor_out(own(data), size, name, out=own(data).repeat(size)),
         torch.cat(data)),
        (ops.all_to_all_single(own(data), [6] * size, [6] * size, name),
         torch.cat([each.view(size, 6)[rank] for each in data])),
    ):  # fmt: skip
        same(ops.wait_tensor(result), wanted)
    resharded = torch.ops._dtensor.shard_dim_alltoall(own(data).view(6, size), 0, 1, name)
    same(resharded, torch.cat([each.view(6, size)[:, rank, None] for each in data]))
    if hasattr(ops, "batch_p2p_ops"):
        peers, tensors = [(rank + 1) % size, (rank - 1) % size], [own(data), own(data)]
        results = ops.batch_p2p_ops(["isend", "irecv"], peers, [3, 3], tensors, name)
        same([ops.wait_tensor(result) for result in results][1], data[rank - 1])
    with functional.allow_inflight_collective_as_graph_input_ctx():
        time.sleep(0.1 * (rank == 1))
        dist.all_reduce(mine := own(data), async_op=True)
        same(ops.wait_tensor(mine), sum(data))
        dist.all_reduce(mine, async_op=True).wait()
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


def in_the_profiler(rank):
    data = everyones(250)
    dist.all_reduce(own(data))
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, record_shapes=True) as profile:
        dist.all_reduce(own(data))
        Suite(async_op=True).broadcast(9, 0)
        Suite().ring(3)
    events = {event.name: event for event in profile.events()}
    assert {"hetccl:broadcast", "hetccl:send", "hetccl:recv", "hetccl:wait"} <= set(events)
    assert events["hetccl:all_reduce"].input_shapes == [[250]]
    assert f"all_reduce of 1000 bytes among {len(data)} ranks" in events


def callbacks_that_make_collectives(rank):
    """Futures' callbacks make collectives, as PowerSGD's hook does.

    Only rank 0's futures end late.
    """
    data, futures = everyones(9, torch.int64), []

    def again(future):
        time.sleep(0.02 * (rank == 0))
        return dist.all_reduce(future.value()[0] * 2, async_op=True).get_future().wait()

    for turn in range(4):
        time.sleep(0.02 * (rank == 1))
        future = dist.all_reduce(own(data) * turn, async_op=True).get_future()
        time.sleep(0.01 * (rank != 0))
        futures.append(future.then(again).then(again))
    for turn, future in enumerate(futures):
        same(future.wait()[0], sum(data) * turn * (2 * len(data)) ** 2)
    dist.barrier()


def callbacks_across_groups(rank):
    """Callbacks attached out of order use a second group, and are pending as it is destroyed."""
    data, other = everyones(9, torch.int64), dist.new_group()
    tensors = [own(data) * turn for turn in range(1, 5)]
    time.sleep(0.1 * (rank == 1))
    futures = [dist.all_reduce(tensor, async_op=True).get_future() for tensor in tensors[:2]]

    def across(future):
        assert not torch.is_grad_enabled()
        dist.all_reduce(future.value()[0], group=other)

    with torch.no_grad():
        chained = [future.then(across) for future in futures[::-1]]
        dist.all_reduce(tensors[2], group=other)
        time.sleep(0.1 * (rank == 1))
        chained.append(dist.all_reduce(tensors[3], async_op=True).get_future().then(across))
    dist.destroy_process_group(other)
    torch.futures.wait_all(chained)
    for tensor, factor in zip(tensors, (len(data), 2 * len(data), 3, 4 * len(data)), strict=True):
        same(tensor, sum(data) * factor)


def groups_on_threads(rank, count=30_001):
    """Threads use two groups.

    Each rank delays a different group until the other group has finished.
    """
    groups, ended = [dist.new_group(), dist.new_group()], threading.Event()
    data = everyones(count, torch.int64)

    def calls(group):
        for turn in range(3):
            dist.all_reduce(mine := own(data) * turn, group=group)
            if mine.device.type != "cpu":
                # A blocking copy would hold a lock of the driver's that the other thread needs.
                torch.accelerator.current_stream().synchronize()
            same(mine, sum(data) * turn)

    def on_its_own_stream(index, ready):
        assert ready.wait(20)
        if device().type != "cpu":
            torch.accelerator.set_stream(torch.Stream(device()))
        calls(groups[index])
        ended.set()

    # A kernel's first launch waits for the whole device, so they are all loaded first.
    calls(dist.group.WORLD)
    at_once = threading.Event()
    at_once.set()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(on_its_own_stream, 0, ended if rank == 1 else at_once)
        time.sleep(0.1)
        pool.submit(on_its_own_stream, 1, at_once).result()
        first.result()


def every_call(rank):
    coalesced(rank)
    blocking_calls_in_a_block(rank)
    sends_to_itself(rank)
    objects(rank)
    short_forms(rank)
    functional_ops(rank)
    in_the_profiler(rank)
    callbacks_that_make_collectives(rank)
    callbacks_across_groups(rank)
    raises_within(5, ValueError, "timeout of 0 s", dist.group.WORLD.set_timeout, timedelta())
