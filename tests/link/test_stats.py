"""`hetccl.stats` by peer, by link and for the process; and the Prometheus collector."""

import json
import time
from datetime import timedelta
from urllib.request import ProxyHandler, build_opener

import prometheus_client
import pytest
import torch
import torch.distributed as dist
from prometheus_client.parser import text_string_to_metric_families
from support.doubles import fibers, nvrtc
from support.doubles.nics import with_nics
from support.harness import (
    SMALL_BUFFERS,
    each_with,
    layout,
    on_doubles,
    run,
    running_late,
    store_of,
)
from support.scenarios import Suite, caches, experts, graphs, halves, meet, poison, synchronize

import hetccl
from hetccl.prometheus import Collector

slow = pytest.mark.slow
AMOUNTS = "calls", "bytes_sent", "bytes_received"


def amounts(entry):
    return tuple(entry[key] for key in AMOUNTS)


def uneven_exchange(rank):
    """Rank r sends 1000 (r + 1) + p floats to rank p. Rank 0 also sends two messages to rank 2."""
    sends, receives = ([1000 * (r + 1) + p for r, p in pairs] for pairs in (
        [(rank, peer) for peer in range(3)], [(peer, rank) for peer in range(3)],
    ))  # fmt: skip
    for _ in range(2):
        dist.all_to_all_single(poison(sum(receives)), poison(sum(sends)), receives, sends)
    for count in (7, 100_003) * (rank != 1):
        work = dist.irecv(poison(count)) if rank else dist.isend(poison(count), 2)
        work.wait(timedelta(seconds=30))
    synchronize()
    return json.loads(json.dumps(hetccl.stats()))


@pytest.mark.parametrize(
    ("devices", "transport"),
    [("cpu cpu cpu", "shm"), pytest.param("cuda:0 cpu cuda:1", "tcp", marks=slow)],
)
def test_each_peer_and_link_has_its_exact_calls_and_bytes(devices, transport):
    ranks = each_with(on_doubles(layout("abc", transport=transport), devices), SMALL_BUFFERS)
    for rank, stats in enumerate(run(uneven_exchange, ranks)):
        wanted = {
            (peer, "mesh"): (2, 8 * (1000 * (rank + 1) + peer), 8 * (1000 * (peer + 1) + rank))
            for peer in {0, 1, 2} - {rank}
        }
        if rank != 1:
            wanted[2 - rank, "p2p"] = 2, 400_040 * (rank == 0), 400_040 * (rank == 2)
        used = [link for link in stats["by_link"] if link["calls"]]
        assert {(link["peer"], link["lane"]): amounts(link) for link in used} == wanted
        assert {link["transport"] for link in used} == {transport}
        for peer, entry in stats["by_peer"].items():
            parts = [each for (other, _), each in wanted.items() if other == int(peer)]
            assert amounts(entry) == tuple(map(sum, zip(*parts, strict=True)))
        assert stats["calls"] == (2 if rank == 1 else 4)
        assert stats["bytes_sent"] == stats["cross_domain_bytes_sent"]
        assert amounts(stats["process"]) == amounts(stats)


def replays_every_call(rank):
    calls = graphs.EveryCall(9_003)
    calls.fill(0)
    replay = graphs.Repeated(calls)
    synchronize()
    time.sleep(0.2)  # The mailbox's thread learns by itself that a transfer has ended.
    once = amounts(hetccl.stats()["by_peer"][1 - rank])
    for _ in range(3):
        replay()
    synchronize()
    time.sleep(0.2)
    assert amounts(hetccl.stats()["by_peer"][1 - rank]) == tuple(4 * each for each in once)
    return once


@slow
@nvrtc.needs_compiler
def test_a_replay_counts_as_its_calls_do():
    ranks = running_late(each_with(on_doubles(layout("ab"), "cuda:0 cpu"), SMALL_BUFFERS))
    (calls, sent, received), of_cpu = run(replays_every_call, ranks)
    assert of_cpu == (calls, received, sent) and min(of_cpu) > 0


def sends_for_a_while(rank):
    tensor = poison(4 << 20)
    for _ in range(40):
        dist.broadcast(tensor, 0)
        time.sleep(0.1)
    (rates,) = dist.group.WORLD.communicator.state()["links"]
    return rates


@pytest.mark.exhaustive
def test_the_rdma_proxy_measures_its_links(tmp_path):
    ranks = with_nics(layout("ab", transport="rdma"), tmp_path)
    sender, receiver = run(sends_for_a_while, ranks)
    assert sender["transport"] == "rdma" and 0 < sender["best_rate"] < 1e11
    assert sender["latest_rate"] > 0 == receiver["best_rate"] < receiver["intake_rate"]


def makes_halves(rank):
    with experts.made(mode="low_latency") as group:
        experts.matches_dense(group, "full")
        before = group.stats()
        with halves.making(group, in_slots=2):
            halves.layer(group, rank, 1)
        after = group.stats()
    added = {key: after[key] - before[key] for key in (*AMOUNTS, "cross_domain_bytes_sent")}
    assert after["by_peer"][1 - rank]["calls"] - before["by_peer"][1 - rank]["calls"] == 2
    assert rank or added["bytes_sent"] == added["cross_domain_bytes_sent"] > 0
    assert rank or added["bytes_received"] == added["bytes_sent"]


@pytest.mark.exhaustive
@pytest.mark.skipif(not fibers.can_compile(), reason="needs g++ 12 or later")
def test_moes_kernels_count_their_blocks_in_full():
    ranks = on_doubles(layout("ab"), "cuda:0 cpu")
    run(makes_halves, running_late(fibers.with_fused_kernels(ranks, "sm_90 sm_90")))


def shares_leases(rank):
    groups = [dist.new_group() for _ in range(5)]
    for turn, group in enumerate(groups * 2):
        Suite(group).all_reduce(200_002 + 2 * (turn % 5))
        meet(f"turn {turn}")
    sent = [hetccl.stats(group)["bytes_sent"] for group in groups]
    assert sent == [8 * (200_002 + 2 * index) for index in range(5)]
    for group in groups:
        dist.destroy_process_group(group)
    stats = hetccl.stats()
    assert amounts(stats) == (0, 0, 0)
    assert amounts(stats["process"]) == (10, sum(sent), sum(sent))
    assert stats["process"]["cross_domain_bytes_sent"] == sum(sent)


@slow
def test_links_that_move_between_groups_count_for_each_and_outlive_them():
    run(shares_leases, layout("ab", host_memory="4M"))


def uses_other_groups(launch, folder):
    launch.init()
    rank = launch.rank

    def between_jobs():
        group = hetccl.ProcessGroupHetccl(store_of(launch, "pair"), 1 - rank, 2)
        group.allreduce(poison(1000)).wait()
        group.shutdown()

    def of_moe():
        with experts.made() as group:
            experts.matches_dense(group, "full")

    for use in (between_jobs, of_moe, lambda: caches.both_paths(rank, folder)):
        before = hetccl.stats()
        use()
        after = hetccl.stats()
        of_world = after["bytes_received"] - before["bytes_received"]
        total = after["process"]["bytes_received"] - before["process"]["bytes_received"]
        assert total - of_world >= 4000, use.__name__
    return after["process"]


@slow
def test_the_process_includes_groups_between_jobs_and_those_of_moe_and_kv(tmp_path):
    one, other = run(uses_other_groups, layout("ab"), tmp_path, init=False)
    assert one["bytes_sent"] == other["bytes_received"] > 1e7


def is_scraped(launch):
    registry, rank = prometheus_client.CollectorRegistry(), launch.rank
    registry.register(Collector())
    server, _ = prometheus_client.start_http_server(0, "127.0.0.1", registry)

    def scrape(name, **labels):
        url = f"http://127.0.0.1:{server.server_port}/metrics"
        with build_opener(ProxyHandler({})).open(url) as page:
            families = text_string_to_metric_families(page.read().decode())
        found = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in found if labels.items() <= each.labels.items())

    assert scrape("hetccl_calls_total") == 0
    launch.init()
    Suite().all_reduce(10)
    meet()
    time.sleep(0.2 * rank)
    Suite().all_reduce(10)
    communicator = dist.group.WORLD.communicator
    (link,) = communicator.links.existing().values()
    for repair in ("reconnects", "reconnects", "failovers"):
        link.repairs.record(repair, "a test says so")
    communicator._services.listener.repairs.record("failbacks", "a test says so")
    stats = hetccl.stats()
    for entry in (stats, stats["by_peer"][1 - rank], *stats["by_link"], stats["process"]):
        assert (entry["reconnects"], entry["failovers"], entry["failbacks"]) == (2, 1, 0)
    assert stats["control_repairs"] == {"reconnects": 0, "failovers": 0, "failbacks": 1}
    link.repairs.record("reconnects", "a test says so")
    dist.destroy_process_group()
    own = {"peer": str(1 - rank), "peer_host": link.peer.host, "lane": "short", "transport": "shm"}
    assert scrape("hetccl_calls_total") == scrape("hetccl_link_calls_total", **own) == 2
    assert scrape("hetccl_link_sent_bytes_total", **own) == 80
    assert scrape("hetccl_cross_domain_sent_bytes_total") == 80
    assert scrape("hetccl_link_repairs_total", **own, kind="reconnects") == 3
    assert scrape("hetccl_control_repairs_total", kind="failbacks") == 1
    return scrape("hetccl_link_waiting_seconds_total", **own)


def test_prometheus_sees_traffic_waits_and_repairs_even_after_the_job():
    early, late = run(is_scraped, layout("ab"), init=False)
    assert early > 0.1 > late


def awaits_a_message(rank):
    tensor = torch.ones(3)
    for pause in (0, 0.3):
        meet(f"pause {pause}")
        time.sleep(pause * rank)
        dist.send(tensor, 0) if rank else dist.recv(tensor)
    return hetccl.stats()["by_peer"][1 - rank]["waiting_seconds"]


@pytest.mark.exhaustive
def test_a_receive_from_any_rank_waits_for_the_one_that_sends():
    receiver, sender = run(awaits_a_message, layout("ab"))
    assert receiver > 0.2 > sender
