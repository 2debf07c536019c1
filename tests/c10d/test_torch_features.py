"""Parts of torch that reach a Python backend in their own ways: DDP, tracers, debug levels."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support.harness import layout, run
from support.scenarios import Suite, meet, poison, same, values
from support.scenarios.copied_outputs import are_back_before_a_later_call_returns
from support.scenarios.faults import raised_by, signal_later, survivors_of, until_the_group_fails
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hetccl
from hetccl.errors import MismatchError, PeerError


@pytest.mark.parametrize(("domains", "library"), [("ab", "auto"), ("aa", "gloo")])
def test_a_copied_output_is_back_before_a_later_blocking_call_returns(domains, library):
    run(are_back_before_a_later_call_returns, layout(domains, library=library))


def copied_back_by_the_call_itself(rank):
    """With no wait of any kind: the later call's result shows that the earlier has ended."""
    both = [values(peer, 6, torch.int64).view(3, 2).t() for peer in range(2)]
    for _ in range(20):
        dist.all_reduce(tensor := both[rank].clone(), async_op=True)
        dist.all_reduce(later := torch.ones(1), async_op=True)
        while later.item() != 2:
            time.sleep(0.001)
        same(tensor, sum(both))


def test_a_copied_output_is_back_as_soon_as_its_call_ends():
    run(copied_back_by_the_call_itself, layout("ab"))


def a_replica_dies(rank):
    def replica(hook):
        model = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=dist.new_group())
        if hook:
            model.register_comm_hook(model.process_group, hook)
        # DDP makes calls of its own in its first two forward passes.
        for _ in range(2):
            model(values(rank, 4)).sum().backward()
        return model

    hooks = [None, default_hooks.fp16_compress_hook]
    during, before = ([replica(hook) for hook in hooks] for _ in range(2))
    meet()
    if rank == 1:
        signal_later(0.5, signal.SIGKILL)
        time.sleep(30)

    def step(model):
        error = raised_by(PeerError, "rank 1 on .* died", model(values(rank, 4)).sum().backward)
        assert error.ranks == hetccl.get_error(model.process_group).ranks == (1,)

    with ThreadPoolExecutor() as pool:
        list(pool.map(step, during))
    for model in before:
        step(model)


def test_ddp_raises_peer_error_from_backward():
    survivors_of(1, a_replica_dies, layout("ab"))


def a_call_that_outlasts_backward(rank):
    """Only DDP's futures are waited for there. Rank 1 makes its call once rank 0 has left."""
    total, futures = values(rank, 4, torch.int64), []
    weight = torch.ones(2, requires_grad=True)
    weight.register_hook(
        lambda _: futures.append(dist.all_reduce(total, async_op=True).get_future())
    )
    if rank == 1:
        meet()
    weight.sum().backward()
    if rank == 0:
        meet()
    same(futures[0].wait()[0], values(0, 4, torch.int64) + values(1, 4, torch.int64))


def test_backward_does_not_wait_for_other_futures():
    run(a_call_that_outlasts_backward, layout("ab"), timeout=10)


def ddp_waits_only_at_the_end(rank):
    class Checkpointed(torch.nn.Sequential):
        def forward(self, batch):
            hidden = self[0](batch)
            if rank == 0:
                hidden.register_hook(lambda _: meet(f"step {step}"))
            return checkpoint(self[1], hidden, use_reentrant=True)

    layers = Checkpointed(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.001)
    for step in range(3):
        loss = model(values(rank, 64)).sum()
        # Rank 0 must get past the checkpointed layer's all-reduce without this rank.
        if rank == 1:
            meet(f"step {step}")
        loss.backward()

    def gossip(state, bucket):
        state.append(dist.irecv(poison(1), 1 - rank).get_future())
        return default_hooks.allreduce_hook(None, bucket)

    model, rumours = DistributedDataParallel(torch.nn.Linear(4, 4)), []
    model.register_comm_hook(rumours, gossip)
    model(values(rank, 4)).sum().backward()
    dist.send(values(rank, 1), 1 - rank)
    same(rumours[0].wait()[0], values(1 - rank, 1))


def test_ddp_does_not_wait_in_a_checkpointed_layer_or_for_a_hooks_own_future():
    run(ddp_waits_only_at_the_end, layout("ab"), timeout=10, limit=30)


def traced(rank):
    def in_place(tensor):
        dist.all_reduce(tensor)
        return tensor

    def sends(tensor):
        dist.isend(tensor, 1 - rank)
        return tensor

    mine, total = values(rank, 4), values(0, 4) + values(1, 4)
    in_place(mine.clone())
    for options in ({}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}):
        for function in (in_place, sends):
            raised_by(ValueError, "make_fx cannot record", make_fx(function, **options), mine)
    raised_by(ValueError, "jit.trace cannot record", torch.jit.trace, in_place, mine)
    graph = make_fx(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 0)(poison(4))
    same(graph(mine), total)
    with FlopCounterMode(display=False):
        same(in_place(mine), total)


def test_tracers_record_a_call_or_are_refused():
    run(traced, layout("ab"))


def shapes_that_differ(rank):
    def block():
        return poison(6).view((2, 3) if rank else (3, 2))

    calls = [
        lambda group: dist.all_reduce(block(), group=group),
        lambda group: dist.broadcast(block(), 0, group),
        lambda group: dist.all_gather_into_tensor(poison(12), block(), group),
        lambda group: dist.reduce_scatter(block(), [block(), block()], group=group),
    ]
    # One rank's setting is enough.
    if rank == 0:
        dist.set_debug_level(dist.DebugLevel.DETAIL)
    for call in calls:
        group = dist.new_group()

        def disagree(call=call, group=group):
            Suite(group).all_reduce(6)
            call(group)
            until_the_group_fails(group)

        raised_by(MismatchError, r"shape=\(3, 2\).* but .*shape=\(2, 3\)", disagree)
    group = dist.new_group()
    Suite(group).everything(9)
    blocks = [poison(6).view(3, 2), poison(6).view(2, 3)]
    dist.all_gather(blocks, values(rank, 6).view(blocks[rank].shape), group)
    same(blocks[1], values(1, 6).view(2, 3))


def test_shapes_are_compared_at_debug_level_detail():
    run(shapes_that_differ, layout("ab"))
