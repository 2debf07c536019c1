"""`measure_layers` on parts whose costs are known. The job has an even number of ranks."""

import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining.schedules import get_schedule_class
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from hetccl import balance
from hetccl.balance.allocations import Allocations
from support import scenarios

from .borders import PLACEMENTS, mesh

ROWS, WIDTH, INNER = 6, 16, 64
WEIGHTS, HIDDEN = 4 * 2 * WIDTH * INNER, 4 * ROWS * WIDTH


class Layer(nn.Module):
    """Keeps only its inner activation for the backward pass, unless it recomputes that."""

    def __init__(self, recomputes=False, seconds=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, INNER, False), nn.Linear(INNER, WIDTH, False)
        self.recomputes, self.seconds = recomputes, seconds
        self.to(scenarios.device())

    def forward(self, hidden):
        time.sleep(self.seconds)
        if self.recomputes:
            return checkpoint(self.body, hidden, use_reentrant=False, preserve_rng_state=False)
        return self.body(hidden)

    def body(self, hidden):
        return self.down(self.up(hidden).tanh())


class Masked(Layer):
    def forward(self, hidden, mask):
        return self.body(hidden) * mask


def hidden():
    return torch.randn(ROWS, WIDTH, device=scenarios.device())


def own_cost(layer, **options):
    [cost] = balance.measure_layers((layer, hidden()), repeats=1, **options)[dist.get_rank()]
    return cost


def bytes_of_a_layer(rank):
    inner, frozen = 4 * ROWS * INNER, Layer()
    given = hidden()
    before, in_place = given.clone(), nn.Sequential(nn.ReLU(inplace=True), Layer())
    balance.measure_layers((in_place, given), repeats=1)
    assert given.equal(before)
    # AdamW has two moments for each weight, and a count of steps for each of the two tensors.
    cost = own_cost(Layer())
    assert cost.layer.state_bytes == 4 * WEIGHTS + 2 * 4
    assert cost.layer.activation_bytes == inner + HIDDEN
    assert WEIGHTS // 2 <= cost.layer.working_bytes <= WEIGHTS + 3 * inner
    assert cost.buffer_bytes == 2 * HIDDEN
    for has_gradient in (False, True):
        mask = hidden().requires_grad_(has_gradient)
        [cost] = balance.measure_layers((Masked(), hidden(), mask), repeats=1)[rank]
        assert cost.buffer_bytes == 2 * HIDDEN * (1 + has_gradient)
        # The product keeps its first factor only for the gradient of its second.
        assert cost.layer.activation_bytes == inner + HIDDEN * (1 + has_gradient)
    for kind, update in [("foreach", WEIGHTS), ("fused", 0)]:
        optimizer = partial(torch.optim.AdamW, **{kind: True})
        assert update <= own_cost(Layer(), optimizer=optimizer).layer.update_bytes < update + 64
    assert own_cost(Layer(recomputes=True)).layer.activation_bytes == HIDDEN
    assert own_cost(Layer(), optimizer=torch.optim.SGD).layer.state_bytes == 2 * WEIGHTS
    assert own_cost(Layer(), fsdp_ranks=4).layer.state_bytes == 3 * WEIGHTS + 2
    frozen.up.requires_grad_(False)
    assert own_cost(frozen, optimizer=torch.optim.SGD).layer.state_bytes == 1.5 * WEIGHTS
    serving = own_cost(Layer(), optimizer=None)
    assert (serving.layer.state_bytes, serving.layer.activation_bytes) == (WEIGHTS, 0)
    assert (serving.layer.working_bytes, serving.buffer_bytes) == (2 * inner, 0)


def the_model_is_left_as_it_was(rank):
    layer = nn.Sequential(Layer(), nn.BatchNorm1d(WIDTH), nn.Dropout()).to(scenarios.device())
    inputs = hidden()
    layer(inputs).sum().backward()

    def state():
        gradients = [each.grad for each in layer.parameters()]
        return [
            t.clone() for t in (*layer.state_dict().values(), *gradients, torch.get_rng_state())
        ]

    before = state()
    balance.measure_layers((layer, inputs), repeats=1)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def measured_costs_give_the_split(rank):
    half, device = dist.get_world_size() // 2, scenarios.device()
    meshes = [mesh(list(range(half)), "dp"), mesh(list(range(half, 2 * half)), "dp")]
    # Only one rank of the second mesh is slow, and only one of the first is short of memory.
    layer = Layer(seconds=0.2 if rank == half else 0.0)
    costs = balance.measure_layers(
        (layer, hidden()),
        embedding=(nn.Embedding(50, WIDTH, device=device), torch.arange(ROWS, device=device)),
        head=(nn.Linear(WIDTH, 50, False, device=device), hidden()),
        loss_fn=lambda logits: logits.log_softmax(1).mean(),
        optimizer=torch.optim.SGD,
        meshes=meshes,
        free_bytes=None if rank else 6 * WEIGHTS + 40_000,
        repeats=1,
    )
    assert [len(each) for each in costs] == [half, half]
    first, last = costs[0][0], costs[1][0]
    assert first.embedding.state_bytes == last.head.state_bytes == 2 * 4 * 50 * WIDTH
    assert first.head == last.embedding == balance.PartCost()
    # The logits, their softmax and the loss.
    assert last.head.activation_bytes == 2 * 4 * ROWS * 50 + 4
    assert last.layer.seconds >= 0.2 and last.free_bytes > 2**20
    assert balance.split_layers(4, costs, 2).counts == (3, 1)
    assert balance.split_layers(9, costs, 2).counts == (3, 6)


def real_steps_stay_within_the_predicted_peak(rank):
    size, microbatches = dist.get_world_size(), 8
    meshes, batch = [mesh([each], "dp") for each in range(size)], hidden().repeat(microbatches, 1)
    loss_fn = nn.functional.mse_loss
    make_optimizer = partial(torch.optim.Adam, foreach=True)
    costs = balance.measure_layers(
        (Layer(), hidden()),
        head=(nn.Identity(), hidden()),
        loss_fn=lambda result: loss_fn(result, batch[:ROWS]),
        optimizer=make_optimizer,
        repeats=1,
    )
    # Equal times keep the machine's load from changing the split.
    costs = [replace(cost, layer=replace(cost.layer, seconds=1.0)) for [cost] in costs]
    for name, each in [("1F1B", 1), ("GPipe", 1), ("Interleaved1F1B", 2)]:
        options = {"schedule": name, "stages_per_rank": each}
        split = balance.split_layers(6 * size, costs, microbatches, **options)
        with Allocations(scenarios.device()) as allocations:
            model, stages = nn.ModuleList(), []
            for stage in split.stages_of(rank):
                model.append(nn.Sequential(*(Layer() for _ in split.layers_of(stage))))
                stages.append(balance.MeshStage(model[-1], stage, size * each, meshes, PLACEMENTS))
            given = stages if each > 1 else stages[0]
            schedule = get_schedule_class(name)(given, microbatches, loss_fn=loss_fn)
            optimizer = make_optimizer(model.parameters())
            for _ in range(2):
                schedule.step(*[batch] * (rank == 0), target=batch, return_outputs=False)
                optimizer.step()
        assert 0.9 < allocations.peak_bytes / split.peak_bytes[rank] <= 1, name


def tensor_parallel_layers_are_smaller(rank):
    pairs = mesh(torch.arange(dist.get_world_size()).view(-1, 2), "dp tp")
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    unwaited = torch._C._distributed_c10d._get_work_registry_size
    layer, before = parallelize_module(Layer(), pairs["tp"], plan), unwaited()
    cost = own_cost(layer, optimizer=torch.optim.SGD)
    assert unwaited() == before, "a pass was timed without its last all-reduce"
    assert cost.layer.state_bytes == WEIGHTS
    assert cost.layer.activation_bytes == 4 * ROWS * INNER // 2 + HIDDEN


def ranks_share_their_device_memory(rank):
    alone, _ = dist.new_subgroups(1)
    [[cost]] = balance.measure_layers((Layer(), hidden()), repeats=1, group=alone)
    share = own_cost(Layer()).free_bytes
    assert share * dist.get_world_size() == pytest.approx(cost.free_bytes, rel=0.3)


def bad_parts_raise_on_every_rank(rank):
    good, wrapped = (Layer(), hidden()), DistributedDataParallel(Layer())
    for layer, options, message in [
        (good[0], {}, r"layer is a Layer; give a tuple"),
        (good, {"head": (Layer(),)}, "head has no tensor"),
        ((wrapped, hidden()), {}, "layer is under DDP"),
        (good, {"free_bytes": -1}, "free_bytes is -1"),
        (good, {"meshes": [mesh([0], "dp")]}, "put each of"),
        ((Layer(), hidden().t()), {}, "RuntimeError"),
    ]:
        with pytest.raises(ValueError, match=f"rank 1: .*{message}"):
            balance.measure_layers(layer if rank == 1 else good, **options if rank == 1 else {})


LAYER_COSTS = [
    bytes_of_a_layer,
    the_model_is_left_as_it_was,
    measured_costs_give_the_split,
    real_steps_stay_within_the_predicted_peak,
    tensor_parallel_layers_are_smaller,
    ranks_share_their_device_memory,
    bad_parts_raise_on_every_rank,
]
