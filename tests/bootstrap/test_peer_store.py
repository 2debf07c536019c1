"""The stores that ranks serve, and the groups that they let a job make without torch's store."""

import threading
import time
from contextlib import closing
from datetime import timedelta

import pytest
import torch.distributed as dist
from support.harness import layout, on_doubles, run, store_of
from support.scenarios import Suite, same, synchronize
from support.scenarios.regrouping import barrier, init_on_rank_0s_store, lose, results_without

from hetccl.bootstrap.connection import MAX_MESSAGE_BYTES
from hetccl.bootstrap.door import Door
from hetccl.bootstrap.peer_store import PeerStore


@pytest.fixture
def doors():
    with closing(Door.open("127.0.0.1", "s")) as one, closing(Door.open("127.0.0.1", "s")) as other:
        yield one, other


@pytest.fixture
def client(doors):
    store = PeerStore(doors[1], doors[0].me, "table", 5)
    yield store
    store.hang_up()


def answers_of(store):
    every_byte = bytes(range(256))
    store.set("bytes", every_byte)
    store.set("long", b'"\\' * MAX_MESSAGE_BYTES)
    store.set("empty", "")
    store.clone().append("bytes", b"\0end")
    store.wait(["bytes", "empty"])
    return [
        *store.multi_get(["long", "empty"]), store.get("bytes"),
        store.check(["bytes"]), store.check(["bytes", "absent"]),
        store.add("sum", 3), store.add("sum", -1), store.get("sum"),
        store.compare_set("cas", "old", "a"), store.compare_set("cas", "", "b"),
        store.compare_set("cas", "c", "d"), store.compare_set("cas", "b", "e"),
        store.delete_key("sum"), store.delete_key("sum"), store.num_keys(),
    ]  # fmt: skip


def test_it_answers_torchs_cpp_as_a_hash_store_does(client):
    got, wanted = (answers_of(dist.PrefixStore("p", each)) for each in (client, dist.HashStore()))
    assert got[1:] == wanted[1:]
    assert hash(got[0]) == hash(wanted[0])


def test_a_wait_lets_other_threads_in_and_ends_at_its_timeout(client):
    threading.Timer(0.05, client.set, ["late", "value"]).start()
    assert client.get("late") == b"value"
    with pytest.raises(dist.DistStoreError, match="never"):
        dist.PrefixStore("p", client).wait(["never"], timedelta(seconds=0.01))


def test_tables_are_apart_and_an_abandoned_one_says_why(doors, client):
    client.set("key", "1")
    assert not PeerStore(doors[0], doors[0].me, "other", 5).check(["key"])
    doors[0].stores.abandon("table", "rank 3 died")
    with pytest.raises(dist.DistNetworkError, match="rank 3 died"):
        client.get("key")


def without_torchs_store(launch):
    init_on_rank_0s_store(launch, launch.size)
    lose(launch, 0, range(launch.size))
    Suite(dist.new_group([1, 2, 3])).everything(301)
    barrier(launch, "done", [1, 2, 3])


@pytest.mark.parametrize(
    "ranks",
    [
        layout("aaab", library="gloo"),
        pytest.param(
            on_doubles(layout("abbc"), "cpu cuda:0 cuda:1 cpu"), marks=pytest.mark.exhaustive
        ),
    ],
    ids=["gloo", "nccl's double"],
)
def test_a_group_and_its_library_meet_after_the_stores_host_has_died(ranks):
    results_without({0}, without_torchs_store, ranks)


def first_rank_has_gone(launch):
    launch.init()
    sent, gone = Suite(), store_of(launch, "gone")
    everyone, mine = sent.data(5)
    if launch.rank == 0:
        dist.destroy_process_group()
        return gone.set("0", "")
    gone.wait(["0"])
    time.sleep(0.05)
    libraries = dist.group.WORLD.communicator._libraries
    assert not libraries.has_joined((1, 2))
    libraries.join((1, 2)).allreduce([mine], dist.AllreduceOptions()).wait()
    synchronize()
    same(mine, everyone[1] + everyone[2])
    return barrier(launch, "done", [1, 2])


@pytest.mark.slow
def test_a_library_connects_after_the_groups_first_rank_has_left():
    run(first_rank_has_gone, on_doubles(layout("abb"), "cpu cuda:0 cuda:1"), init=False)
