"""Scenarios for `domain_mesh`, which lays a DeviceMesh out along the domains."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hetccl
from hetccl.balance import domain_mesh, resync
from support.scenarios import device
from support.scenarios.balancing.drift import nudge
from support.scenarios.balancing.reference import (
    SGD,
    corpus,
    loss_of,
    matches_one_process,
    network,
    sharded,
)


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
