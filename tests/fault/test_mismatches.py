"""Ranks that disagree on a call."""

import io
import logging
import re
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import layout, on_doubles, run
from support.scenarios import faults, meet, poison
from support.scenarios.faults import all_to_all, raised_by, until_the_group_fails

from hetccl.common.failure import Failure
from hetccl.errors import MismatchError
from hetccl.fault.signatures import Run, Signatures
from hetccl.fault.splits import Balances, balance
from hetccl.planner.topology import Lane

RANKS = {
    "channels": layout("abb", transport="tcp"),
    "gloo": layout("aaa", library="gloo"),
    "device-doubles": on_doubles(layout("ab"), "cuda:0 cuda:1"),
}


@pytest.mark.parametrize(
    "name", ["channels", *(pytest.param(name, marks=pytest.mark.slow) for name in list(RANKS)[1:])]
)
def test_every_rank_gets_both_values(name):
    run(faults.every_disagreement, RANKS[name])


def receives_wrong_data(rank):
    """Each of these has as many bytes as the receiver expects, or whole slots more."""
    groups = [dist.new_group() for _ in range(3)]
    all_to_all(groups[2], [1] * 3, [1] * 3)
    meet()
    slot = groups[2].communicator.slot_bytes(Lane.MESH) // 4
    dtype = torch.int32 if rank == 1 else torch.float32
    calls = [
        lambda group: dist.broadcast(poison(8, dtype), 0, group),
        lambda group: dist.all_gather([poison(8, dtype)] * 3, poison(8, dtype), group),
        lambda group: all_to_all(group, [1, 2 * slot, 1] if rank == 0 else [1] * 3,
                                 [slot, 1, 1] if rank == 1 else [1] * 3),
    ]  # fmt: skip
    for call, group in zip(calls, groups, strict=True):
        if rank == 1:
            raised_by(MismatchError, "int32|sends", call, group)
        else:
            raised_by(MismatchError, "", lambda: (call(group), until_the_group_fails(group)))  # noqa: B023


@pytest.mark.parametrize("library", ["builtin", pytest.param("gloo", marks=pytest.mark.slow)])
def test_a_receiver_raises_before_it_returns(library):
    run(receives_wrong_data, layout("aab", library=library))


def buried_in_a_burst(rank):
    """No data moves, so only the comparison of every call can find it."""
    empty = {odd: torch.empty(0, dtype=torch.int8 if odd else torch.uint8) for odd in (True, False)}

    def burst():
        for number in range(1, 4000):
            dist.all_reduce(empty[(rank, number) == (5, 1234)])
        until_the_group_fails()

    error = raised_by(MismatchError, "number 1234: .*uint8.* but rank 5 called .*=int8", burst)
    assert 5 in error.ranks


@pytest.mark.slow
def test_one_odd_call_among_thousands():
    run(buried_in_a_burst, layout("aaabbb"))


def wrong_in_its_last_call(rank):
    logging.getLogger("hetccl").addHandler(logging.StreamHandler(said := io.StringIO()))
    dist.barrier()
    dist.broadcast(poison(0), rank)
    time.sleep(0.7)
    dist.destroy_process_group()
    assert re.search("group that has failed: ranks disagree .*root=0.*root=1", said.getvalue())


def test_a_failure_that_no_call_raises_is_logged():
    run(wrong_in_its_last_call, layout("ab"))


def message_of_another_size(rank):
    if rank == 0:
        # The send itself raises too, if the news comes back before it has ended.
        dist.isend(poison(5), 1)
    words = "sent 20 bytes with tag 0, but rank 1 .* receives 24"
    raised_by(MismatchError, words, dist.recv, poison(6), 1 - rank)


def test_a_message_of_another_size():
    run(message_of_another_size, layout("ab"))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=30), st.data())
def test_a_difference_is_found_however_the_reports_are_cut(calls, data):
    odd = data.draw(st.none() | st.integers(0, len(calls) - 1))
    ranks = [calls, ["x" if at == odd else call for at, call in enumerate(calls)], calls]
    signatures, sent, outcomes = Signatures(), [0, 0, 0], []
    while unsent := [rank for rank in range(3) if sent[rank] < len(calls)]:
        rank, length = data.draw(st.sampled_from(unsent)), data.draw(st.integers(1, 9))
        (report,) = Run(rank, sent[rank] + 1, ranks[rank][sent[rank] :][:length]).reports("g")
        outcomes.append(signatures.compare("g", Run.read(report)))
        sent[rank] += length
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    if odd is None:
        assert [call for news in outcomes for call in news.signatures] == calls
    else:
        assert f"number {odd + 1}: " in failures[0].cause
        assert 1 in failures[0].ranks


def test_the_first_of_several_differences_is_named_though_they_were_reported_apart():
    signatures = Signatures()
    for first, calls in [(1, ["a"]), (2, ["sum"]), (3, ["sum", "sum"])]:
        signatures.compare("g", Run(0, first, calls))
    failure = signatures.compare("g", Run(1, 1, ["a", "max", "max", "max"]))
    assert "number 2: rank 0 called sum, but rank 1 called max" in failure.cause


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3), min_size=3, max_size=3), st.data()
)
def test_splits_balance_only_if_every_pair_agrees(sends, data):
    expected = [list(column) for column in zip(*sends, strict=True)]
    receives = [data.draw(st.permutations(row) | st.just(row)) for row in expected]
    entries = [("g", 3, 7, 1, balance(rank, sends[rank], receives[rank])) for rank in range(3)]
    child, parent = Balances(), Balances()
    assert child.add(entries[:2]) == parent.add(entries[2:]) == []
    assert parent.add(*child.take_open()) == [("g", 7)] * (receives != expected)
