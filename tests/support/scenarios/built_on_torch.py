"""Features that PyTorch builds on collectives, each compared with one process on the same batch."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from support.scenarios import device, same, values


def network(seed=0, sparse=False):
    torch.manual_seed(seed)
    layers = [nn.Embedding(50, 32, sparse=sparse), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 31)]
    return nn.Sequential(*layers).to(device())


def loss_of(model, step, ranks):
    tokens = torch.cat([values(rank, 3, torch.int64, step) % 50 for rank in ranks])
    return model(tokens.to(device())).square().mean()


def trained(model, ranks, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    for step in range(steps):
        loss_of(model, step, ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole_parameters(model)


def whole_parameters(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).cpu() for p in model.parameters()]


def alone():
    return trained(network(), range(dist.get_world_size()))


def ddp_with_hooks(rank):
    # Of so high a rank that it loses next to nothing.
    power = powerSGD_hook.PowerSGDState(
        None, matrix_approximation_rank=31, start_powerSGD_iter=2, min_compression_rate=0.1
    )
    hooks = {
        (None, default_hooks.allreduce_hook): 1e-6,
        (None, default_hooks.fp16_compress_hook): 1e-3,
        (None, default_hooks.bf16_compress_hook): 1e-2,
        (power, powerSGD_hook.powerSGD_hook): 1e-2,
    }
    wanted = alone()
    for (state, hook), tolerance in hooks.items():
        # A bucket for each parameter, so that callbacks and the backward pass both make calls.
        model = DistributedDataParallel(network(rank), bucket_cap_mb=1e-5)
        # Wrapped, since a build of torch without NCCL refuses the bfloat16 hook by its name.
        model.register_comm_hook(state, lambda state, bucket, hook=hook: hook(state, bucket))
        got = trained(model, [rank])
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance)


def ddp_options(rank):
    for options in ({"find_unused_parameters": True}, {"static_graph": True}):
        model = DistributedDataParallel(network(rank), **options)
        torch.testing.assert_close(trained(model, [rank]), alone())
    model = DistributedDataParallel(network(rank, sparse=True))
    torch.testing.assert_close(trained(model, [rank]), alone())
    model = DistributedDataParallel(network(rank))
    with Join([model], divide_by_initial_world_size=False):
        trained(model, [rank], torch.optim.SGD(model.parameters(), 0.5), 1 + (rank == 1))
    reference = network()
    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    for step, ranks in enumerate((range(dist.get_world_size()), [1])):
        loss_of(reference, step, ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(whole_parameters(model), whole_parameters(reference))


def only_for_accelerators(rank):
    data = [values(peer, 12 + 4 * peer).view(-1, 4) for peer in range(dist.get_world_size())]
    norm, reference = nn.SyncBatchNorm(4).to(device()), nn.BatchNorm1d(4)
    wanted = reference(torch.cat(data)).split([len(each) for each in data])[rank]
    torch.testing.assert_close(norm(data[rank].to(device())).cpu(), wanted)
    model = FullyShardedDataParallel(network(), use_orig_params=True)
    trained(model, [rank])
    with model.summon_full_params(model):
        torch.testing.assert_close(whole_parameters(model), alone())


def zero_redundancy(rank):
    model = DistributedDataParallel(network(rank))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5, momentum=0.5)
    torch.testing.assert_close(trained(model, [rank], optimizer), alone())
    optimizer.consolidate_state_dict()
    assert rank or len(optimizer.state_dict()["state"]) == 5


def sharded(seed):
    model, mesh = network(seed), init_device_mesh(device().type, (dist.get_world_size(),))
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp_and_checkpoints(rank, folder):
    model, wanted = sharded(0), alone()
    for module in (model[1], model):
        # FSDP then reduces with PREMUL_SUM; the learning rate makes up for the factor.
        module.set_gradient_divide_factor(2 * dist.get_world_size())
    optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
    torch.testing.assert_close(trained(model, [rank], optimizer), wanted)
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "now")
    checkpoint.async_save(model.state_dict(), checkpoint_id=folder / "later").result()
    for name, restored in (("now", sharded(1)), ("later", network(2))):
        state = restored.state_dict()
        checkpoint.load(state, checkpoint_id=folder / name)
        torch.testing.assert_close(whole_parameters(restored), wanted)
    from_first = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state_dict.set_model_state_dict(
        model, {} if rank else network(3).state_dict(), options=from_first
    )
    torch.testing.assert_close(whole_parameters(model), whole_parameters(network(3)))


def redistributions(rank):
    size = dist.get_world_size()
    mesh = init_device_mesh(device().type, (size,))
    parts = [values(peer, 35, torch.int64).view(5, 7) for peer in range(size)]
    tensor = DTensor.from_local(parts[rank].to(device()), mesh, [Partial()])
    for placement in (Shard(0), Shard(1), Replicate()):
        tensor = tensor.redistribute(mesh, [placement])
        same(tensor.full_tensor(), sum(parts))


def compiled_collectives(rank, backend):
    size, world = dist.get_world_size(), dist.group.WORLD

    @torch.compile(backend=backend, fullgraph=True)
    def calls(mine):
        gathered = functional.all_gather_tensor(mine + 1, 0, world)
        share = functional.reduce_scatter_tensor(gathered * (rank + 1), "sum", 0, world)
        swapped = functional.all_to_all_single(share, None, None, world) + 0
        dist.all_reduce(share)
        return share, swapped

    for salt in range(2):
        data = [values(peer, 2 * size, torch.int64, salt) for peer in range(size)]
        shares = [(each + 1) * (size * (size + 1) // 2) for each in data]
        total, swapped = calls(data[rank].to(device()))
        same(total, sum(shares))
        same(swapped, torch.cat([each.view(size, 2)[rank] for each in shares]))


def compiled_with_graph_breaks(rank):
    model = torch.compile(DistributedDataParallel(network(rank)), backend="eager")
    torch.testing.assert_close(trained(model, [rank]), alone())

    @torch.compile(backend="eager")
    def calls(mine):
        dist.all_reduce(mine.mul_(2), async_op=True).wait()
        dist.barrier()
        return mine + 1

    data = [values(peer, 5, torch.int64) for peer in range(dist.get_world_size())]
    same(calls(data[rank].to(device(), copy=True)), 2 * sum(data) + 1)


def everything(rank, folder, compiler="aot_eager"):
    ddp_with_hooks(rank)
    ddp_options(rank)
    zero_redundancy(rank)
    fsdp_and_checkpoints(rank, folder)
    redistributions(rank)
    if device().type != "cpu":
        only_for_accelerators(rank)
    compiled_collectives(rank, compiler)
    compiled_with_graph_breaks(rank)
