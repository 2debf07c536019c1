"""Sends and receives between CPU ranks."""

import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import scenarios
from support.harness import SMALL_BUFFERS, each_with, layout, run
from support.scenarios import Suite, eventually, meet, poison, same, transfers, values

from hetccl import _core


def tags_out_of_order(rank):
    counts = {1: 300_000, 2: 5, 3: 200_000, -4: 0}
    if rank == 0:
        works = [dist.isend(values(0, n, salt=tag), 1, tag=tag) for tag, n in counts.items()]
        for work in works:
            work.wait()
        return
    for tag, count in reversed(counts.items()):
        output = poison(count)
        dist.recv(output, 0, tag=tag)
        same(output, values(0, count, salt=tag))


def test_a_long_message_does_not_hold_up_another_tag():
    run(tags_out_of_order, each_with(layout("ab"), SMALL_BUFFERS))


def from_anyone(rank):
    if rank:
        return dist.send(values(rank, 50_000), 0)
    sources = []
    for _ in range(2):
        output = poison(50_000)
        sources.append(dist.recv(output))
        same(output, values(sources[-1], 50_000))
    assert sorted(sources) == [1, 2]


def test_receive_from_any_source():
    run(from_anyone, layout("aab"))


def unattended(rank):
    tensor = values(0, 500_000) if rank == 0 else poison(500_000)
    work = (dist.isend if rank == 0 else dist.irecv)(tensor, 1 - rank)
    while not work.is_completed():
        time.sleep(0.01)
    same(tensor, values(0, 500_000))


def test_transfers_progress_with_nobody_waiting():
    run(unattended, layout("ab"))


def exit_without_waiting(rank):
    if rank == 0:
        dist.isend(values(0, 500_000), 1)
        return
    time.sleep(0.3)
    output = poison(500_000)
    dist.recv(output, 0)
    same(output, values(0, 500_000))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_an_exit_drains_its_sends(transport):
    run(exit_without_waiting, layout("ab", transport=transport))


def test_a_receive_outstanding_across_a_collective():
    run(scenarios.receive_across_a_collective, each_with(layout("ab"), SMALL_BUFFERS), 200_000)


@pytest.mark.parametrize(
    "ranks",
    [each_with(layout("aab"), SMALL_BUFFERS), layout("ab", transport="tcp")],
    ids=["shm", "tcp"],
)
def test_posts_and_waits_in_any_order(ranks):
    run(transfers.in_any_order, ranks, 1)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_transfers_need_no_gil(transport):
    ranks = each_with(layout("ab", transport=transport), SMALL_BUFFERS)
    run(transfers.while_the_gil_is_held, ranks, 300_000)


def a_fast_sender(rank):
    """The receiver's one open receive matches none of the 400 messages, which are 26 MB in all."""
    store, count = dist.distributed_c10d._get_default_store(), 16_000
    if rank == 0:
        for index in range(400):
            dist.send(values(0, count, salt=index), 1)
            store.add("sent", 1)
        return dist.send(values(0, 1), 1, tag=1)
    last = dist.irecv(poison(1), 0, tag=1)
    before, sent = -1, 0
    while sent != before or not sent:
        time.sleep(0.3)
        before, sent = sent, store.add("sent", 0)
    assert sent * 4 * count < 16 << 20
    for index in range(400):
        dist.recv(output := poison(count), 0)
        same(output, values(0, count, salt=index))
    last.wait()


def test_early_messages_keep_within_the_memory_limit():
    run(a_fast_sender, layout("ab", host_memory="16M"))


def last_first(rank, count, call):
    if rank == 0:
        works = [call(values(0, count, salt=tag), 1, tag=tag) for tag in range(300)]
        return [work.wait() for work in works if work]
    for tag in reversed(range(300)):
        dist.recv(output := poison(count), 0, tag=tag)
        same(output, values(0, count, salt=tag))


def test_short_blocking_sends_need_no_receive_while_memory_lasts():
    run(last_first, layout("ab"), 16_000, dist.send)


def test_async_sends_past_the_memory_limit_can_still_be_received_in_any_order():
    run(last_first, each_with(layout("ab"), SMALL_BUFFERS), 1000, dist.isend)


def crossed(rank, may_read):
    with mock.patch.object(_core, "can_read_process", return_value=may_read):
        Suite().ring(1)
    link = dist.group.WORLD.communicator.links.get(1 - rank, transfers.Lane.P2P)
    before = _core.link_counts(link.core)[1]
    scenarios.crossed_transfers(rank, 1_500_001)
    return _core.link_counts(link.core)[1] != before


@pytest.mark.parametrize("may_read", [True, False])
def test_crossed_long_messages_skip_the_slots_if_the_kernel_allows(may_read):
    if may_read and os.geteuid() and os.path.exists("/proc/sys/kernel/yama"):
        pytest.skip("Yama may forbid one rank to read another's memory")
    used_slots = run(crossed, layout("ab"), may_read)
    # A send that has been read already no longer counts as crossing, so one rank may use slots.
    assert not all(used_slots) if may_read else all(used_slots)


def many_futures(rank):
    Suite().ring(1)
    if rank == 0:
        meet()
        for tag in reversed(range(200)):
            dist.send(values(0, 3, salt=tag), 1, tag=tag)
        return
    before = threading.active_count()
    futures = [dist.irecv(poison(3), 0, tag=tag).get_future() for tag in range(200)]
    assert eventually(lambda: threading.active_count() <= before + 1)
    # The last message comes first, and its callback then waits for the future that ends last.
    both = futures[-1].then(lambda done: done.value()[0] + futures[0].wait()[0])
    meet()
    for tag, (output,) in enumerate(torch.futures.wait_all(futures)):
        same(output, values(0, 3, salt=tag))
    same(both.wait(), values(0, 3, salt=199) + values(0, 3))


def test_futures_share_a_thread_and_may_wait_for_each_other():
    run(many_futures, layout("ab"))
