"""Every collective, between CPU ranks in real processes."""

import itertools
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support import scenarios
from support.harness import SMALL_BUFFERS, each_with, layout, run
from support.scenarios import Suite, same, values
from torch.distributed import ReduceOp

import hetccl

LAYOUTS = {"1+1": "ab", "2+2": "aabb", "3+1": "aaab", "2+1+2": "aabcc", "interleaved": "abab"}
# CI runs each layout, and each transport with each library. The other cases are exhaustive.
MARKS = {
    ("1+1", "shm", "builtin"): (),
    ("1+1", "tcp", "builtin"): (),
    ("2+2", "tcp", "gloo"): pytest.mark.slow,
    ("3+1", "shm", "gloo"): pytest.mark.slow,
    ("2+1+2", "shm", "builtin"): (),
    ("interleaved", "tcp", "builtin"): pytest.mark.slow,
}


@pytest.mark.parametrize(
    ("name", "transport", "library"),
    [
        pytest.param(*case, marks=MARKS.get(case, pytest.mark.exhaustive))
        for case in itertools.product(LAYOUTS, ("shm", "tcp"), ("builtin", "gloo"))
    ],
)
def test_every_collective(name, transport, library):
    domains = LAYOUTS[name]
    reduce = "border" if library == "gloo" and name != "2+1+2" else "auto"
    ranks = layout(domains, transport=transport, library=library, reduce=reduce)
    results = run(scenarios.every_collective, each_with(ranks, SMALL_BUFFERS))
    scenarios.assert_bit_identical(results)
    for rank, (_, stats) in enumerate(results):
        abroad = {peer for peer, domain in enumerate(domains) if domain != domains[rank]}
        assert {stats["links"][peer] for peer in abroad} == {transport}
        assert stats["host_staged_bytes"] == 0
    has_teams = library == "gloo" and name in ("2+2", "3+1", "interleaved")
    assert (results[0][1]["border_reductions"] > 0) == has_teams


@pytest.mark.parametrize(("domains", "library"), [("a", "auto"), ("aaa", "auto"), ("aaa", "gloo")])
def test_one_domain(domains, library):
    ranks = each_with(layout(domains, library=library), SMALL_BUFFERS)
    results = run(scenarios.every_collective, ranks)
    scenarios.assert_bit_identical(results)
    assert results[0][1]["cross_domain_bytes_sent"] == 0
    assert results[0][1]["domains"]["a"]["library"] == library.replace("auto", "builtin")


def with_few_border_ranks(launch):
    from hetccl.discovery import negotiation

    find = negotiation.find_domains

    def weighted(peer_infos, transports):
        (first, second), reasons = find(peer_infos, transports)
        _, light, heavy = first.borders
        first = replace(first, borders=(light, heavy._replace(weight=3)))
        return (first, replace(second, borders=second.borders[1:])), reasons

    negotiation.find_domains = weighted
    launch.init()
    return scenarios.every_collective(launch.rank, counts=(1, 20_003))


@pytest.mark.parametrize("library", ["builtin", pytest.param("gloo", marks=pytest.mark.exhaustive)])
def test_few_border_ranks_of_unequal_weight(library):
    ranks = each_with(layout("aaabb", library=library), SMALL_BUFFERS)
    results = run(with_few_border_ranks, ranks, init=False)
    scenarios.assert_bit_identical(results)
    assert results[0][1]["domains"]["a"]["border_ranks"] == [1, 2]


def every_dtype(rank):
    suite = Suite()
    for count in (9, 5001):
        suite.reductions(count, scenarios.REDUCIBLE)
    size = dist.get_world_size()
    everyone = [values(peer, 999, torch.int32) for peer in range(size)]
    for op, fold in ((ReduceOp.BAND, "&"), (ReduceOp.BOR, "|"), (ReduceOp.BXOR, "^")):
        mine = everyone[rank].clone()
        dist.all_reduce(mine, op)
        first, second, third = everyone
        wanted = {"&": first & second & third, "|": first | second | third}
        same(mine, wanted.get(fold, first ^ second ^ third))
    flags = everyone[rank] > 50
    dist.all_reduce(flags)
    same(flags, (torch.stack(everyone) > 50).any(0))
    return suite.digest.hexdigest(), None


@pytest.mark.parametrize("library", ["builtin", pytest.param("gloo", marks=pytest.mark.slow)])
def test_every_dtype_and_op(library):
    scenarios.assert_bit_identical(run(every_dtype, layout("aab", library=library)))


def every_16_bit_value(rank):
    patterns = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16)
    shuffled = patterns[torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))]
    folds = {ReduceOp.SUM: torch.add, ReduceOp.PRODUCT: torch.mul, ReduceOp.MAX: torch.maximum}
    for dtype in (torch.float16, torch.bfloat16):
        for other in (shuffled, patterns.roll(1)):
            pair = patterns.view(dtype), other.view(dtype)
            for op, fold in folds.items():
                mine = pair[rank].clone()
                dist.all_reduce(mine, op)
                wanted = fold(pair[0].float(), pair[1].float()).to(dtype)
                torch.testing.assert_close(mine, wanted, rtol=0, atol=0, equal_nan=True)


def test_16_bit_floats_round_as_torch_does():
    run(every_16_bit_value, layout("ab"))


def average_near_the_limit(rank):
    for count in (3, 50_000):
        mine = torch.full((count,), 60_000.0 - 4096 * rank, dtype=torch.float16)
        dist.all_reduce(mine, ReduceOp.AVG)
        torch.testing.assert_close(mine, torch.full_like(mine, 60_000.0 - 6144), rtol=2e-3, atol=0)


@pytest.mark.parametrize("library", ["builtin", "gloo"])
def test_an_average_of_halves_does_not_overflow(library):
    run(average_near_the_limit, layout("aabb", library=library))


def one_all_reduce(rank, count):
    Suite().all_reduce(count)
    return hetccl.stats()


@pytest.mark.parametrize(("domains", "crossings"), [("abab", 2), ("aabcc", 4)])
def test_the_bytes_that_cross_are_the_lower_bound(domains, crossings):
    results = run(one_all_reduce, layout(domains), 100_001)
    assert sum(stats["cross_domain_bytes_sent"] for stats in results) == crossings * 400_004


@pytest.mark.parametrize("reduce", ["auto", pytest.param("local", marks=pytest.mark.slow)])
def test_a_fold_is_quicker_than_the_border_reduction(reduce):
    results = run(one_all_reduce, layout("aabb", library="gloo", reduce=reduce), 100_001)
    assert [stats["border_reductions"] for stats in results] == [0] * 4


def reused_at_once(rank):
    """Long messages leave straight from the tensor, which the caller overwrites on return."""
    for salt in range(6):
        tensor = values(0, 900_001, salt=salt) if rank == 0 else torch.empty(900_001)
        time.sleep(0.02 * rank)
        dist.broadcast(tensor, 0)
        received = tensor.clone() if rank else tensor.zero_()
        assert rank == 0 or torch.equal(received, values(0, 900_001, salt=salt))
    Suite().everything(400_001)


@pytest.mark.parametrize("domains", ["ab", pytest.param("aab", marks=pytest.mark.slow)])
def test_sending_in_place_over_tcp(domains):
    run(reused_at_once, layout(domains, transport="tcp", sockets="2"))


def test_several_threads_share_a_long_fold():
    run(one_all_reduce, layout("ab", threads="3"), 3_000_001)


def moves(rank, count):
    suite = Suite()
    suite.all_gather(count)
    suite.all_to_all(count)
    suite.broadcast(count, 1)
    suite.ring(count)


@pytest.mark.parametrize("domains", ["ab", pytest.param("aab", marks=pytest.mark.slow)])
def test_moves_long_enough_to_bypass_the_cache(domains):
    run(moves, layout(domains, transport="shm", library="builtin"), 2_500_001)


def in_subgroups(rank):
    for members in ([0, 2], [1, 2, 3], [0, 1], [3], [0, 2]):
        group = dist.new_group(members)
        if rank in members:
            Suite(group).everything(1001)
            assert set(hetccl.stats(group)["links"]) <= set(members)
            dist.destroy_process_group(group)
    Suite().all_reduce(1001)


@pytest.mark.parametrize("library", ["builtin", "gloo"])
def test_subgroups(library):
    run(in_subgroups, layout("aabb", library=library))


def under_a_gloo_world(launch):
    launch.init("gloo")
    group = dist.new_group([1, 2], backend="hetccl")
    if launch.rank:
        mine = values(launch.rank, 99, torch.int64)
        dist.all_reduce(mine, group=group)
        same(mine, values(1, 99, torch.int64) + values(2, 99, torch.int64))
    dist.barrier()


def test_a_hetccl_group_in_another_backends_world():
    run(under_a_gloo_world, layout("aab"), init=False)


def queued_calls(rank):
    if rank == 1:
        time.sleep(0.5)
    tensors = [values(rank, 30_000, torch.int64, salt) for salt in range(8)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:-1]]
    # Not even the first call, which connects, waits for the late rank.
    assert rank == 1 or not works[0].is_completed()
    dist.all_reduce(tensors[-1])
    assert all(work.is_completed() for work in works)
    for salt, tensor in enumerate(tensors):
        same(tensor, values(0, 30_000, torch.int64, salt) + values(1, 30_000, torch.int64, salt))


def test_async_calls_return_at_once_and_end_in_order():
    run(queued_calls, layout("ab"))


def repeated(rank):
    """The same blocking call again takes a shorter path, which must keep to the queue's order."""
    suite = Suite()
    for turn in range(12):
        earlier = values(rank, 40_000, torch.int64, turn)
        work = dist.all_reduce(earlier, async_op=turn % 4 == 3)
        suite.all_reduce(6, scenarios.OPS[turn % 2], (torch.float32, torch.int32)[turn % 3 == 0])
        assert work is None or work.is_completed()
        same(earlier, sum(values(peer, 40_000, torch.int64, turn) for peer in range(2)))
    return hetccl.stats()["cross_domain_bytes_sent"]


def test_repeated_calls():
    assert run(repeated, layout("ab")) == [12 * (320_000 + 24)] * 2


def barrier_times(rank):
    time.sleep(0.1 * rank)
    entered = time.monotonic()
    dist.barrier()
    return entered, time.monotonic()


def test_no_rank_leaves_a_barrier_before_all_have_entered():
    entered, left = zip(*run(barrier_times, layout("aabc")), strict=True)
    assert max(entered) <= min(left)


def test_awkward_tensors():
    run(scenarios.awkward_tensors, layout("aab"))


def test_a_tensor_freed_after_an_async_call():
    run(scenarios.freed_after_an_async_call, layout("ab"), 100_000)


def test_many_groups_stay_within_the_memory_limit():
    for stats in run(scenarios.many_groups, layout("ab", host_memory="8M"), 32, 50_000):
        assert 0 < stats["reserved_host_bytes"] <= 8 << 20
