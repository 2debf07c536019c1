"""Groups that stand on a store of their own: between two jobs, beside a world, or with none."""

import gc
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.harness import each_with, layout, outcomes, run, store_of
from support.scenarios import poison, same, values
from support.scenarios.faults import raised_by
from torch.distributed import distributed_c10d as c10d

import hetccl
from hetccl.errors import PeerError

TIMEOUT = timedelta(seconds=30)


def by_torchs_helper(store, rank, size, name="weights", backend="hetccl"):
    """As RL trainers make the group through which they reach their inference engines."""
    group, _ = c10d._new_process_group_helper(
        size, rank, [], dist.Backend(backend), store, name, timeout=TIMEOUT
    )
    c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group


def directly(store, rank, size):
    return hetccl.ProcessGroupHetccl(store, rank, size, TIMEOUT)


def check_members(group, members, me):
    """`members` are the processes that must be in the group, in its order."""
    assert (group.rank(), group.size()) == (members.index(me), len(members))
    total, weights = values(me, 5000, torch.int64), values(me, 5000)
    group.allreduce(total).wait()
    same(total, sum(values(member, 5000, torch.int64) for member in members))
    group.broadcast(weights, 0).wait()
    same(weights, values(members[0], 5000))


def trainers_and_engines(launch, world, make):
    """Processes 0 and 1 are one job, and 2 and 3 another. Each has a partner in the other."""
    job, rank = divmod(launch.rank, 2)
    if world:
        store = store_of(launch, f"job {job}")
        dist.init_process_group(world, store=store, rank=rank, world_size=2, timeout=TIMEOUT)
    pair = make(store_of(launch, f"pair {rank}"), job, 2)
    everyone = directly(store_of(launch, "everyone"), 3 - launch.rank, 4)
    check_members(pair, [rank, rank + 2], launch.rank)
    check_members(everyone, [3, 2, 1, 0], launch.rank)
    assert list(hetccl.stats(pair)["links"]) == [1 - job]
    if world:
        check_members(dist.group.WORLD, [2 * job, 2 * job + 1], launch.rank)


@pytest.mark.parametrize(
    ("world", "make"),
    [
        ("hetccl", by_torchs_helper),
        ("hetccl", directly),
        ("gloo", by_torchs_helper),
        ("", directly),
    ],
)
def test_a_group_has_the_members_that_came_to_its_store(world, make):
    run(trainers_and_engines, layout("abab"), world, make, init=False)


def redirected(launch):
    from hetccl.c10d import redirect

    redirect.install()
    job, rank = divmod(launch.rank, 2)
    dist.init_process_group("nccl", store=store_of(launch, f"job {job}"), rank=rank, world_size=2)
    pair = by_torchs_helper(store_of(launch, f"pair {rank}"), job, 2, backend="nccl")
    check_members(pair, [rank, rank + 2], launch.rank)


def test_a_group_that_asks_for_nccl_under_hetccl_run():
    run(redirected, layout("aabb"), init=False)


def named_groups_on_one_store(launch):
    launch.init()
    name, rank = "AB"[launch.rank % 2], launch.rank // 2
    # Rank 0 of A and rank 1 of B come first, and must not take each other for partners.
    time.sleep(0.3 * (launch.rank in (1, 2)))
    group = by_torchs_helper(dist.TCPStore("127.0.0.1", launch.port), rank, 2, name)
    check_members(group, [launch.rank % 2, launch.rank % 2 + 2], launch.rank)


def test_groups_with_different_names_share_a_store():
    run(named_groups_on_one_store, layout("aabb"), init=False)


def replaced_after_a_failure(launch):
    """As torchft does: the survivors of a group make another, under a new prefix."""
    group = directly(store_of(launch, "quorum 1"), launch.rank, 3)
    check_members(group, [0, 1, 2], launch.rank)
    assert hetccl.get_error(group) is None
    store = store_of(launch, "")
    store.add("checked", 1)
    while launch.rank == 1:
        if store.add("checked", 0) == 3:
            os._exit(1)
    error = raised_by(PeerError, "rank 1 on .* died", lambda: group.barrier().wait())
    assert error.ranks == hetccl.get_error(group).ranks == (1,)
    group.abort()
    check_members(directly(store_of(launch, "quorum 2"), launch.rank // 2, 2), [0, 2], launch.rank)
    return "went on"


def test_survivors_make_a_new_group():
    results, codes = outcomes(replaced_after_a_failure, layout("aab"), init=False)
    assert (results, codes) == (["went on", None, "went on"], [0, 1, 0])


def dropped(launch):
    before = threading.active_count()
    for turn in range(3):
        check_members(directly(store_of(launch, str(turn)), launch.rank, 2), [0, 1], launch.rank)
    gc.collect()
    deadline = time.monotonic() + 10
    while threading.active_count() > before:
        assert time.monotonic() < deadline, threading.enumerate()
        time.sleep(0.02)


def test_a_group_that_is_dropped_ends():
    run(dropped, layout("ab"), init=False)


def only_the_work_is_kept(launch):
    def post(group):
        tensor = values(launch.rank, 9)
        time.sleep(0.3 * launch.rank)
        return (group.send if launch.rank else group.recv)([tensor], 1 - launch.rank, 0), tensor

    work, tensor = post(directly(store_of(launch, "kept"), launch.rank, 2))
    gc.collect()
    work.wait()
    same(tensor, values(1, 9))


def test_a_work_keeps_its_group():
    run(only_the_work_is_kept, layout("ab"), init=False)


def ranks_as_threads(launch):
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        groups = list(pool.map(lambda rank: directly(store, rank, 3), range(3)))
        list(pool.map(lambda group: check_members(group, [0, 1, 2], group.rank()), groups))


def test_threads_of_one_process_may_be_the_ranks():
    run(ranks_as_threads, layout("a"), init=False)


def test_bad_arguments_are_refused():
    store, make = dist.HashStore(), hetccl.ProcessGroupHetccl
    raised_by(ValueError, "rank 2 is not in this group", make, store, 2, 2)
    raised_by(ValueError, "rank=0.0 and size=1 must be integers", make, store, 0.0, 1)
    raised_by(ValueError, "size=0 must be", make, store, 0, 0)
    raised_by(ValueError, "timeout=30 is not", make, store, 0, 2, 30)
    raised_by(ValueError, "store='here' is not", make, "here", 0, 2)


class MinimalStore(dist.Store):
    """A store that is written in Python, with only the methods that torch insists on."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, amount):
        return self.inner.add(key, amount)


class CompleteStore(MinimalStore):
    def check(self, keys):
        return self.inner.check(keys)

    def compare_set(self, key, expected, desired):
        return self.inner.compare_set(key, expected, desired)


def python_stores(launch):
    lacking = MinimalStore(store_of(launch, "lacking"))
    raised_by(ValueError, r"MinimalStore, has no check\(\)", directly, lacking, launch.rank, 2)
    # Nothing but the group holds this one.
    group = directly(CompleteStore(store_of(launch, "complete")), launch.rank, 2)
    gc.collect()
    check_members(group, [0, 1], launch.rank)


def test_a_store_written_in_python_works_or_is_refused_at_once():
    run(python_stores, layout("ab"), init=False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def bad_setting_at_the_stores_host(launch, port):
    with pytest.raises(ValueError, match="HETCCL_THREADS") as caught:
        dist.init_process_group(
            "hetccl", f"tcp://127.0.0.1:{port}", TIMEOUT, launch.size, launch.rank
        )
    assert type(caught.value) is ValueError
    if launch.rank == 0:
        os._exit(0)


def test_all_ranks_name_a_bad_setting_of_the_rank_that_hosts_the_store():
    first, *others = layout("aab")
    ranks = each_with([first], {"HETCCL_THREADS": "many"}) + others
    run(bad_setting_at_the_stores_host, ranks, free_port(), init=False)


def worlds_on_one_port(launch, port):
    gc.disable()
    lobby = dist.TCPStore("127.0.0.1", launch.port)

    def plainly():
        dist.all_reduce(poison(3), async_op=True).wait()
        dist.barrier(dist.new_group())

    def with_experts():
        hetccl.moe.Group(2, hidden=8, topk=1, max_tokens=4)

    def with_a_failure():
        with suppress(hetccl.errors.MismatchError):
            dist.all_reduce(poison(3 + launch.rank))
        assert hetccl.get_error()

    def start():
        # A server that is not shared within the process, as torch's own is.
        store = dist.TCPStore("127.0.0.1", port, 2, launch.rank == 0, timedelta(seconds=10))
        dist.init_process_group("hetccl", store=store, rank=launch.rank, world_size=2)

    def refused_start():
        os.environ["HETCCL_THREADS"] = ["1", "many"][launch.rank]
        with suppress(ValueError):
            start()
        del os.environ["HETCCL_THREADS"]
        assert not dist.is_initialized()

    for turn, use in enumerate([plainly, with_experts, with_a_failure, refused_start, plainly]):
        if use is not refused_start:
            start()
        use()
        lobby.add(f"used {turn}", 1)
        while lobby.add(f"used {turn}", 0) < 2:
            time.sleep(0.01)
        if dist.is_initialized():
            dist.destroy_process_group()
        # Rank 1 must not find the old server.
        lobby.set(f"destroyed {turn} {launch.rank}", "")
        lobby.wait([f"destroyed {turn} 0"])


@pytest.mark.parametrize(("domains", "library"), [("ab", "auto"), ("aa", "gloo")])
def test_a_new_world_may_take_the_port_of_one_that_was_destroyed(domains, library):
    run(worlds_on_one_port, layout(domains, library=library), free_port(), init=False)
