"""`hetccl doctor` on a host, and on a job's links. tests/fault/test_dumps.py has it on dumps."""

import contextlib
import io
import os
import re
from itertools import combinations
from unittest import mock

import pytest
import torch.distributed as dist
from network import address
from support.doubles.nics import with_nics
from support.harness import each_with, layout, on_doubles, run
from support.namespaces import contain, two_hosts

import hetccl
from hetccl.cli.doctor import host, links
from hetccl.cli.doctor.probing import Measure, rounds
from hetccl.cli.forecast.blueprint import blueprint
from hetccl.cli.main import main
from hetccl.cluster.description import Description


def doctor(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["doctor", *arguments]), output.getvalue()


def alone(launch, pci):
    host.PCI_DEVICES = pci
    return doctor()


def test_a_healthy_host(tmp_path):
    ((status, shown),) = run(alone, layout("a", secret="sesame"), tmp_path, init=False)
    assert status == 0 and "cpu: library gloo" in shown and "No problems found" in shown
    assert "HETCCL_SECRET=(hidden)" in shown and "sesame" not in shown


def test_each_problem_comes_with_its_cure(tmp_path):
    (tmp_path / "card").mkdir()
    (tmp_path / "card/vendor").write_text("0x19e5\n")
    (tmp_path / "card/class").write_text("0x120000\n")
    ((status, shown),) = run(alone, layout("a", reduce="no", topolgy="x"), tmp_path, init=False)
    assert status == 1 and "3 problems found" in shown
    assert "PROBLEM: ascend: the PCI bus has 1 of its cards" in shown
    assert "did you mean HETCCL_TOPOLOGY?" in shown and "is not one of: auto" in shown


def test_devices_nics_gids_and_the_route(tmp_path):
    ranks = with_nics(on_doubles(layout("a"), "cuda:0"), tmp_path)
    ((_, shown),) = run(alone, ranks, tmp_path / "none", init=False)
    for words in ("cuda: library nccl 2.28.9", "cuda:7: ", "  GID ", "GPUDirect: by dma-buf"):
        assert words in shown


def test_no_host_is_in_two_pairs_of_a_round():
    hosts, pairs = "aabbccd", list(combinations(range(7), 2))
    found = rounds(pairs, hosts)
    assert sorted(pair for turn in found for pair in turn) == pairs
    for turn in found:
        used = [name for pair in turn for name in {hosts[rank] for rank in pair}]
        assert len(used) == len(set(used))
    assert len(found) < len(pairs)


def under_a_launcher(launch, arguments, hosts=None, corrupts=False):
    os.environ.update(RANK=str(launch.rank), WORLD_SIZE=str(launch.size))
    if hosts:
        contain(f"node{launch.rank % 2}")

    def corrupted(tensor, *given, broadcast=dist.broadcast):
        broadcast(tensor, *given)
        tensor[5] += launch.rank == 1

    start = (lambda: hosts.init(launch, address(0))) if hosts else launch.init
    with (
        mock.patch("hetccl.launch.init_world", start),
        mock.patch.object(dist, "broadcast", corrupted if corrupts else dist.broadcast),
    ):
        return doctor(*arguments)


def test_wrong_bytes_are_found():
    (status, shown), _ = run(
        under_a_launcher, layout("ab"), ["--size", "1K"], None, True, init=False
    )
    assert status == 1 and "failed: 4 words arrived wrong" in shown


def with_one_slower_pair(launch, factor):
    def measure(pair, nbytes):
        speed = (1e9 + 1e7 * sum(pair)) / (factor if pair == (0, 1) else 1)
        return Measure(sum(pair) - launch.rank, launch.rank, "shm", speed, 1e-5)

    links.measure = measure
    return under_a_launcher(launch, [])


@pytest.mark.parametrize(
    ("domains", "factor", "is_slow"),
    [
        ("abc", 100, True),
        pytest.param("aabb", 100, True, marks=pytest.mark.slow),
        ("abc", 4, False),
    ],
)
def test_a_slow_link_is_named_where_it_is_the_only_one_of_its_kind(domains, factor, is_slow):
    (status, shown), *_ = run(with_one_slower_pair, layout(domains), factor, init=False)
    named = re.findall(r"PROBLEM: rank (\d) on \S+ to rank (\d) on \S+ is slow", shown)
    assert (status, sorted(named)) == ((1, [("0", "1"), ("1", "0")]) if is_slow else (0, []))
    assert ("while the host is idle" in shown) == is_slow and "cable" not in shown


def borders(launch, hosts):
    contain(f"node{launch.rank % 2}")
    hosts.init(launch, address(0))
    return hetccl.stats()["domains"]


@pytest.mark.slow
def test_a_slow_link_is_flagged_and_a_job_runs_on_what_was_measured(tmp_path):
    file = tmp_path / "measured.yaml"
    ranks = [
        {**own, "HETCCL_SOCKET_IFNAME": f"rail{r // 2}"} for r, own in enumerate(layout("abab"))
    ]
    with two_hosts() as hosts:
        hosts.network.rails(400e6, 40e6)
        arguments = ["--size", "512K", "--write", str(file)]
        (status, shown), *_ = run(under_a_launcher, ranks, arguments, hosts, init=False)
        assert status == 1 and "rank 2 on node0 to rank 3 on node1 is slow" in shown
        assert "rank 0 on node0 to rank 1 on node1 is slow" not in shown and "cable" in shown
        first, _ = blueprint(Description(file)).seats
        assert [seat.nics[0].name for seat in first] == ["node0/rail0", "node0/rail1"]
        assert first[0].nics[0].bandwidth > 3 * first[1].nics[0].bandwidth
        described = each_with(layout([""] * 4), {"HETCCL_TOPOLOGY": str(file)})
        assert run(borders, described, hosts, init=False)[0]["b"]["ranks"] == [1, 3]


def test_writing_needs_a_job(tmp_path, capsys):
    assert main(["doctor", "--write", str(tmp_path / "it.yaml")]) == 2
    assert "start this under torchrun" in capsys.readouterr().err
