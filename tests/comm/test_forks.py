"""A forked child, such as a DataLoader's worker, shares the memory of its parent's links."""

import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from support.harness import layout, run
from support.scenarios import Suite, meet, poison, same, values
from support.scenarios.faults import raised_by

import hetccl
from hetccl.errors import HetcclError


def in_a_child(function):
    if not (pid := os.fork()):
        try:
            function()
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def child_makes_calls(rank):
    def every_kind_of_call():
        for call in (
            lambda: dist.all_reduce(poison(9)),
            lambda: dist.all_reduce(poison(9), async_op=True),
            lambda: dist.all_reduce(poison(12).view(3, 4).t()),
            lambda: dist.all_gather([poison(1), poison(2)], poison(1)),
            lambda: dist.isend(poison(9), 1),
            dist.barrier,
            dist.new_group,
            receive.wait,
            reduction.wait,
            reduction.get_future,
        ):
            raised_by(HetcclError, "forked child of rank 0", call)
        dist.group.WORLD.abort()
        dist.destroy_process_group()

    # The second of these takes the path of a repeated call.
    Suite().all_reduce(9)
    Suite().all_reduce(9)
    Suite().ring(9)
    total, message = values(rank, 9, torch.int64), poison(9)
    if rank == 0:
        receive, reduction = dist.irecv(message, 1), dist.all_reduce(total, async_op=True)
        in_a_child(every_kind_of_call)
    meet()
    if rank == 0:
        receive.wait()
        reduction.wait()
        same(message, values(1, 9))
    else:
        dist.send(values(1, 9), 0)
        dist.all_reduce(total)
    same(total, values(0, 9, torch.int64) + values(1, 9, torch.int64))
    Suite().everything(9)


@pytest.mark.parametrize(
    ("domains", "settings"), [("ab", {}), ("ab", {"transport": "tcp"}), ("aa", {"library": "gloo"})]
)
def test_a_forked_child_is_refused_and_the_ranks_are_unharmed(domains, settings):
    run(child_makes_calls, layout(domains, **settings))


def children_form_a_group(launch):
    def form():
        store = dist.PrefixStore("children", dist.TCPStore("127.0.0.1", launch.port))
        group = hetccl.ProcessGroupHetccl(store, 1 - launch.rank, 2)
        weights = values(launch.rank, 70_000)
        group.broadcast(weights, 0).wait()
        same(weights, values(1, 70_000))
        group.shutdown()

    launch.init()
    Suite().everything(9)
    in_a_child(form)
    Suite().everything(9)


def test_forked_children_may_make_a_group_of_their_own():
    run(children_form_a_group, layout("ab"), init=False)
