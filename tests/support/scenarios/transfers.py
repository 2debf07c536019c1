"""Sends and receives: in any order, without the GIL, and beside a device's other work."""

import ctypes
import random
import sys
import threading
import time
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

import hetccl
from hetccl import _core
from hetccl.device.memory import PAGE, HostMemory
from hetccl.errors import CallTimeoutError
from hetccl.planner.topology import RING_SLOTS, Lane
from support.scenarios import Suite, device, meet, poison, same, synchronize, values
from support.scenarios.faults import freeze_for, raised_by, until_the_group_fails


def ring_count(peer):
    """How many floats the data link to a peer holds. The link is made if need be."""
    link = dist.group.WORLD.communicator.links.get(peer, Lane.P2P)
    return RING_SLOTS * link.slot_bytes // 4


def in_any_order(rank, seed, rounds=6):
    """Every rank posts its sends and receives in an order of its own, and waits in another."""
    size, shared, own = dist.get_world_size(), random.Random(seed), random.Random(seed + 1 + rank)
    lengths = [0, 1, 300, 16_384, 16_385, 150_001]
    for turn in range(rounds):
        ends = [(shared.randrange(size), shared.randrange(size)) for _ in range(24)]
        messages = [
            (tag, *pair, shared.choice(lengths)) for tag, pair in enumerate(ends, 24 * turn)
        ]
        posts = [(*each, True) for each in messages if each[1] == rank]
        posts += [(*each, False) for each in messages if each[2] == rank]
        own.shuffle(posts)
        waiting = []
        for tag, source, target, count, sends in posts:
            wanted, place = values(source, count, salt=tag), own.choice([device(), device(), "cpu"])
            if sends:
                tensor = wanted.to(place, copy=True)
                work = dist.isend(tensor, target, tag=tag)
            else:
                tensor = poison(count).to(place)
                work = dist.irecv(tensor, own.choice([source, None]), tag=tag)
            waiting.append((work, tensor, None if sends else wanted, source))
        own.shuffle(waiting)
        for work, tensor, wanted, source in waiting:
            work.wait()
            if wanted is None:
                tensor.zero_()
            else:
                same(tensor, wanted)
                assert work._source_rank() == source


def while_the_gil_is_held(rank, count):
    """Only a C function that keeps the GIL runs between the posts and the check."""
    Suite().ring(1)
    mine, output = values(rank, count).to(device()), poison(count)
    synchronize()
    meet()
    works = dist.irecv(output, 1 - rank), dist.isend(mine, 1 - rank)
    ended = [(work.parts[0]._mailbox.core, work.parts[0].core) for work in works if work.parts]
    keeping_the_gil, deadline = ctypes.PyDLL(None), time.monotonic() + 30
    with python_never_switches():
        while any(_core.transfer_state(*each) < _core.ENQUEUED for each in ended):
            keeping_the_gil.usleep(1000)
            assert time.monotonic() < deadline
    for work in works:
        work.wait()
    same(output, values(1 - rank, count))


@contextmanager
def python_never_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


@contextmanager
def stream_held(seconds=None):
    """Holds up the current stream like a long kernel: for `seconds`, or until the block ends."""
    backend, gate = dist.group.WORLD.communicator.backend, HostMemory(PAGE)
    with backend.pinned(gate) as address:
        stream = backend.callers_stream()
        _core.queue_call(stream.signals.wait, stream.handle, address, 1)
        opener = threading.Timer(seconds or 0, _core.counter_set, (gate.address, 1))
        try:
            if seconds:
                opener.start()
            yield
        finally:
            if not seconds:
                opener.start()
            synchronize()


def waits_only_order_streams(rank):
    """Both hosts get past `wait()` before the sender's stream has made the data."""
    _warm_up()
    has_device = dist.group.WORLD.communicator.on_device
    for salt, count in enumerate((5, ring_count(1 - rank) // 2, 3 * ring_count(1 - rank) + 1)):
        wanted = values(0, count, salt=salt)
        source, tensor, result = wanted.to(device()), poison(count), poison(count)
        tensor.copy_(result).zero_()
        synchronize()
        if rank == 0:
            with stream_held():
                tensor.copy_(source)
                dist.send(tensor, 1)
                tensor.zero_()
                meet(f"returned {salt}")
            continue
        work = dist.irecv(tensor, 0)
        if has_device:
            work.wait()
            result.copy_(tensor)
            assert not work.is_completed()
        meet(f"returned {salt}")
        work.wait()
        same(result if has_device else tensor, wanted)


def a_batch_only_orders_streams(rank):
    """A pipeline's steady state: each rank sends one tensor and receives another."""
    _warm_up()
    count = ring_count(1 - rank) // 2
    source, mine, output = values(rank, count).to(device()), poison(count), poison(count)
    mine.copy_(output)
    posts = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, output, 1 - rank)]
    synchronize()
    with stream_held():
        mine.copy_(source)
        for work in dist.batch_isend_irecv(posts[:: 1 - 2 * rank]):
            work.wait()
        mine.copy_(output)
        meet("returned")
    same(mine, values(1 - rank, count))


def an_open_receive_defers_no_collective(rank):
    """Rank 1 makes its call only once rank 0 is back from both the call and its wait."""
    # A collective is deferred while a first receive is still connecting.
    Suite().ring(7)
    Suite(async_op=True).all_reduce(20_000)
    tensor, output = values(rank, 20_000, torch.int32).float().to(device()), poison(7)
    if rank == 1:
        meet("returned")
        dist.all_reduce(tensor)
        return dist.send(values(1, 7).to(device()), 0)
    receive = dist.irecv(output, 1)
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    assert not work.is_completed()
    meet("returned")
    synchronize()
    assert work.is_completed()
    same(tensor, sum(values(each, 20_000, torch.int32) for each in range(2)).float())
    receive.wait()
    same(output, values(1, 7))


def a_stalled_receiver_has_its_sender_spill(rank, count, waits_first=False):
    """Rank 0's device can copy nothing until its all-reduce ends, which follows rank 1's sends.

    On a GPU it is the blocking copy that holds up the driver. On a double it is the one queue.
    """
    _warm_up()
    counts = [count, *[9] * 2 * RING_SLOTS, ring_count(1 - rank)]
    wanted = [values(1, count, salt=salt) for salt, count in enumerate(counts)]
    tensors = [each.to(device()) for each in wanted] if rank else list(map(poison, counts))
    total = torch.full((1 << 20,), rank + 1.0, device=device())
    dist.all_reduce(total.clone())
    synchronize()
    if rank == 0:
        works = [dist.irecv(tensor, 1) for tensor in tensors]
        dist.all_reduce(total)
        meet("stalled")
        if waits_first:
            works[0].wait()
        same(total, torch.full((1 << 20,), 3.0))
        for work, tensor, right in zip(works, tensors, wanted, strict=True):
            work.wait()
            same(tensor, right)
        return
    meet("stalled")
    time.sleep(0.1)
    for tensor in tensors:
        dist.send(tensor, 0)
        tensor.fill_(-1)
    dist.all_reduce(total)
    assert _core.mailbox_totals(dist.group.WORLD.communicator._mailbox.core)[2] > 0


def sends_behind_one_that_waits_for_a_collective(rank):
    """Rank 0's receive follows an all-reduce, which rank 1 joins only after its further sends."""
    _warm_up()
    count = 3 * ring_count(1 - rank)
    for salt, further in enumerate((0, 7, 50_000)):
        total, first = torch.ones(20_000, device=device()), values(0, 5).to(device())
        if rank == 1:
            work = dist.isend(values(1, count, salt=salt).to(device()), 0)
            meet(f"offered {salt}")
            dist.recv(first, 0)
            time.sleep(0.1)
            dist.send(values(1, further), 0, tag=1)
            dist.all_reduce(total)
            work.wait()
            if further > 7:
                dist.recv(first, 0, tag=2)
            continue
        output, on_host = poison(count), torch.zeros(further)
        meet(f"offered {salt}")
        sent = dist.isend(first, 1)
        while not sent.is_completed():
            time.sleep(0.01)
        dist.all_reduce(total)
        work = dist.irecv(output, 1)
        # A wait for any transfer has the open receive take its place in the link.
        dist.send(first, 1, tag=2) if further > 7 else work.wait()
        dist.recv(on_host, 1, tag=1)
        work.wait()
        same(on_host, values(1, further))
        same(output, values(1, count, salt=salt))


def a_stream_that_waits_for_a_frozen_sender_is_released(rank):
    _warm_up()
    tensor = poison(3 * ring_count(1 - rank))
    synchronize()
    if rank == 1:
        with stream_held():
            dist.send(tensor, 0)
            meet("enqueued")
            freeze_for(5)
        return
    dist.recv(tensor, 1)
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    meet("enqueued")
    error = raised_by(CallTimeoutError, "waited 1 s for rank 1", until_the_group_fails, within=9)
    assert error.ranks == (1,)
    synchronize()
    assert hetccl.get_error() is not None


def _warm_up():
    """Makes the links, and takes their counters past the wrap, across which HIP cannot wait."""
    for _ in range(20):
        Suite().ring(1)
    Suite().all_reduce(20_000)


def a_receive_that_is_not_waited_for_holds_up_nothing(rank):
    """The second message follows an all-reduce, which rank 1 joins after its first wait."""
    _warm_up()
    wanted = [values(0, 100, salt=salt) for salt in range(2)]
    first, second = (each.to(device()) if rank == 0 else poison(100) for each in wanted)
    total = torch.ones(20_000, device=device())
    if rank == 0:
        with stream_held(0.6):
            dist.send(first, 1)
            dist.all_reduce(total)
            dist.send(second, 1)
        return
    works = dist.irecv(first, 0), dist.irecv(second, 0)
    time.sleep(0.3)
    works[0].wait()
    dist.all_reduce(total)
    works[1].wait()
    same(torch.cat([first, second]), torch.cat(wanted))


def a_receiver_leaves_before_its_stream_has_the_data(rank):
    _warm_up()
    wanted = values(1, 3 * ring_count(1 - rank))
    if rank == 1:
        return dist.send(wanted.to(device()), 0)
    output, world = poison(len(wanted)), dist.group.WORLD
    with stream_held(0.7):
        dist.recv(output, 1)
        world.communicator.leave()
    same(output, wanted)
