"""Jobs under a topology file, and large domains that have no library."""

import re

import pytest
import torch
import torch.distributed as dist
from support import scenarios
from support.doubles.nics import add_nic, with_nics
from support.harness import SMALL_BUFFERS, each_with, layout, on_doubles, outcomes, run
from support.scenarios.rdma_scenarios import with_warnings

import hetccl
from hetccl.planner import choice

UNEQUAL = """\
version: 1
domains:
  slow: {ranks: 0, link: {bandwidth: 1Gb/s}}
  wide: {ranks: 1-3, border_ranks: [1, 3], link: {bandwidth: 9Gb/s}}
  fast: {ranks: 4, vendor: cpu, link: {bandwidth: 9Gb/s}}
"""


def under(folder, content, ranks):
    (folder / "cluster.yaml").write_text(content)
    return each_with(ranks, {"HETCCL_TOPOLOGY": str(folder / "cluster.yaml")})


def sent_by_an_all_reduce(rank, count=120_000):
    scenarios.Suite().all_reduce(count)
    links = dist.group.WORLD.communicator.links.existing().values()
    stats = {**hetccl.stats(), "rails": " ".join(link.details for link in links)}
    scenarios.Suite().everything(1001)
    return stats


def test_a_file_sets_the_domains_the_borders_and_the_shares(tmp_path):
    stats = run(sent_by_an_all_reduce, under(tmp_path, UNEQUAL, layout([""] * 5)))
    assert [own["domain"] for own in stats] == ["slow", "wide", "wide", "wide", "fast"]
    assert stats[0]["domains"]["wide"]["border_ranks"] == [1, 3]
    sent = [own["cross_domain_bytes_sent"] / 480_000 for own in stats]
    assert sent == pytest.approx([1, 0.75, 0, 0.75, 1.5], rel=1e-3)


@pytest.mark.slow
def test_a_file_gives_each_rank_its_rdma_nic_and_its_share(tmp_path):
    content = """\
    version: 1
    domains:
      a: &a
        ranks: 0-1
        ranks_per_host: 2
        nics: [{name: mlx5_0, bandwidth: 100Gb/s}, {name: mlx5_1, bandwidth: 300Gb/s}]
      b: {<<: *a, ranks: 2-3}
    """
    ranks = on_doubles(layout("aabb", transport="rdma"), "cuda:0 cuda:1 rocm:0 rocm:1")
    ranks = under(tmp_path, content, with_nics(ranks, tmp_path, [2] * 4))
    # Between libraries, a shorter tensor would cross whole from every border rank.
    stats = run(sent_by_an_all_reduce, ranks, 1_200_000)
    assert {name for own in stats for name in own["links"].values()} == {"rdma"}
    sent = [own["cross_domain_bytes_sent"] / 4_800_000 for own in stats]
    assert [re.search(r"mlx5_.", own["rails"])[0] for own in stats] == ["mlx5_0", "mlx5_1"] * 2
    assert sent == pytest.approx([0.25, 0.75] * 2, rel=1e-3)


def test_a_files_nics_are_not_taken_for_nccls_list(tmp_path):
    content = "{version: 1, domains: {a: {ranks: 0, nics: slow0}, b: {ranks: 1, nics: slow0}}}"
    ranks = each_with(layout("ab", transport="rdma"), {"NCCL_IB_HCA": "mlx5"})
    ranks = under(tmp_path, content, with_nics(ranks, tmp_path))
    for rank in range(2):
        add_nic(tmp_path / f"sysfs{rank}", "slow0", [(f"203.0.113.{rank + 1}", 2)], rate=25)
    for stats, _, warnings in run(with_warnings, ranks, sent_by_an_all_reduce, init=False):
        assert "slow0" in stats["rails"] and warnings == []


@pytest.mark.parametrize(
    ("domains", "words"),
    [
        ("a: {ranks: 0-2}", "domains.a: it has rank 2, but the job has only 2 ranks"),
        ("a: {ranks: 0}", "rank 1 on .* is in no domain"),
        ("b: {ranks: 0-1}", "whose HETCCL_DOMAIN is 'a'"),
        ("a: {ranks: 0-1, vendor: AMD}", "a.vendor: it is rocm, but rank . on .* has a cpu device"),
        ("a: {ranks: 0-1, hosts: elsewhere}", "a.hosts: they do not put rank . on"),
        ("a: {ranks: 0-1, nics: mlx9}", "a.nics: .* has no NIC mlx9; it has .*lo"),
        ("{b: {hosts: '*'}, c: {hosts: '?*'}}", "rank . on .* is also in domain 'c'"),
    ],
)
def test_a_file_that_contradicts_the_job_is_refused_on_every_rank(tmp_path, domains, words):
    results, _ = outcomes(
        print, under(tmp_path, f"version: 1\ndomains:\n  {domains}", layout("aa"))
    )
    for raised in results:
        with pytest.raises(ValueError, match=f"cluster.yaml, line .*{words}"):
            raise raised.error


@pytest.mark.parametrize("other", ["version: 1\ndomains: {a: {ranks: 0-1}}", None])
def test_ranks_that_hold_different_files_are_refused(tmp_path, other):
    (tmp_path / "other").mkdir()
    ranks = under(tmp_path, "version: 1\ndomains: {a: }", layout("a"))
    ranks += under(tmp_path / "other", other, layout("a")) if other else layout("a")
    for raised in outcomes(print, ranks)[0]:
        with pytest.raises(ValueError, match=r"HETCCL_TOPOLOGY's file is .* for rank 0 .* rank 1"):
            raise raised.error


ROUTES = ("halving", "ring", "tree")


def by_each_route(rank, routes):
    for count, route in enumerate(routes, 20_001):
        choice.priced = lambda way, call, route=route: route not in way.name
        scenarios.Suite().everything(count)
    return hetccl.stats()


@pytest.mark.parametrize(
    ("transport", "devices", "routes"),
    [
        ("tcp", "cpu", ["halving"]),
        pytest.param("tcp", "cpu", ROUTES, marks=pytest.mark.slow),
        pytest.param("auto", "cuda:0", ROUTES, marks=pytest.mark.exhaustive),
    ],
)
def test_every_route_gives_the_right_values(transport, devices, routes):
    ranks = on_doubles(layout("aaaaab", transport=transport), " ".join([devices] * 6))
    run(by_each_route, each_with(ranks, SMALL_BUFFERS), routes)


def links_of_one_all_reduce(rank):
    tensor = torch.arange(100_000.0) + rank
    dist.all_reduce(tensor)
    assert tensor.equal(torch.arange(100_000.0) * 19 + sum(range(19)))
    return len(hetccl.stats()["links"])


def test_a_large_domain_keeps_few_links():
    assert max(run(links_of_one_all_reduce, layout("a" * 19))) <= 10
