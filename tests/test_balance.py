"""hetccl.balance, against one process. The jobs are few, since starting one is what takes time."""

import contextlib
import copy
import functools
import hashlib
import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import layout, run
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import device, values
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import hetccl
from hetccl.balance import BalancedBatchSampler, Speed, domain_mesh, find_drift, measure, resync
from hetccl.balance import fingerprint as fingerprinting
from hetccl.balance.mesh import arrange
from hetccl.balance.schedule import Schedule, shuffled
from hetccl.balance.speed import fit
from hetccl.balance.split import Cost, shares
from hetccl.communicator import Communicator
from hetccl.pending import Work

IGNORED = -100
# With this seed the last two rows of the first epoch are one with labels and one without.
SEED = 5
SGD = functools.partial(torch.optim.SGD, lr=0.5, momentum=0.5)
ADAM = functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3)

quickly = settings(max_examples=50, deadline=None, derandomize=True, database=None)
cost_lists = st.lists(
    st.builds(Cost, st.integers(0, 30), st.integers(1, 9), st.integers(1, 4)),
    min_size=1,
    max_size=3,
)


@pytest.mark.slow
def test_on_two_equal_domains():
    run(in_turn, layout("abab"), TRAINING + MEASURING + DRIFT + MESH)


def test_on_unequal_domains_that_no_mesh_keeps_in_order():
    run(
        in_turn, layout("abbaaa"), [*MESH, mesh_where_a_torch_sorts_groups, drift_on_two_dimensions]
    )


def in_turn(rank, scenarios):
    for scenario in scenarios:
        scenario(rank)


# Training


def corpus(samples):
    """Rows have different numbers of labels, and every third has none."""
    inputs = values(0, samples * 5 * 4).view(samples, 5, 4)
    labels = values(1, samples * 5, torch.int64).remainder(4).view(samples, 5)
    lengths = torch.tensor([0 if row % 3 == 0 else 1 + row % 5 for row in range(samples)])
    return inputs, labels, labels.masked_fill(torch.arange(5) >= lengths[:, None], IGNORED)


def network(*extra):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), *extra).to(device())


def sharded(model, mesh=None):
    mesh = mesh or dist.init_device_mesh(device().type, (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def loss_of(model, inputs, labels):
    return cross_entropy(model(inputs.to(device())).flatten(0, 1), labels.to(device()).flatten())


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def matches_one_process(model, make_optimizer, by_token, *, epochs=1, workers=0, **options):
    """Two steps of 19 samples and one of 2, in which most ranks have nothing."""
    rank, (inputs, dense, ragged) = dist.get_rank(), corpus(40)
    labels = ragged if by_token else dense
    data = TensorDataset(inputs, labels, torch.arange(40))
    speed = Speed(10 * (1 + rank % 3) ** 2, 0.01 * rank)
    sampler = BalancedBatchSampler(data, 19, speed, seed=SEED, **options)
    assert len(set(sampler.shares)) > 1
    context = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(data, batch_sampler=sampler, **context)
    count = (lambda batch: (batch[1] != IGNORED).sum()) if by_token else None
    alone = network()
    optimizer, reference = make_optimizer(model.parameters()), make_optimizer(alone.parameters())
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        global_batches = torch.tensor(shuffled(40, SEED, epoch).tolist()).split(19)
        passes = 0
        for step, rows in zip(
            sampler.steps(loader, model, count=count), global_batches, strict=True
        ):
            reported = torch.zeros((), device=device())
            for (some_inputs, some_labels, indices), weigh in step:
                assert len(indices) <= options.get("max_batch_size", 19)
                loss = weigh(loss_of(model, some_inputs, some_labels))
                loss.backward()
                reported += loss.detach()
                passes += 1
            wanted = loss_of(alone, inputs[rows], labels[rows])
            wanted.backward()
            dist.all_reduce(reported, dist.ReduceOp.AVG)
            torch.testing.assert_close(reported, wanted.detach())
            for each in (optimizer, reference):
                each.step()
                each.zero_grad()
        assert passes == len(loader)
    for got, wanted in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(whole(got), wanted, rtol=1e-4, atol=1e-5)
    return optimizer


def under_ddp(rank):
    def wrapped():
        return DistributedDataParallel(network(), gradient_as_bucket_view=True)

    matches_one_process(wrapped(), SGD, False, epochs=2, workers=int(rank == 0))
    matches_one_process(wrapped(), ADAM, True, accumulation=2)
    model, reductions = wrapped(), []

    def counting_hook(_, bucket):
        reductions.append(bucket.index())
        work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, counting_hook)
    matches_one_process(model, SGD, True, accumulation=3, max_batch_size=1 + rank % 2 * 2)
    assert reductions == [0, 0, 0]


def under_fsdp2(rank):
    matches_one_process(sharded(network()), SGD, False, accumulation=2, max_batch_size=3)
    # Some passes of the full steps have no sample either.
    matches_one_process(sharded(network()), SGD, True, accumulation=6)


def what_each_rank_is_given(rank):
    size = dist.get_world_size()
    sampler = BalancedBatchSampler(range(100), 8 * size - 4, Speed(1 if rank == 1 else 2))
    assert sampler.shares == tuple(4 if each == 1 else 8 for each in range(size))
    first = list(sampler)
    everyone = [None] * size
    dist.all_gather_object(everyone, [index for batch in first for index in batch])
    assert sorted(itertools.chain(*everyone)) == list(range(100))
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first
    assert list(BalancedBatchSampler(range(100), 28, Speed(1), seed=-1)) != first

    in_order = BalancedBatchSampler(
        range(2 * size + 1), size, Speed(1), shuffle=False, drop_last=True
    )
    assert list(in_order) == [[rank], [size + rank]]
    assert len(in_order) == 2
    assert not list(BalancedBatchSampler([], 4, Speed(1)))

    pair = dist.new_group([1, 2])
    if rank in (1, 2):
        sampler = BalancedBatchSampler(range(6), 6, Speed(rank), shuffle=False, group=pair)
        ((batch, weigh),) = next(
            sampler.steps(DataLoader(range(6), batch_sampler=sampler), count=len)
        )
        assert batch.tolist() == ([0, 1] if rank == 1 else [2, 3, 4, 5])
        assert weigh(torch.tensor(3.0)).item() == pytest.approx(2 * rank)
    else:
        with pytest.raises(ValueError, match=f"rank {rank} is not in the group"):
            BalancedBatchSampler(range(6), 6, Speed(1), group=pair)


def a_bad_sampler_on_one_rank_raises_on_all(rank):
    good = {"dataset": range(50), "global_batch_size": 20, "speed": Speed(1)}
    for bad, pattern in [
        ({"speed": Speed(math.nan)}, "rank 1: speed is .*nan.*; give a finite rate"),
        ({"speed": 3.0}, "rank 1: speed is 3.0; give measure's result"),
        ({"max_batch_size": 0}, "rank 1: max_batch_size is 0; give an integer of at least 1"),
        ({"accumulation": 1.5}, "rank 1: accumulation is 1.5"),
        ({"dataset": iter(())}, r"rank 1: TypeError.*len\(\)"),
        ({"dataset": range(49)}, "length is 50 on rank 0, but 49 on rank 1"),
        ({"seed": 1}, "seed is 0 on rank 0, but 1 on rank 1"),
        ({"replica": 9}, "replicas are {0: 0, 1: 9, .*no gap"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            BalancedBatchSampler(**{**good, **(bad if rank == 1 else {})})
    with pytest.raises(
        ValueError, match=r"is 20, .* \[1, 2, 3, 4\] .* holds 10; use accumulation=2"
    ):
        BalancedBatchSampler(**good, max_batch_size=rank + 1)
    with pytest.raises(ValueError, match="use accumulation=20 or less"):
        BalancedBatchSampler(**good, accumulation=21)

    sampler = BalancedBatchSampler(**good)
    loader = DataLoader(range(50), batch_sampler=sampler)
    with pytest.raises(ValueError, match="rank 1: the loader has another sampler"):
        sampler.steps(DataLoader(range(50)) if rank == 1 else loader)
    with pytest.raises(ValueError, match="rank 1: in_order=False"):
        sampler.steps(DataLoader(range(50), batch_sampler=sampler, in_order=rank != 1))
    with pytest.raises(ValueError, match="count is None on rank 0, but given on rank 1"):
        sampler.steps(loader, count=len if rank == 1 else None)
    with pytest.raises(ValueError, match=r"rank 2: count gave \[-1.0\]"):
        next(sampler.steps(loader, count=lambda _: -1 if rank == 2 else 1))
    ((_, weigh),) = next(sampler.steps(loader, count=lambda _: 0))
    assert weigh(torch.tensor(math.nan)).item() == 0
    sampler.set_epoch(rank // 3)
    with pytest.raises(ValueError, match="epoch is 0 on rank 0, but 1 on rank 3"):
        sampler.steps(loader)


TRAINING = [
    under_ddp,
    under_fsdp2,
    what_each_rank_is_given,
    a_bad_sampler_on_one_rank_raises_on_all,
]


# Measuring


class Pretence:
    """A clock that sees queued work only once it is waited for, and on which peers are late."""

    def __init__(self):
        self.now = self.queued = 0.0
        self.waits = 0

    def synchronize(self, _=None):
        self.now, self.queued = self.now + self.queued, 0.0

    def wait_for_peers(self):
        self.synchronize()
        self.now, self.waits = self.now + 1000, self.waits + 1

    @contextlib.contextmanager
    def installed(self):
        start, wait, finished = Communicator.collective, Work.wait, []

        def late_start(*arguments, **options):
            self.wait_for_peers()
            return start(*arguments, **options)

        def late_finish(work, *arguments, **options):
            if work not in finished:
                finished.append(work)
                self.wait_for_peers()
            return wait(work, *arguments, **options)

        with (
            mock.patch("hetccl.balance.stopwatch.perf_counter", lambda: self.now),
            mock.patch.object(torch.get_device_module(device()), "synchronize", self.synchronize),
            mock.patch.object(Communicator, "collective", late_start),
            mock.patch.object(Work, "wait", late_finish),
        ):
            yield


def speed_is_the_ranks_own(rank, wrap):
    model, clock = wrap(network(nn.BatchNorm1d(5), nn.Dropout())), Pretence()
    inputs, labels, _ = corpus(9)
    # Twice, so that the gradients are views of the buckets that DDP keeps.
    for _ in range(2):
        loss_of(model, inputs[rank:], labels[rank:]).backward()
    gradients = [whole(each.grad).clone() for each in model.parameters()]
    buffers = [each.clone() for each in model.buffers()]
    calls = itertools.count()

    def run_pass(size):
        # Slow at first, as a real model is, and once more later.
        clock.queued += 0.25 + (rank + 1) * size / 8 + (50 if next(calls) in (0, 1, 2, 7) else 0)
        loss_of(model, inputs[:size], labels[:size]).backward()
        clock.queued += 0.25

    torch.manual_seed(rank)
    with clock.installed():
        speed = measure(model, run_pass, (2, 4 + rank), repeats=3)
    assert clock.waits >= 10
    assert speed.samples_per_second == pytest.approx(8 / (rank + 1))
    assert speed.fixed_seconds == pytest.approx(0.5)

    drawn = torch.rand(3, device=device())
    torch.manual_seed(rank)
    assert torch.equal(drawn, torch.rand(3, device=device()))
    assert all(map(torch.equal, [whole(each.grad) for each in model.parameters()], gradients))
    assert all(map(torch.equal, model.buffers(), buffers))


def measuring_ddp_and_fsdp2(rank):
    speed_is_the_ranks_own(rank, lambda m: DistributedDataParallel(m, gradient_as_bucket_view=True))
    speed_is_the_ranks_own(rank, sharded)


def a_failed_measurement_leaves_no_trace(rank):
    model, methods = network(), dict(vars(type(dist.group.WORLD)))
    with pytest.raises(ValueError, match="rank 0: a batch size is 0"):
        measure(model, print, (rank, 8))
    with pytest.raises(ValueError, match="number of batch sizes is 1 on rank 0, but 2 on rank 1"):
        measure(model, print, range(1, 2 + rank))

    def run_out_of_memory(size):
        loss_of(model, *corpus(size)[:2]).backward()
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        measure(model, run_out_of_memory, [2])
    assert all(each.grad is None for each in model.parameters())
    assert vars(type(dist.group.WORLD)) == methods


MEASURING = [measuring_ddp_and_fsdp2, a_failed_measurement_leaves_no_trace]


# Drift


def nudge(tensor):
    """The last element, by one unit in the last place."""
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    local.detach().view(torch.int32).view(-1)[-1] += 1


def drift_under_ddp(rank):
    model = network(nn.BatchNorm1d(5))
    model.register_buffer("mask", torch.arange(7, device=device()) % 2 == 0)
    model = DistributedDataParallel(model)
    master = nn.Parameter(torch.ones(3, device=device()))
    optimizers = ADAM(model.parameters()), SGD([master])
    inputs, labels, _ = corpus(9)
    (loss_of(model, inputs[rank:], labels[rank:]) + master.sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
        # Ranks of different vendors may differ already.
        resync(model, optimizer)
    assert find_drift(model, *optimizers) == {}
    others = list(range(1, dist.get_world_size()))
    statistics = {"module.3.running_mean": others, "module.3.running_var": others}
    assert resync(model, running_stats=True) == statistics

    state = [model.state_dict(), *(each.state_dict()["state"] for each in optimizers), master.data]
    before, first, last = copy.deepcopy(state), model.module[0], model.module[2]
    with torch.no_grad():
        if rank == 0:
            first.bias[2] = math.nan
            optimizers[0].state[last.bias]["step"] += 1
        if rank == 1:
            first.weight[[0, 1]] = first.weight[[1, 0]]
            model.module.mask[6] = False
            nudge(master)
        if rank in (1, 3):
            nudge(optimizers[0].state[last.weight]["exp_avg"])
    wanted = {
        "module.0.bias": [0],
        "module.0.weight": [1],
        "module.mask": [1],
        "module.2.weight:exp_avg": [1, 3],
        "module.2.bias:step": [0],
        "optimizer1.param0": [1],
    }
    assert find_drift(model, *optimizers) == wanted
    assert set(find_drift(model, optimizers[0], ignore=["*.0.*", "module.2.bias"])) == {
        "module.mask",
        "module.2.weight:exp_avg",
    }
    assert resync(model, *optimizers) == wanted
    torch.testing.assert_close(state, before, rtol=0, atol=0)
    assert find_drift(model, *optimizers, running_stats=True) == {}


def drift_in_a_subgroup_and_bad_calls(rank):
    pair, model = dist.new_group([1, 2]), network()
    if rank in (1, 2):
        wrapped = DistributedDataParallel(network(), process_group=pair)
        nn.init.constant_(wrapped.module[0].bias, rank)
        assert resync(wrapped) == {"module.0.bias": [2]}
        assert wrapped.module[0].bias.tolist() == [1] * 6
    with pytest.raises(ValueError, match="rank 1: give a module and then its optimisers, not Seq"):
        find_drift(model, *([[]] if rank == 1 else []))
    with pytest.raises(ValueError, match="is find_drift on rank 0, but resync on rank 1"):
        (resync if rank else find_drift)(model)
    model.register_buffer("cache", torch.zeros(1 + rank // 2, device=device()))
    with pytest.raises(ValueError, match=r"0 has cache .* \[1\] where rank 2 has cache .* \[2\]"):
        resync(model)
    assert resync(model, ignore="cache") == {}
    model.cache = torch.eye(2).to_sparse()
    with pytest.raises(ValueError, match="cache is sparse"):
        find_drift(model)


def drift_on_two_dimensions(rank):
    mesh = domain_mesh({"inner": 2})
    model, data = nn.Module(), values(0, 12).to(device())
    for name, placements in {"both": [Replicate()] * 2, "neither": [Shard(0)] * 2}.items():
        tensor = distribute_tensor(data.clone(), mesh, placements, src_data_rank=None)
        model.register_buffer(name, tensor)
    # The winning copy then starts from neither the first row nor the first column.
    outvoted = sorted({*mesh.mesh[0].tolist(), mesh.mesh[1, 0].item()})
    if rank in outvoted:
        model.both.to_local().add_(1 + rank)
        nudge(model.neither)
    assert resync(model) == {"both": outvoted}
    assert torch.equal(model.both.to_local(), data)


def the_device_fingerprints_as_numpy_does(rank):
    # Longer than one chunk.
    data = values(rank, (5 if device().type == "cpu" else 300) * 2**14 + 5)
    words = data.numpy().view(np.int16)
    weights = np.resize(fingerprinting._weights(torch.device("cpu")).numpy(), len(words))
    sums = np.add.reduceat(words * weights, range(0, len(words), 2**14))
    digest = hashlib.blake2b(sums.tobytes(), digest_size=8).digest()
    wanted = int.from_bytes(digest, "little") >> 1
    assert fingerprinting.fingerprints([data.to(device())]) == [wanted]


DRIFT = [the_device_fingerprints_as_numpy_does, drift_under_ddp, drift_in_a_subgroup_and_bad_calls]


# The mesh


def checked_mesh(inside):
    mesh, own = domain_mesh(inside), hetccl.stats()
    assert mesh.device_type == device().type
    assert mesh.mesh_dim_names == ("replicate", *inside)
    assert sorted(mesh.mesh.flatten().tolist()) == list(range(dist.get_world_size()))
    for name in inside:
        assert list(hetccl.stats(mesh.get_group(name))["domains"]) == [own["domain"]]
    return mesh


def hsdp_trains_and_resyncs(rank, mesh):
    model, across = sharded(network(), mesh), mesh.get_group("replicate")
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        optimizer = matches_one_process(model, SGD, True, accumulation=2)
    # One for each of two sharded modules in each of three steps, however many passes those have.
    assert sum(call.kwargs.get("group") is across for call in all_reduce.call_args_list) == 6

    resync(model, optimizer)
    momentum = optimizer.state[model[2].weight]["momentum_buffer"]
    tensors = [model[0].weight, model[2].bias, momentum]
    before = [each.to_local().clone() for each in tensors]
    culprits = mesh.mesh[1].tolist()
    if rank == culprits[1]:
        nudge(model[0].weight)
    if rank in culprits:
        nudge(model[2].bias)
        nudge(momentum)
    with torch.no_grad():
        loss_of(model, *corpus(2)[:2])
    wanted = {"0.weight": culprits[1:], "2.bias": culprits, "2.weight:momentum_buffer": culprits}
    assert resync(model, optimizer) == wanted
    assert all(map(torch.equal, [each.to_local() for each in tensors], before))


def hsdp_and_tensor_parallel(rank):
    mesh = checked_mesh({"inner": -1})
    assert mesh.shape == (dist.get_world_size() // 2, 2)
    hsdp_trains_and_resyncs(rank, mesh)

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(), mesh["inner"], plan)
    place = tuple(mesh.get_coordinate())
    if place_in_groups_is_the_coordinate(mesh):
        # The ranks of a replica have different speeds, and must still get the same samples.
        model = sharded(model, mesh["replicate"])
        matches_one_process(model, SGD, True, accumulation=2, replica=place[0])
    else:
        assert "sort_ranks" not in dist.new_group.__doc__
        inputs = corpus(3)[0].to(device())
        torch.testing.assert_close(model(inputs), network()(inputs))


def place_in_groups_is_the_coordinate(mesh):
    in_groups = tuple(mesh.get_local_rank(dim) for dim in range(mesh.ndim))
    agrees = torch.tensor(in_groups == tuple(mesh.get_coordinate()))
    dist.all_reduce(agrees, dist.ReduceOp.MIN)
    return agrees.item()


def mesh_where_a_torch_sorts_groups(rank):
    new_group = dist.new_group
    with (
        mock.patch.object(dist, "new_group", new_group if rank else lambda ranks: new_group(ranks)),
        mock.patch("hetccl.balance.mesh.warn_once") as warn,
    ):
        mesh = checked_mesh({"inner": 2})
    assert "give each domain consecutive ranks" in warn.call_args.args[0]
    assert not place_in_groups_is_the_coordinate(mesh)
    hsdp_trains_and_resyncs(rank, mesh)


def a_bad_mesh_raises_on_all(rank):
    with pytest.raises(ValueError, match=r"blocks of 4 ranks, but domain '.*' has 2;.* divides 2"):
        domain_mesh({"shard": 2, "tp": 2})
    with pytest.raises(ValueError, match=r"is \[\('tp', 2\)\] on rank 0, but .*1\)\] on rank 1"):
        domain_mesh({"tp": 1 if rank == 1 else 2})
    for bad, pattern in [
        (2, "inside is 2; give names and sizes"),
        ({"tp": 0}, "the size of 'tp' is 0"),
        ({"shard": -1, "tp": -1}, "inside is .*; give -1 for one size at most"),
        ({"replicate": 2}, "the dimensions are named .*; give distinct strings"),
    ]:
        with pytest.raises(ValueError, match=f"rank 1: {pattern}"):
            domain_mesh(bad if rank == 1 else {"tp": 2})


MESH = [a_bad_mesh_raises_on_all, hsdp_and_tensor_parallel]


# The parts that need no job


@quickly
@given(cost_lists, st.integers(1, 3), st.data())
def test_no_split_within_the_caps_finishes_sooner(costs, passes, data):
    total = data.draw(st.integers(1, passes * sum(cost.cap for cost in costs)))

    def seconds(split):
        pairs = zip(costs, split, strict=True)
        return max(
            passes * cost.fixed + max(share, passes) * cost.per_sample for cost, share in pairs
        )

    within_caps = itertools.product(*(range(passes * cost.cap + 1) for cost in costs))
    possible = [split for split in within_caps if sum(split) == total]
    chosen = tuple(shares(total, passes, costs))
    assert chosen in possible
    assert seconds(chosen) == min(map(seconds, possible))


@quickly
@given(cost_lists, st.integers(1, 3), st.integers(0, 60), st.data())
def test_each_step_takes_its_global_batch_once_in_equally_many_passes(costs, passes, samples, data):
    size = data.draw(st.integers(passes, passes * sum(cost.cap for cost in costs)))
    order = shuffled(samples, size, passes).tolist()
    assert sorted(order) == list(range(samples))
    taken, shapes = [[] for _ in range(0, samples, size)], set()
    for replica, cost in enumerate(costs):
        schedule = Schedule(samples, size, passes, costs, replica)
        batches = list(schedule.micro_batches(order))
        assert len(batches) == schedule.passes
        assert all(1 <= len(batch) <= cost.cap for batch in batches)
        shapes.add(tuple((step.total, len(step.sizes)) for step in schedule))
        for step, rows in zip(schedule, taken, strict=True):
            for counted in step.sizes:
                batch = batches.pop(0)
                assert len(batch) == max(counted, 1)
                rows += batch[:counted]
    assert taken == [order[start : start + size] for start in range(0, samples, size)]
    (shape,) = shapes
    assert [total for total, _ in shape] == [len(rows) for rows in taken]


def test_noise_never_gives_a_negative_time():
    assert fit({2: 1.0, 8: 0.5}) == Speed(16)
    assert fit({2: 0.25, 8: 4.0}) == Speed(2)
    assert fit({4: 2.0}) == Speed(2)


def test_a_mesh_of_16_8_and_8_ranks():
    domains = {"a": [*range(8), *range(16, 24)], "b": range(8, 16), "c": range(24, 32)}
    ranks = arrange(domains, {"shard": -1, "tp": 2})
    assert torch.equal(ranks, torch.arange(32, dtype=torch.int).view(4, 4, 2))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int8, torch.complex64, torch.float8_e4m3fn]
)
def test_a_fingerprint_follows_the_bits_and_their_places(dtype):
    count = 9 * 2**14 + 3
    base = values(0, count).mul(20).to(dtype)
    variants = [base, base[:-1], base[:0]]
    for place in (0, 2**14, count - 1):
        flipped, swapped = base.clone(), base.clone()
        flipped.view(torch.uint8)[(place + 1) * dtype.itemsize - 1] ^= 0x80
        swapped[place], swapped[2**15] = base[2**15], base[place]
        variants += [flipped, swapped]
    assert len(set(fingerprinting.fingerprints(variants))) == len(variants)

    transposed, strided, single = base[:12].view(3, 4).T, base[1::2], base[5::count]
    dense = [transposed.contiguous(), strided.clone(), base[5].clone()]
    assert fingerprinting.fingerprints([transposed, strided, single]) == (
        fingerprinting.fingerprints(dense)
    )


@pytest.mark.parametrize(
    "kernel",
    [
        mock.Mock(side_effect=NotImplementedError("no such kernel")),
        lambda tensor, dim: torch.sum(tensor.double(), dim).long(),
    ],
    ids=["missing", "floating"],
)
def test_a_device_without_exact_integer_sums_is_not_trusted(kernel):
    adds_exactly = fingerprinting.adds_exactly.__wrapped__
    assert adds_exactly(torch.device("cpu"))
    with mock.patch.object(torch.Tensor, "sum", kernel):
        assert not adds_exactly(torch.device("cpu"))
