"""`hetccl doctor` on the dumps of real jobs that have a late rank or a slow link, or neither."""

import ctypes
import os
import re
import time
from itertools import combinations
from statistics import median

import pytest
import torch
import torch.distributed as dist
from network import address, network
from support.doubles import nvrtc
from support.harness import layout, on_doubles, run, running_late
from support.namespaces import NEW_NETWORK, command, two_hosts
from support.scenarios import Suite, meet, poison, same, watching
from support.scenarios.graphs import pattern
from support.scenarios.watching import STEPS, doctor, set_clocks_apart, timeline_of

import hetccl

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
HOST = os.uname().nodename


def assert_late(report, ranks):
    assert f"Habitually late: {', '.join(f'rank {r} on {HOST}' for r in ranks)}\n" in report
    assert 110 < int(re.search(r"was (\d+) ms late", report)[1]) < 200, report
    assert "Slow link" not in report and "Culprit" not in report


@pytest.mark.parametrize(
    "ranks",
    [
        layout("aab"),
        pytest.param(layout("aaaa", library="builtin"), marks=exhaustive),
        pytest.param(layout("abc", transport="tcp"), marks=exhaustive),
    ],
)
def test_a_rank_that_is_150_ms_late_at_every_step_is_named_and_drawn(ranks, tmp_path, capsys):
    waits = run(watching.trains, ranks, tmp_path, 1)
    assert waits[0][1] > 0.1 * STEPS > 3 * sum(waits[1].values())
    set_clocks_apart(tmp_path)
    status, report = doctor(tmp_path, capsys, "--timeline", tmp_path / "trace.json")
    assert status == 1
    assert_late(report, [1])
    early, late, *_ = timeline_of(tmp_path / "trace.json").values()
    assert [each["name"] for each in late] == ["all_reduce"] * (STEPS + 1)
    pairs = list(zip(early, late, strict=True))
    assert 110e3 < median(other["ts"] - one["ts"] for one, other in pairs) < 200e3


@nvrtc.needs_compiler
@pytest.mark.parametrize(
    ("domains", "devices", "how", "named"),
    [
        ("ab", "cuda:0 cuda:1", "graph", [1]),
        pytest.param("aab", "cuda:0 cuda:1 cuda:2", "host", [1], marks=exhaustive),
        pytest.param("ab", "cuda:0 cuda:1", "stream", [1], marks=exhaustive),
        pytest.param("ab", "cpu cuda:0", "stream", [1], marks=exhaustive),
        pytest.param("ab", "cuda:0 cpu", "host", [1], marks=exhaustive),
        pytest.param("aab", "cuda:0 cuda:1 cuda:2", "stream", [0, 1], marks=exhaustive),
    ],
)
def test_a_late_gpu_is_named_though_its_host_runs_ahead(
    domains, devices, how, named, tmp_path, capsys
):
    ranks = running_late(on_doubles(layout(domains), devices))
    waits = run(watching.trains, ranks, tmp_path, 1, how)
    on_time = len(domains) - 1 if len(domains) > 2 else 0
    assert 0.1 * STEPS < sum(waits[on_time].values()) < 0.25 * STEPS
    assert sum(waits[1].values()) < 0.05 * STEPS
    set_clocks_apart(tmp_path)
    _, report = doctor(tmp_path, capsys)
    assert_late(report, named)
    assert ("A library joins" in report) == (len(named) > 1)


@exhaustive
def test_a_late_host_is_named_where_the_library_makes_the_whole_call(tmp_path, capsys):
    run(watching.trains, running_late(on_doubles(layout("aa"), "cuda:0 cuda:1")), tmp_path, 1)
    assert_late(doctor(tmp_path, capsys)[1], [1])


def passes_lateness_on(rank, folder):
    """Rank 3 holds up rank 2 in their group, which holds up rank 1 by a send, and that rank 0."""
    last, first = dist.new_group([2, 3]), dist.new_group([0, 1])
    for _ in range(STEPS):
        time.sleep(0.15 * (rank == 3))
        if rank >= 2:
            Suite(last).all_reduce(10)
        if rank in (1, 2):
            dist.send(poison(3), 1) if rank == 2 else dist.recv(poison(3), 2)
        if rank < 2:
            Suite(first, async_op=True).all_gather(10)
    hetccl.dump(folder)
    meet()


def test_ranks_that_only_wait_for_the_late_one_are_not_named(tmp_path, capsys):
    run(passes_lateness_on, layout("abcd"), tmp_path)
    _, report = doctor(tmp_path, capsys, "--timeline", tmp_path / "trace.json")
    assert_late(report, [3])
    assert "No collective ties ranks 2, 3" in report
    receives = [e for e in timeline_of(tmp_path / "trace.json")[1] if e["name"] == "recv from 2"]
    assert len(receives) == STEPS and median(e["args"]["ms_waited"] for e in receives) > 100


def keeps_reducing(rank, seconds, calls, pause=0.0):
    """Makes all-reduces of 16 MiB for at least so long, and at least so many."""
    count, members = 4 << 20, range(dist.get_world_size())
    own, wanted = pattern(rank, count, 0), sum(pattern(each, count, 0) for each in members)
    tensor, goes_on, deadline = poison(count), torch.ones(1), time.monotonic() + seconds
    while goes_on.item():
        calls -= 1
        time.sleep(pause)
        dist.all_reduce(tensor.copy_(own))
        same(tensor, wanted)
        dist.all_reduce(goes_on.fill_(calls > 0 or time.monotonic() < deadline))


def meets_a_change(launch, hosts, folder, change):
    """The change is to rank 1: to its link with rank 0, or to its pace."""
    rank = launch.rank
    with open(f"/run/netns/{hosts[rank]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), NEW_NETWORK) == 0
    dist.init_process_group(
        "hetccl", f"tcp://{address(0)}:29500", rank=rank, world_size=launch.size
    )
    keeps_reducing(rank, 2, 30)
    hetccl.dump(folder / "before")
    if (rank == 1 and "way" in change) or (rank == 0 and change == "both ways"):
        command(f"tc qdisc replace dev to{1 - rank} root tbf rate 200mbit burst 256kb latency 50ms")
    keeps_reducing(
        rank, 2, 5 if "way" in change else STEPS, pause=0.25 * (change == "late" and rank == 1)
    )
    hetccl.dump(folder / "after")
    dist.barrier()


@pytest.mark.parametrize(
    ("change", "ranks"),
    [
        ("one way", layout("ab")),
        pytest.param("both ways", layout("ab", sockets="2"), marks=exhaustive),
        pytest.param("one way", layout("abc"), marks=exhaustive),
        pytest.param("one way", layout("aaa", library="builtin"), marks=exhaustive),
        pytest.param("one way", on_doubles(layout("ab"), "cuda:0 cuda:1"), marks=exhaustive),
        pytest.param("late", layout("ab"), marks=exhaustive),
        pytest.param("none", layout("ab"), marks=exhaustive),
    ],
)
def test_a_link_that_has_slowed_is_told_from_a_late_rank(change, ranks, tmp_path, capsys):
    with two_hosts():
        pass  # That skips the test where namespaces cannot be made.
    with network(len(ranks)) as hosts:
        hosts.mesh(dict.fromkeys(combinations(range(len(ranks)), 2), 0))
        run(meets_a_change, ranks, hosts.names, tmp_path, change, init=False)
    assert "Slow link" not in doctor(tmp_path / "before", capsys)[1]
    set_clocks_apart(tmp_path / "after")
    _, report = doctor(tmp_path / "after", capsys)
    slow = re.findall(r"Slow link: rank (\d) .* rank (\d) .* than ([\d.]+) Mb/s", report)
    assert report.count("Slow link") == len(slow) == ("way" in change), report
    for sender, receiver, rate in slow:
        assert {sender, receiver} == {"0", "1"} and 150 < float(rate) < 300, report
    assert (f"Habitually late: rank 1 on {HOST}\n" in report) == (change == "late")
    assert ("Habitually" in report) == (change == "late"), report
