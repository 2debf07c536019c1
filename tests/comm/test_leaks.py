"""What is left when groups or ranks have gone."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from support.doubles.nics import with_nics
from support.harness import each_with, layout, on_doubles, outcomes, run
from support.scenarios import Suite, eventually, faults, meet

import hetccl


def holdings():
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "segments": Path("/proc/self/maps").read_text().count("memfd:hetccl"),
    }


def returns_to(before):
    assert eventually(lambda: holdings() == before), (before, holdings())


def made_and_destroyed(launch):
    store = dist.TCPStore("127.0.0.1", launch.port)
    before = holdings()
    dist.init_process_group("hetccl", store=store, rank=launch.rank, world_size=launch.size)
    reserved = hetccl.stats()["reserved_host_bytes"]
    for turn in range(200):
        group = dist.new_group()
        suite = Suite(group, async_op=turn % 2)
        suite.everything(11) if turn % 20 == 1 else suite.all_reduce(11)
        dist.destroy_process_group(group)
        if turn == 20:
            early = holdings()
    assert hetccl.stats()["reserved_host_bytes"] == reserved
    # The peer may have been connecting for its next group, and threads take a moment to end.
    assert all(held <= early[what] + 4 for what, held in holdings().items()), (early, holdings())
    dist.destroy_process_group()
    returns_to(before)


@pytest.mark.parametrize(
    "ranks",
    [
        layout("ab", transport="shm", threads="2"),
        pytest.param(layout("ab", transport="tcp"), marks=pytest.mark.slow),
        pytest.param(layout("aa", library="gloo"), marks=pytest.mark.exhaustive),
    ],
    ids=["shm", "tcp", "gloo"],
)
def test_200_groups_and_then_the_job_leave_nothing(ranks):
    run(made_and_destroyed, ranks, init=False)


def test_device_memory_stays_until_the_peer_has_unmapped_it_and_no_longer():
    run(faults.destroys_ahead_of_its_peer, on_doubles(layout("ab"), "cuda:0 cuda:1"))


def all_killed(rank, folder):
    Suite().everything(9_999)
    tasks = Path("/proc/self/task").iterdir()
    (folder / f"children-{rank}").write_text("".join((t / "children").read_text() for t in tasks))
    maps = Path("/proc/self/maps").read_text().splitlines()
    shared = [line for line in maps if line.split()[1].endswith("s") and "gconv" not in line]
    assert shared
    assert all(line.endswith("(deleted)") for line in shared), shared
    meet()
    os.kill(os.getpid(), signal.SIGKILL)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_killing_every_rank_leaves_no_segment_file_or_proxy(tmp_path):
    own = tmp_path / "own"
    own.mkdir()
    ranks = with_nics(layout("aab", transport="rdma"), tmp_path)
    ranks = each_with(ranks, {"TMPDIR": str(own), "HOME": str(own)})
    assert outcomes(all_killed, ranks, tmp_path) == ([None] * 3, [-signal.SIGKILL] * 3)
    proxies = [pid for file in tmp_path.glob("children-*") for pid in file.read_text().split()]
    assert len(proxies) == 3
    deadline = time.monotonic() + 5
    while any(map(is_running, proxies)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert list(own.iterdir()) == []
