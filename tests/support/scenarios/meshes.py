"""Device meshes that outlive the world in which they were made."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from hetccl import elastic
from support.scenarios import device
from support.scenarios.faults import raised_by
from support.scenarios.regrouping import grow_to


def sharded_on_a_new_mesh():
    """Checks a mesh of the whole world, and returns a tensor that is sharded on it."""
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    whole = torch.arange(6.0, device=device(), requires_grad=True)
    # The result of an operation gets its mesh from a cache of DTensor's.
    doubled = DTensor.from_local(whole, mesh, [Replicate()]) * 2
    sharded = doubled.redistribute(placements=[Shard(0)])
    assert sharded.to_local().equal(2 * whole.chunk(mesh.size())[dist.get_rank()])
    assert sharded.full_tensor().equal(2 * whole)
    # On a GPU, autograd's thread has caches of its own.
    (sharded * sharded).full_tensor().sum().backward()
    assert whole.grad.equal(8 * whole)
    return sharded


def ranks_change_places(launch, place):
    launch.init()
    old = sharded_on_a_new_mesh()
    dist.barrier()
    if launch.rank == 0:
        dist.destroy_process_group()
        elastic.join(place)
    else:
        elastic.shrink()
        grow_to(2, place)
    assert dist.get_rank() == 1 - launch.rank
    # In this world the old tensor's halves would be gathered in the wrong order.
    raised_by(RuntimeError, "resolve the process group", old.full_tensor)
    sharded_on_a_new_mesh()
    dist.barrier()
