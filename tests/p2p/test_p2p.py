"""Sends and receives between CPU ranks."""

import time

import pytest
import torch.distributed as dist
from support import scenarios
from support.harness import SMALL_BUFFERS, each_with, layout, run
from support.scenarios import poison, same, values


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
