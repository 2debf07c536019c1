"""The doubles that run late do show the faults that they are meant to show."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.doubles import launch_order, library, streams
from support.doubles.queues import Queues
from support.harness import each_with, layout, on_doubles, run, running_late
from support.scenarios import same, values

from hetccl.device.contract import NEVER

CARD = torch.device("cpu", 1)


def stalls_another_stream(queue_count):
    queues, gate = Queues(queue_count, 0), threading.Event()
    waiting, other = queues.submit(0, gate.is_set), queues.submit(1, lambda: True)
    # Once the device has looked at the wait five times, it has had its chance to run the other.
    looks = threading.Semaphore(0)
    waiting.attempt = lambda: looks.release() or gate.is_set()
    for _ in range(5):
        looks.acquire()
    stalled = not other.done
    gate.set()
    other.join()
    return stalled


def test_a_wait_stalls_the_streams_that_share_its_hardware_queue():
    assert stalls_another_stream(1)
    assert not stalls_another_stream(2)


def order_of_running(seed, submitted):
    queues, gate, ran = Queues(3, seed), threading.Event(), []
    inside = threading.Event()
    # The device is kept in this until all the rest is queued.
    queues.submit(0, lambda: inside.set() or gate.wait())
    inside.wait()
    operations = [
        queues.submit(stream, lambda call=(stream, index): not ran.append(call))
        for index, stream in enumerate(submitted)
    ]
    queues.hurry()
    gate.set()
    for operation in operations:
        operation.join()
    return ran


def test_the_seed_decides_the_order_and_each_stream_keeps_its_own():
    submitted = random.Random(0).choices(range(3), k=60)
    orders = [order_of_running(seed, submitted) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]
    for order in orders:
        assert sorted(order, key=lambda call: call[0]) == sorted(order)


def careless_programs(launch):
    from hetccl.backends.cuda import CudaBackend

    side, gate, data = streams.Stream(), threading.Event(), values(0, 100)
    source = data.to(CARD)
    streams.wait_until(streams.thread.stream, gate.is_set)
    doubled = 2 * source
    with streams.on_stream(side):
        assert not doubled.cpu().equal(2 * data), "a read that follows no event is too early"
        gate.set()
        side.wait_stream(streams.by_handle(0))
        same(doubled, 2 * data)

        gate = threading.Event()
        streams.wait_until(side, gate.is_set)
        copy = source.clone()
    del source
    streams.thread.stream.synchronize()
    gate.set()
    side.synchronize()
    assert copy.cpu().isnan().all(), "memory that is freed is reused on its own stream"

    def allocate():
        return backend.allocate(4096)

    backend = CudaBackend(1, 0)
    backend.enter_thread()
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(AssertionError, match="is on card 0, not on 1"):
            pool.submit(allocate).result()
        pool.submit(backend.enter_thread)
        pool.submit(allocate).result()


def test_a_missing_event_a_freed_tensor_and_a_thread_on_the_wrong_card_all_show():
    run(careless_programs, running_late(on_doubles(layout("a"), "cuda:1")), init=False)


def in_opposite_orders(launch):
    store, rank = dist.TCPStore("127.0.0.1", launch.port), launch.rank
    libraries = [
        library.ProcessGroupNCCL(
            dist.PrefixStore(name, store), rank, 2, SimpleNamespace(_timeout=NEVER)
        )
        for name in "ab"
    ]

    def meet(name):
        store.set(f"{name}/{rank}", "")
        store.wait([f"{name}/{1 - rank}"])

    def reduce_in_both(order):
        tensors = [values(rank, 9, salt=salt).to(f"cpu:{rank}") for salt in range(2)]
        for which in order:
            libraries[which].allreduce([tensors[which]], dist.AllreduceOptions())
        return tensors

    tensors = reduce_in_both([0, 1])
    streams.synchronize()
    for salt, tensor in enumerate(tensors):
        same(tensor, values(0, 9, salt=salt) + values(1, 9, salt=salt))
    tensors = reduce_in_both([rank, 1 - rank])
    meet("entered")
    for _ in range(3):
        streams.long_kernel()
    streams.thread.stream.synchronize()
    stuck = not any(each.stream.last.done for each in libraries)
    meet("looked")
    for each in libraries:
        each.abort()
    streams.synchronize()
    return stuck, [entry.communicator for entry in launch_order.entries]


def test_ranks_that_enter_the_library_in_different_orders_deadlock_until_it_is_aborted():
    ranks = running_late(on_doubles(layout("aa"), "cuda:0 cuda:1"))
    ranks = each_with(ranks, {library.ProcessGroupNCCL.watchdog_setting: "0"})
    results = run(in_opposite_orders, ranks, init=False)
    assert results == [(True, [0, 1, 0, 1]), (True, [0, 1, 1, 0])]


def receives_from_a_silent_peer(launch):
    store = dist.TCPStore("127.0.0.1", launch.port)
    nccl = library.ProcessGroupNCCL(store, launch.rank, 2, SimpleNamespace(_timeout=NEVER))
    nccl.enter(streams.thread.stream, "connect", lambda: None)
    if launch.rank == 0:
        threading.Timer(0.1, nccl.abort).start()
        with pytest.raises(RuntimeError, match="was aborted"):
            nccl.transfer({}, {1: torch.empty(9)})
        store.set("ended", "")
    store.wait(["ended"])


def test_an_abort_ends_a_receive_whose_peer_never_sends():
    ranks = on_doubles(layout("aa"), "cuda:0 cuda:1")
    ranks = each_with(ranks, {library.ProcessGroupNCCL.watchdog_setting: "0"})
    run(receives_from_a_silent_peer, ranks, init=False, limit=10)
