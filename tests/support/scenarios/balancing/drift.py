"""Scenarios in which replicas drift apart, and `find_drift` and `resync` find and repair them."""

import copy
import hashlib
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from hetccl.balance import domain_mesh, find_drift, resync
from hetccl.balance import fingerprint as fingerprinting
from support.scenarios import device, values
from support.scenarios.balancing.reference import ADAM, SGD, corpus, loss_of, network


def nudge(tensor):
    """Changes the tensor's last element by one unit in the last place."""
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
