"""HSDP under the real torchft, with hetccl inside each replica and between the replicas."""

import importlib.util
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.harness import layout, run, store_of
from support.scenarios import values
from support.scenarios.faults import raised_by
from support.scenarios.regrouping import barrier, die, results_without
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hetccl.errors import HetcclError, PeerError

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="needs torchft")

SHARDS, ROWS, FATAL_STEP, TIMEOUT = 2, 4, 3, timedelta(seconds=30)


def model_and_optimizer(wrap=lambda model: model):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 10), torch.nn.Tanh(), torch.nn.Linear(10, 2)
    model = wrap(torch.nn.Sequential(*layers).double())
    return model, torch.optim.SGD(model.parameters(), 0.1)


def loss_of(model, step, process):
    rows = values(process, ROWS * 8, torch.float64, salt=step).view(ROWS, 8)
    return (model(rows[:, :6]) - rows[:, 6:]).square().mean()


def replica_rank(launch, lighthouse):
    """Replica 0 runs throughout, 1 is killed in a backward pass, and 2 starts after that."""
    from torchft import Manager, Optimizer
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.process_group import ManagedProcessGroup

    from hetccl.elastic.torchft import ProcessGroupHetccl

    (replica, rank), shared = divmod(launch.rank, SHARDS), store_of(launch, "shared")
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared.set(f"port/{replica}", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(shared.get(f"port/{replica}")))
    dist.init_process_group("hetccl", store=store, rank=rank, world_size=SHARDS)
    mesh = init_device_mesh("cpu", (SHARDS,))
    model, inner = model_and_optimizer(lambda model: fully_shard(model, mesh=mesh))
    barrier(launch, "imported", range(launch.size))
    if replica == 2:
        shared.wait(["alone"])
    group = ProcessGroupHetccl(TIMEOUT)

    def shards():
        return [parameter.to_local().detach() for parameter in model.parameters()]

    def load(saved):
        for own, theirs in zip(shards(), saved, strict=True):
            own.copy_(theirs)

    manager = Manager(
        group, load, shards, min_replica_size=1, use_async_quorum=False, timeout=TIMEOUT,
        rank=rank, world_size=SHARDS, store_addr="127.0.0.1", store_port=store.port,
        lighthouse_addr=lighthouse, replica_id=str(replica), hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")), init_sync=False,
    )  # fmt: skip
    managed, optimizer = ManagedProcessGroup(manager), Optimizer(manager, inner)

    def between_replicas(gradient):
        if replica == 1 and len(company) == FATAL_STEP:
            barrier(launch, "dying", [2, 3])
            die()
        dist.all_reduce(gradient, dist.ReduceOp.AVG, managed)

    model.set_all_reduce_hook(between_replicas)
    # The steps that this rank committed with another replica, and the errors of those it did not.
    company, errors = [], []
    while len(company) < (FATAL_STEP if replica == 0 else 0) + 3 + 9 * (replica == 1):
        optimizer.zero_grad()
        step = manager.current_step()
        loss_of(model, step, launch.rank).backward()
        optimizer.step()
        if manager.current_step() == step:
            errors.append(type(group.errored()).__name__)
        else:
            shared.set(f"made/{step}/{launch.rank}", "")
            if manager.num_participants() == 2:
                company.append(step)
            elif errors:
                shared.set("alone", "")
                time.sleep(0.05)
    barrier(launch, "trained", [0, 1, 4, 5])
    steps = range(manager.current_step())
    made_by = [[p for p in range(6) if shared.check([f"made/{s}/{p}"])] for s in steps]
    weights = [parameter.full_tensor().detach() for parameter in model.parameters()]
    manager.shutdown(wait=False)
    group.shutdown()
    return made_by, errors, weights


@pytest.mark.slow
def test_hsdp_loses_a_replica_and_heals_a_new_one():
    from torchft.coordination import LighthouseServer

    server = LighthouseServer("127.0.0.1:0", 1, join_timeout_ms=5000, heartbeat_timeout_ms=1500)
    address = f"http://127.0.0.1:{server.address().rpartition(':')[2]}"
    try:
        results = results_without({2, 3}, replica_rank, layout("aabbcc"), address, limit=150)
    finally:
        server.shutdown()
    made_by, errors, _ = results[0]
    assert errors[0] == "PeerError"
    assert made_by.count([0, 1, 2, 3]) == FATAL_STEP and made_by[-3:] == [[0, 1, 4, 5]] * 3
    assert [0, 1] in made_by
    model, optimizer = model_and_optimizer()
    for step, processes in enumerate(made_by):
        optimizer.zero_grad()
        torch.stack([loss_of(model, step, process) for process in processes]).mean().backward()
        optimizer.step()
    for _, _, weights in results:
        torch.testing.assert_close(weights, list(model.parameters()), rtol=0, atol=1e-12)


def aborted_and_configured_again(launch):
    from hetccl.elastic.torchft import ProcessGroupHetccl

    group, rank = ProcessGroupHetccl(TIMEOUT), launch.rank
    for quorum in range(3):
        group.configure(f"127.0.0.1:{launch.port}/{quorum}", "replica", rank, 2)
        assert (group.errored(), group.size()) == (None, 2)
        mine = torch.arange(3) * (rank + 1) + quorum
        group.allreduce([mine], dist.ReduceOp.SUM).wait()
        assert mine.tolist() == [2 * quorum + 3 * index for index in range(3)]
        barrier(launch, f"reduced {quorum}", range(2))
        if quorum == 1:
            if rank:
                group.abort()
            else:
                raised_by(PeerError, "rank 1 .* aborted", lambda: group.barrier().wait())
            assert isinstance(group.errored(), HetcclError)
    group.shutdown()


@pytest.mark.exhaustive
def test_an_abort_is_an_error_until_the_next_quorum():
    run(aborted_and_configured_again, layout("ab"), init=False)
