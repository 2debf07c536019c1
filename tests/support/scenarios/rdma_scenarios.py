"""What the RDMA proxy must do, on the verbs double and on a real stack alike."""

import logging
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import hetccl
from hetccl.errors import PeerError
from support.scenarios import (
    Suite,
    device,
    meet,
    raises_within,
    reduce_until_it_raises,
    same,
    values,
)


def proxies():
    """The process ids of the RDMA proxies that this process has started."""
    return children(os.getpid(), b"start.py")


def children(pid, script):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
            if int(parent) == pid and script in (process / "cmdline").read_bytes():
                found.append(int(process.name))
        except OSError:
            continue
    return found


def has_ended(pid, seconds=10):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.02)
    return False


def with_warnings(launch, function=None, *arguments):
    """Initialises the world. Returns the function's result, the stats and the warnings."""
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("hetccl").addHandler(handler)
    launch.init()
    result = function(launch.rank, *arguments) if function else Suite().everything(1001)
    return result, hetccl.stats(), warnings


def pose_as_own_host(launch):
    """With `auto`, only ranks of different hosts take rdma."""
    from hetccl.bootstrap import address, listener

    address.network_identity = listener.network_identity = lambda: f"host{launch.rank}"
    # They still meet over loopback, which ranks of several hosts would be refused.
    sys.modules["hetccl.discovery.domains"].ip_address = lambda _: type(
        "", (), {"is_loopback": False}
    )


def on_own_hosts(launch, *arguments):
    pose_as_own_host(launch)
    return with_warnings(launch, *arguments)


def lives_only_with_its_links(launch):
    for _ in range(2):
        launch.init()
        assert proxies() == []
        Suite().all_reduce(100_003)
        Suite(dist.new_group()).ring(11)
        (proxy,) = proxies()
        assert "torch" not in Path(f"/proc/{proxy}/maps").read_text()
        dist.barrier()
        dist.destroy_process_group()
        assert proxies() == []
        kinds = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
        assert not [kind for kind in kinds if "memfd" in kind or "eventfd" in kind], kinds


def wake_ups_when_idle(rank):
    Suite().all_reduce(100_003)
    Suite().ring(11)
    (proxy,) = proxies()

    def switches():
        lines = Path(f"/proc/{proxy}/status").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)

    # A barrier would wake the other's proxy.
    meet("idle")
    time.sleep(2)
    before = switches()
    time.sleep(1)
    woken = switches() - before
    meet("counted")
    return woken


def killed_with_a_forked_child(rank, folder, seconds):
    """Kills rank 1.

    Its proxy must end, though a forked child has inherited the rank's descriptors.
    """
    Suite().all_reduce(1000)
    meet()
    if rank == 1:
        Path(folder, "proxy").write_text(str(proxies()[0]))
        if not os.fork():
            deadline = time.monotonic() + 40
            while time.monotonic() < deadline and Path(folder, "proxy").exists():
                time.sleep(0.1)
            os._exit(0)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    raises_within(seconds, PeerError, "rank 1 on .* died", reduce_until_it_raises)
    assert has_ended(Path(folder, "proxy").read_text())
    Path(folder, "proxy").unlink()
    return "raised"


def synchronizes_with_the_gil(rank, synchronize):
    """Rank 0 waits for its device with the GIL held, as a lazy kernel load can. Rank 1 is late."""
    Suite().all_reduce(100_003)
    tensor = values(rank, 100_003).to(device())
    meet()
    time.sleep(rank)
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        time.sleep(0.3)
        synchronize()
    work.wait()
    same(tensor, values(0, 100_003) + values(1, 100_003))
    return next(iter(dist.group.WORLD.communicator.links.existing().values())).details


def loses_its_proxy(rank, seconds):
    Suite().all_reduce(1000)
    meet()
    if rank == 1:
        time.sleep(0.2)
        os.kill(proxies()[0], signal.SIGKILL)
    cause = r"rank 1 on .* its RDMA proxy \(process \d+\) was killed by signal 9"
    raises_within(seconds, PeerError, cause, reduce_until_it_raises)


def trains_with_forked_workers(rank):
    """DDP on batches from a DataLoader's forked workers gives one process's weights."""
    size, steps = dist.get_world_size(), 4

    def model():
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 256), torch.nn.Tanh(), torch.nn.Linear(256, 4)
        return torch.nn.Sequential(*layers)

    def step(network, batch):
        network.zero_grad()
        network(batch).square().mean().backward()
        with torch.no_grad():
            for weight in network.parameters():
                weight -= 0.1 * weight.grad

    data = [values(peer, steps * 8 * 16).view(steps * 8, 16) for peer in range(size)]
    alone, shared = model(), torch.nn.parallel.DistributedDataParallel(model())
    for _ in range(2):
        loader = torch.utils.data.DataLoader(
            data[rank], batch_size=8, num_workers=1, multiprocessing_context="fork"
        )
        for index, batch in enumerate(loader):
            step(shared, batch)
            step(alone, torch.cat([each[8 * index : 8 * index + 8] for each in data]))
    torch.testing.assert_close(list(shared.parameters()), list(alone.parameters()))
    first = alone[0].weight.detach()
    assert not torch.equal(first, model()[0].weight)
    mine = shared.module[0].weight.detach()
    dist.broadcast(theirs := mine.clone(), 0)
    same(mine, theirs)
