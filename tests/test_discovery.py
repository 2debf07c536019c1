"""Clusters that no one machine can be, described by their cards."""

from dataclasses import replace

import pytest
from hetccl.transports.rdma.probe import Advert

from hetccl import plugins
from hetccl.budget import Budget, Bytes, slots_of_link
from hetccl.card import Card, Stated
from hetccl.discovery import choose_transport, find_domains, reconcile


def cluster(*places):
    """A place is a host and a GPU on it, or "" for a CPU rank."""
    return [
        Card(
            rank=rank, version="1", host=host, machine=host, network=host,
            address="192.0.2.1", port=1, local_name="", cores=16, machine_cores=16,
            vendor="cuda" if gpu else "cpu", architecture="x86_64",
            device=gpu and host + gpu, reaches=[host + "0", host + "1"], seat=gpu and host + gpu,
            library="nccl" if gpu else "gloo", library_version="2.28" if gpu else "",
            library_lacks=[], adverts={"rdma": Advert(False)},
            domain="", wants_library="auto", wants_transport="auto",
            wants_reduce="auto", wire_dtype="none", require_direct=False, threads=0, sockets=0,
            stated=Stated(),
        )
        for rank, (host, gpu) in enumerate(places)
    ]  # fmt: skip


def domains(cards):
    found, _ = find_domains(reconcile(cards), plugins.transports())
    return {d.name: (d.ranks, d.library and d.library.name) for d in found}


def test_vendors_become_domains_in_any_rank_order():
    cards = cluster(("a", "0"), ("a", ""), ("b", "0"), ("b", ""))
    assert domains(cards) == {"cuda": ((0, 2), "nccl"), "cpu": ((1, 3), "gloo")}


def test_ranks_that_no_library_joins_are_builtin():
    cards = cluster(("a", "0"), ("a", "0"), ("a", ""), ("a", ""))
    assert domains(cards) == {"cuda": ((0, 1), None), "cpu": ((2, 3), None)}
    with pytest.raises(ValueError, match="ranks 0 and 1 share a device"):
        domains([replace(card, wants_library="nccl") for card in cards[:2]])


def test_library_versions_split_a_vendor():
    cards = cluster(("a", "0"), ("a", "1"), ("b", "0"))
    cards[2] = replace(cards[2], library_version="2.30")
    assert domains(cards) == {"cuda-2.28": ((0, 1), "nccl"), "cuda-2.30": ((2,), None)}


def test_one_domain_cannot_hold_two_vendors():
    cards = [replace(card, domain="x") for card in cluster(("a", "0"), ("a", ""))]
    with pytest.raises(ValueError, match="vendor is 'cuda' for rank 0 on a but 'cpu' for rank 1"):
        domains(cards)


def test_a_loopback_address_is_refused_across_hosts():
    cards = cluster(("a", ""), ("b", ""))
    with pytest.raises(ValueError, match=r"rank 1 on b .* 127\.0\.1\.1.*HETCCL_SOCKET_IFNAME"):
        reconcile([cards[0], replace(cards[1], address="127.0.1.1")])


def test_cpu_ranks_take_half_of_the_cores_of_the_device_ranks_beside_them():
    def threads(cards):
        return [card.threads for card in reconcile(cards)]

    pair = cluster(("a", "0"), ("a", ""))
    assert threads(pair) == [8, 12]
    assert threads(cluster(("a", "0"), ("a", "1"), ("a", ""), ("a", ""))) == [4, 4, 6, 6]
    assert threads(cluster(("a", "0"), ("b", ""))) == [8, 8]
    assert threads([replace(card, cores=9) for card in pair]) == [8, 9]
    assert threads([replace(card, machine_cores=2) for card in pair]) == [1, 1]
    assert threads([replace(card, threads=3) for card in pair]) == [3, 3]


def test_each_pair_takes_its_fastest_transport():
    me, *peers = reconcile(cluster(("a", "0"), ("a", "1"), ("a", "2"), ("a", ""), ("b", "0")))
    chosen = [choose_transport(me, peer, plugins.transports()) for peer in peers]
    assert [choice.transport.name for choice in chosen] == ["ipc", "shm", "shm", "tcp"]
    assert chosen[1].reason == "not ipc, as the devices cannot map each other's memory"


def test_a_direct_link_that_may_fall_back_also_reserves_host_memory():
    (card,) = cluster(("a", "0"))
    card = replace(card, adverts={"rdma": Advert(True, route="dma-buf")})
    assert slots_of_link(plugins.transports()["rdma"], card) == Bytes(device=8, host=8)
    assert slots_of_link(plugins.transports()["ipc"], card) == Bytes(device=4)


def test_two_hundred_groups_fit_the_default_budget():
    budget, slots, sizes = Budget(Bytes(512 << 20, 256 << 20)), Bytes(device=6, host=8), []
    for _ in range(200):
        sizes.append(budget.slot_bytes(slots, 32 << 20, 1.0))
        budget.reserve(Bytes().plus(slots, sizes[-1]))
    assert sizes[0] == 16 << 20
    assert sizes == sorted(sizes, reverse=True)
