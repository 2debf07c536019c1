"""Groups starting and ending, and ranks going at awkward moments."""

import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support.harness import layout, outcomes, run
from support.scenarios import Suite, meet, poison, raises_within, same, values

from hetccl.errors import PeerError


def short_lived_groups(rank):
    for _ in range(150):
        group = dist.new_group()
        Suite(group).broadcast(5, root=0)
        dist.destroy_process_group(group)


@pytest.mark.slow
def test_a_root_may_destroy_its_group_straight_after_a_broadcast():
    run(short_lived_groups, layout("ab"))


def first_calls_together(rank):
    groups = [dist.new_group() for _ in range(4)]
    tensors = [values(rank, 999, torch.int64, salt) for salt in range(4)]
    for work in [
        dist.all_reduce(t, group=g, async_op=True) for t, g in zip(tensors, groups, strict=True)
    ]:
        work.wait()
    for salt, tensor in enumerate(tensors):
        same(tensor, sum(values(peer, 999, torch.int64, salt) for peer in range(3)))


def test_several_groups_first_use_their_library_at_once():
    run(first_calls_together, layout("aab", library="gloo"), timeout=20)


def outliving_the_store(launch):
    ports = dist.TCPStore("127.0.0.1", launch.port)
    if launch.rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ports.set("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(ports.get("port")))
    dist.init_process_group("hetccl", store=store, rank=launch.rank, world_size=launch.size)
    rest = dist.new_group([1, 2])
    dist.barrier()
    if launch.rank:
        time.sleep(0.7)
        Suite(rest).everything(11)


def test_groups_outlive_the_rank_that_hosts_the_store():
    run(outliving_the_store, layout("abb", library="gloo"), init=False)


def fails_with_a_call_pending(rank, how):
    group = dist.new_group()
    meet()
    if rank == 1:
        return raises_within(5, PeerError, "rank 0", dist.recv, poison(1), 0)
    dist.all_reduce(poison(9), group=group if how == "finally" else None, async_op=True)
    if how == "finally":
        with pytest.raises(KeyError):
            try:
                raise KeyError
            finally:
                dist.destroy_process_group()


@pytest.mark.parametrize("how", ["finally", pytest.param("return", marks=pytest.mark.slow)])
def test_a_rank_that_ends_with_a_call_pending_blocks_no_peer(how):
    run(fails_with_a_call_pending, layout("ab"), how, limit=20)


def destroyed_by_a_signal(rank):
    def terminate(*_):
        dist.destroy_process_group()
        sys.exit(3)

    meet()
    if rank == 1:
        return raises_within(5, PeerError, "rank 0", dist.recv, poison(1), 0)
    signal.signal(signal.SIGTERM, terminate)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
    raises_within(5, SystemExit, "3", dist.barrier)


def test_destroy_in_a_signal_handler_during_a_call():
    run(destroyed_by_a_signal, layout("ab"), limit=20)


def exits_before_new_group(rank):
    if rank == 0:
        raises_within(5, PeerError, "rank 1 on .* exited", dist.new_group)


def test_new_group_does_not_wait_for_a_rank_that_has_exited():
    run(exits_before_new_group, layout("ab"), limit=20)


def killed_together(rank):
    pair = dist.new_group([1, 2])
    dist.barrier()
    meet()
    if rank == 1:
        raises_within(6, PeerError, "rank 2", dist.recv, poison(1), 2, pair)
        return "raised"
    time.sleep(0.3 + 0.01 * rank)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_peer_that_dies_with_its_parent_in_the_control_tree():
    results, _ = outcomes(killed_together, layout("abb"), limit=30)
    assert results == [None, "raised", None]


def wrapped_tensors(rank):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    result = functional.all_reduce(values(rank, 9, torch.int64), "sum", dist.group.WORLD)
    dist.all_reduce(result)
    same(result + 0, 2 * (values(0, 9, torch.int64) + values(1, 9, torch.int64)))
    sharded = distribute_tensor(values(0, 8), init_device_mesh("cpu", (2,)), [Shard(0)])
    raises_within(5, ValueError, "DTensor has no memory", dist.all_reduce, sharded)
    raises_within(5, ValueError, "DTensor has no memory", dist.isend, sharded, 1 - rank)
    freed = torch.ones(9)
    freed.untyped_storage().resize_(0)
    raises_within(5, ValueError, "Tensor has no memory", dist.all_reduce, freed)
    same(sharded.full_tensor() + 0, values(0, 8))


def test_tensors_with_no_memory_of_their_own():
    run(wrapped_tensors, layout("ab"))


def callbacks(rank):
    order, gate = [], threading.Event()

    def note(index):
        def callback(future):
            gate.wait()
            time.sleep(0.01 * ((index + rank) % 3))
            order.append(index)
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

        return callback

    tensors = [values(rank, 9, torch.int64, salt) for salt in range(6)]
    if rank == 1:
        dist.recv(poison(1), 0)
    futures = [dist.all_reduce(t, async_op=True).get_future() for t in tensors]
    # Rank 1 has not begun, so on rank 0 no future is complete before it has its callback.
    chained = (
        [future.then(note(index)) for index, future in enumerate(futures)] if rank == 0 else []
    )
    if rank == 0:
        dist.send(poison(1), 1)
    gate.set()
    for index, future in enumerate(futures if rank else ()):
        future.wait()
        note(index)(future)
    torch.futures.wait_all(chained)
    assert order == list(range(6))
    for salt, tensor in enumerate(tensors):
        same(tensor, 2 * sum(values(peer, 9, torch.int64, salt) for peer in range(2)))


def test_callbacks_run_in_order_and_may_wait_for_collectives():
    run(callbacks, layout("ab"), limit=30)
