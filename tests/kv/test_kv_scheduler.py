"""The placement rules in hetccl.kv.scheduler, which are pure functions."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetccl.kv import scheduler
from hetccl.kv.scheduler import Engine

quickly = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def test_prefill_prefers_a_short_read_queue_and_stops_at_overload():
    engines = [Engine(0, read_queue=50), Engine(30), Engine(101)]
    placed = scheduler.place_prefill([60] * 6, engines, short_queue=10, most_tokens=100)
    assert placed == [1, 1, 0, 0]


def test_groups_are_evened_out():
    assert scheduler.place_in_groups([5, 5, 1], [[Engine(4), Engine(4)], [Engine(1)]]) == [1, 1, 0]


def test_decode_goes_by_requests_while_tokens_allow_and_then_by_tokens():
    engines = [Engine(100, requests=1), Engine(90, requests=9), Engine(200, requests=0)]
    assert scheduler.place_decode([10], engines) == [0]
    assert scheduler.place_decode([500], engines) == [1]
    assert scheduler.place_decode([10, 50, 1], [Engine(room=20), Engine(5, room=40)]) == [0]


@quickly
@given(st.lists(st.integers(1, 50)), st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99))))
def test_decode_never_overfills_and_stops_only_when_the_head_fits_nowhere(lengths, states):
    rooms = [room for _, room in states]
    placed = scheduler.place_decode(lengths, [Engine(load, room=room) for load, room in states])
    for length, chosen in zip(lengths, placed, strict=False):
        rooms[chosen] -= length
    assert min(rooms, default=0) >= 0
    assert all(length > max(rooms, default=0) for length in lengths[len(placed) :][:1])


def test_the_shorter_queue_reads():
    paths = [scheduler.choose_path(5, queue) for queue in (4, 5, 6)]
    assert paths == ["decode", "prefill", "prefill"]


@quickly
@given(
    st.lists(st.tuples(st.integers(0, 50), st.integers(1, 30)), min_size=1), st.integers(0, 3000)
)
def test_a_batch_is_the_longest_that_keeps_the_quota(waiting, quota):
    def seconds(cached, new):
        return new * (cached + new)

    def total(counts):
        return sum(seconds(cached, n) for (cached, _), n in zip(waiting, counts, strict=False))

    *whole, last = batch = scheduler.fill_batch(waiting, seconds, quota)
    assert whole == [new for _, new in waiting[: len(whole)]] and last >= 1
    assert total(batch) <= quota or batch == [1]
    if last < waiting[len(whole)][1]:
        assert total([*whole, last + 1]) > quota
    elif len(batch) < len(waiting) and total(batch) <= quota:
        assert total([*batch, 1]) > quota


def test_the_papers_range_of_ratios():
    assert scheduler.balanced_ratios(8, 50e9, 50e9, 500e9) == pytest.approx((1 / 7, 7 / 2))
