"""Offers and fetches between CPU endpoints, all in the test's process."""

import gc
import json
import mmap
import re
import threading
import time
from dataclasses import replace
from datetime import timedelta
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support.scenarios import eventually, paged
from support.scenarios.paged import (
    TOKENS,
    WIDE_MODEL,
    Form,
    carry_out,
    fetch,
    offer,
    results_of,
    succeed,
)
from support.scenarios.resets import break_connections

from hetccl import _core, kv
from hetccl.errors import HetcclError
from hetccl.kv.engine import receiver, sender
from hetccl.kv.engine.copiers import HostCopier
from hetccl.kv.engine.handshake import Greeter, PairLinks

ALL, WIDE = range(TOKENS), Form(model=WIDE_MODEL)
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
BRIEF = timedelta(seconds=0.3)
slow = pytest.mark.slow


def workers(form, shards=1, stages=1):
    places = [(rank, stage) for stage in range(stages) for rank in range(shards)]
    return [replace(form, shard=(rank, shards), stage=(stage, stages)) for rank, stage in places]


def hand_over(start, senders, receivers):
    """Has one server fetch four requests from another. Returns the stats of the fetching one."""
    holders = [start(form, 0, 1, 2, 3) for form in senders]
    sources, readers = [endpoint for _, endpoint in holders], list(map(start, receivers))
    offers = [[offer(cache, n) for n in range(4)] for cache, _ in holders]
    for source, own in zip(sources, offers, strict=True):
        source.submit(own)
    for cache, endpoint in readers:
        requests = list(enumerate(paged.RANGES))
        succeed(carry_out(endpoint, *(fetch(cache, sources, *each) for each in requests)))
        for request in requests:
            cache.expect(*request)
        cache.check()
    for (cache, source), own in zip(holders, offers, strict=True):
        succeed(results_of(source, *own))
        cache.check()
    return [endpoint.stats() for _, endpoint in readers]


@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        (Form("transposed", 32, torch.float32), Form("bth", 12, FN, is_scaled=True)),
        pytest.param(Form(), Form(), marks=slow),
        pytest.param(Form("hbt", 7), Form("apart", 48), marks=slow),
        pytest.param(Form("transposed"), Form("transposed", 32), marks=slow),
        pytest.param(Form("apart", 1), Form("transposed", 64), marks=slow),
        pytest.param(Form(dtype=FN, is_scaled=True), Form(dtype=FNUZ), marks=slow),
        pytest.param(Form(dtype=torch.int64), Form("bth", dtype=torch.int64), marks=slow),
    ],
)
def test_the_two_ends_may_differ_in_page_format_block_size_and_dtype(start, sender, receiver):
    (stats,) = hand_over(start, [sender], [receiver])
    assert list(stats["links"].values()) == ["shm"]


@pytest.mark.parametrize("transport", ["auto", pytest.param("tcp", marks=slow)])
def test_long_runs_are_read_in_place_unless_a_transport_is_forced(start, monkeypatch, transport):
    monkeypatch.setenv("HETCCL_TRANSPORT", transport)
    (stats,) = hand_over(start, [WIDE], [replace(WIDE, block_tokens=40)])
    assert list(stats["links"].values()) == ["tcp"] * (transport == "tcp")
    assert stats["bytes_read_in_place"] == stats["bytes_received"] * (transport == "auto")


@slow
@pytest.mark.parametrize(
    ("senders", "receivers"),
    [((3, 1), (1, 1)), ((1, 1), (3, 1)), ((2, 1), (3, 1)), ((2, 3), (1, 2))],
)
def test_servers_may_differ_in_parallelism_and_a_shared_head_comes_once(start, senders, receivers):
    forms = workers(WIDE, *receivers)
    for form, stats in zip(forms, hand_over(start, workers(WIDE, *senders), forms), strict=True):
        token_bytes = sum(2 * len(form.heads(n)) * sum(WIDE_MODEL[n][1:]) for n in form.numbers)
        # The four requests touch 13, 2, 11 and 1 blocks.
        assert stats["bytes_received"] == 27 * 16 * token_bytes


@slow
def test_every_number_is_converted_as_torch_converts_it(start):
    sent, received = paged.conversion_layers(paged.CONVERSIONS)
    with kv.Endpoint(sent, model="") as source, kv.Endpoint(received, model="") as endpoint:
        source.submit([kv.Offer("", [0], range(256))])
        succeed(carry_out(endpoint, kv.Fetch("", [0], range(256), [source.address])))
    paged.check_conversions(paged.CONVERSIONS, received)


def test_a_fetch_waits_for_its_offer_and_gets_as_much_as_that_has(start):
    (held, source), (cache, endpoint) = start(Form(), 0, 1), start()
    source.submit([offer(held, 1)])
    endpoint.submit([early := fetch(cache, [source], 0, range(20, 100))])
    # Requests arrive in order, so the first is waiting once the second has been served.
    succeed(carry_out(endpoint, fetch(cache, [source], 1)))
    source.submit([offer(held, 0, range(70))])
    (result,) = results_of(endpoint, early)
    assert result[1:] == (range(20, 70), cache.blocks(0)[4:7], "the offer ends at token 70")
    cache.expect(0, range(20, 70)), cache.expect(1)
    cache.check()


@slow
def test_an_offer_lasts_until_every_worker_has_released_it_even_before_it_was_made(start):
    (held, source) = start(WIDE, 0, 1)
    (cache, first), (other, second) = map(start, workers(WIDE, 2))
    source.submit([later := offer(held, 1)])
    succeed(carry_out(first, fetch(cache, [source], 0, range(0)), fetch(cache, [source], 1)))
    source.submit([lasting := offer(held, 0)])
    succeed(carry_out(second, fetch(other, [source], 0), fetch(other, [source], 1, range(0))))
    succeed(results_of(source, lasting, later))
    other.expect(0)
    other.check()


@pytest.mark.parametrize("form", [WIDE, Form()], ids=["in place", "through slots"])
@pytest.mark.parametrize("ending", ["cancelled", pytest.param("expired", marks=slow)])
def test_blocks_that_are_reused_in_mid_read_are_never_taken_for_good(
    start, monkeypatch, form, ending
):
    (held, source), (cache, endpoint) = start(form, 0), start(form)
    lease, run, results = offer(held), HostCopier._run, []

    def reuse_and_run(copier, words, pid=0):
        # The first copy is the one that reads the offered blocks.
        monkeypatch.setattr(HostCopier, "_run", run)
        if ending == "cancelled":
            source.cancel(lease)
        else:
            leases = source._engine._senders.leases
            expire = lambda: leases.expire(time.monotonic() + 500)  # noqa: E731
            if pid:
                source._loop.post(expire)
                results.extend(results_of(source, lease))
            else:
                expire()
        held.buffer.zero_()
        run(copier, words, pid)

    monkeypatch.setattr(HostCopier, "_run", reuse_and_run)
    source.submit([lease])
    (result,) = carry_out(endpoint, fetch(cache, [source]))
    assert (result.tokens, result.bad_blocks) == (range(0), cache.blocks(0))
    assert ending in result.error
    assert ending in (results or results_of(source, lease))[0].error


@pytest.mark.parametrize("turn_reads", [3, pytest.param(2, marks=slow)])
def test_a_cancelled_offer_fails_only_its_own_read_among_those_of_a_turn(
    start, monkeypatch, turn_reads
):
    (held, source), (cache, endpoint) = start(WIDE, 0, 1, 2), start(WIDE)
    offers, run = [offer(held, n) for n in range(3)], HostCopier._run

    def cancel_and_run(copier, words, pid):
        source.cancel(offers[1])
        run(copier, words, pid)

    monkeypatch.setattr(receiver, "_HOST_TURN_BYTES", 1 << 30)
    monkeypatch.setattr(receiver, "_TURN_READS", turn_reads)
    monkeypatch.setattr(HostCopier, "_run", cancel_and_run)
    # With this, the source still has the lease when it is asked to confirm the reads.
    monkeypatch.setattr(source._engine, "cancel", lambda task: setattr(task, "is_cancelled", True))
    source.submit(offers)
    endpoint.submit(fetches := [fetch(cache, [source], n) for n in range(3)])
    succeed(results_of(endpoint, fetches[0], fetches[2]))
    source._loop.post(lambda: source._engine._senders.leases.expire(time.monotonic() + 500))
    (result,) = results_of(endpoint, fetches[1])
    assert (result.tokens, result.bad_blocks) == (range(0), cache.blocks(1))
    for request in range(3):
        cache.expect(request)
    cache.check()


@slow
def test_an_abandoned_offer_expires_and_a_late_fetch_is_told_so(start):
    (held, source), (cache, endpoint) = start(Form(), 0), start()
    (result,) = carry_out(source, offer(held, lease=timedelta(milliseconds=1)))
    assert result[1:] == (range(0), [], "its lease has expired")
    (result,) = carry_out(endpoint, fetch(cache, [source]))
    assert result.error.endswith("the offer is over, as its lease has expired")
    cache.check()


@slow
def test_nothing_writes_to_the_blocks_of_a_cancelled_fetch_after_its_result(start, monkeypatch):
    (held, source), (cache, endpoint) = start(Form(), 0, 1), start()
    gather, gathering, go = HostCopier.gather, threading.Event(), threading.Event()

    def gather_later(*arguments):
        gathering.set()
        go.wait()
        gather(*arguments)

    source.submit([offer(held, 0), offer(held, 1)])
    monkeypatch.setattr(HostCopier, "gather", gather_later)
    endpoint.submit([unwanted := fetch(cache, [source], 0)])
    gathering.wait()
    endpoint.cancel(unwanted)
    (result,) = results_of(endpoint, unwanted)
    go.set()
    assert result[1:] == (range(0), cache.blocks(0), "it was cancelled")
    # This request's KV follows the other's on the link.
    succeed(carry_out(endpoint, fetch(cache, [source], 1)))
    cache.expect(1)
    cache.check()


@pytest.mark.parametrize(
    ("other", "model", "cause"),
    [
        (Form(model=((6, 16, 8),)), "tiny", "layer 0 has .* 16 bfloat16 at one end, and .* 8 bf"),
        pytest.param(Form(), "other", "they name different models", marks=slow),
        pytest.param(Form(dtype=torch.int8), "tiny", "between bfloat16 and int8", marks=slow),
        pytest.param(Form(shard=(0, 2)), "tiny", "no source has head 3 of layer 0", marks=slow),
    ],
)
def test_caches_that_cannot_agree_are_both_named_and_the_offer_is_released(
    start, other, model, cause
):
    (held, source), (cache, endpoint) = start(other, 0, model=model), start(Form(block_tokens=8))
    source.submit([lease := offer(held)])
    (result,) = carry_out(endpoint, fetch(cache, [source]))
    both = f"This one has 'tiny' in blocks of 8 tokens .* has '{model}' in blocks of 16 tokens"
    assert re.search(f"{cause}.*{both}", result.error)
    assert result.bad_blocks == cache.blocks(0)
    succeed(results_of(source, lease))
    cache.check()


@slow
@pytest.mark.parametrize("shards", [[(0, 1), (0, 1)], [(0, 1), (1, 2)]])
def test_sources_that_are_not_one_servers_workers_are_refused(start, shards):
    """Tensor-parallel workers that leave `shard` out all claim to have the first heads."""
    holders = [start(Form(shard=shard), 0) for shard in shards]
    for held, source in holders:
        source.submit([offer(held)])
    cache, endpoint = start()
    (result,) = carry_out(endpoint, fetch(cache, [source for _, source in holders]))
    assert f"they are the workers {shards}" in result.error
    cache.check()


@slow
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_caches_and_requests_may_exceed_4_gib(start, monkeypatch, transport):
    """The second request also has a block table that is too long for one message."""
    monkeypatch.setenv("HETCCL_TRANSPORT", transport)
    shape, no_reserve = (170_000, 8, 16, 128), 0x4000
    held, pages = (
        torch.frombuffer(
            mmap.mmap(-1, 2 * int(np.prod(shape)), mmap.MAP_PRIVATE | no_reserve), dtype=torch.int16
        ).view(shape)
        for _ in range(2)
    )
    theirs, mine = [70_000, 140_000, 169_999, 3], [169_998, 5, 66_000, 132_000]
    held[theirs] = torch.randint(1, 1 << 15, (4, *shape[1:]), dtype=torch.int16)
    with (
        kv.Endpoint([kv.Layer(held)], model="") as source,
        kv.Endpoint([kv.Layer(pages)], model="") as endpoint,
    ):
        for skipped in (0, 160_000):
            pages[mine], before = 0, [100_000] * skipped
            name, tokens = str(skipped), range(16 * skipped, 16 * (skipped + 4))
            source.submit([kv.Offer(name, before + theirs, tokens)])
            succeed(carry_out(endpoint, kv.Fetch(name, before + mine, tokens, [source.address])))
            assert pages[mine].equal(held[theirs])
        assert endpoint.stats()["bytes_read_in_place"] == held[:4].nbytes * (transport == "auto")


@slow
def test_a_peer_that_cannot_be_used_fails_only_its_own_fetches(start):
    (held, source), (cache, endpoint) = start(Form(), 0), start()
    (_, stranger), (_, closed) = start(Form(), 1, secret="another"), start()
    closed.close()
    fields = json.loads(source.address)
    older, remote = json.dumps(["0.0.1", *fields[1:]]), json.dumps([*fields[:2], "", *fields[3:]])
    causes = {
        stranger.address: "has another secret",
        closed.address: "cannot connect to the KV endpoint at 127.0.0.1",
        older: "it has hetccl 0.0.1",
        remote: "loopback interface of another host",
        "127.0.0.1:80": "is not the address of an endpoint",
        "[1, 2]": "is not the address of an endpoint",
        '[[["", Infinity, 0]]]': "is not the address of an endpoint",
    }
    source.submit([offer(held)])
    bad = [kv.Fetch("1", [b], range(1), [a]) for a, b in zip(causes, cache.blocks(1), strict=False)]
    good, *failed = carry_out(endpoint, fetch(cache, [source]), *bad)
    for result, cause in zip(failed, causes.values(), strict=True):
        assert re.search(cause, result.error), result
    succeed([good])
    cache.expect(0)
    cache.check()


@slow
@pytest.mark.parametrize("step", [(Greeter, "_meet"), (PairLinks, "_make")], ids=["line", "link"])
@pytest.mark.parametrize("failures", [1, 2])
def test_a_fetch_is_tried_once_more_if_a_source_hangs_up(start, monkeypatch, step, failures):
    holders = [start(form, 0) for form in workers(Form(), 2)]
    (cache, endpoint), method, calls = start(), getattr(*step), count()
    port = json.loads(holders[1][1].address)[4]

    def times_out(owner, *arguments):
        if owner._listener.port == port and next(calls) < failures:
            raise TimeoutError("timed out")
        return method(owner, *arguments)

    monkeypatch.setattr(*step, times_out)
    for held, source in holders:
        source.submit([offer(held)])
    (result,) = carry_out(endpoint, fetch(cache, [source for _, source in holders]))
    if failures > 1:
        assert result.error.startswith("cannot connect to") and result.bad_blocks
    else:
        succeed([result])
        cache.expect(0)
        cache.check()


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=slow)])
def test_a_server_that_fetches_from_itself_is_refused_and_its_offer_is_released(start, shards):
    server = [start(form, 0) for form in workers(Form(), shards)]
    sources, batches = [endpoint for _, endpoint in server], []
    for cache, endpoint in server:
        own = replace(fetch(cache, sources), blocks=cache.blocks(1))
        batches.append([offer(cache), own])
        endpoint.submit(batches[-1])
    for (cache, endpoint), batch in zip(server, batches, strict=True):
        released, refused = results_of(endpoint, *batch)
        succeed([released])
        assert "that is this endpoint" in refused.error and refused.bad_blocks == cache.blocks(1)
        cache.check()


def test_a_fetch_of_an_empty_offer_fails_at_once(start):
    (held, source), (cache, endpoint) = start(Form(), 0), start()
    source.submit([empty := offer(held, tokens=range(0))])
    (result,) = carry_out(endpoint, fetch(cache, [source]))
    assert "the offer has the tokens range(0, 0)" in result.error
    succeed(results_of(source, empty))
    cache.check()


@slow
def test_a_signal_handler_can_close_an_endpoint_that_it_has_interrupted(start):
    held, source = start(Form(), 0)
    source.submit([offer(held)])

    def close_while_polling():
        with source._loop.changed:
            source.close()

    (thread := threading.Thread(target=close_while_polling, daemon=True)).start()
    thread.join(paged.PATIENCE.total_seconds())
    assert not thread.is_alive()


@slow
def test_a_fetch_of_an_offer_that_never_comes_times_out(start):
    (_, source), (cache, endpoint) = start(), start(timeout=BRIEF)
    (result,) = carry_out(endpoint, fetch(cache, [source]))
    # A busy machine may take that long to answer at all.
    assert re.search("made no such offer in 0.3 s|has not answered|timed out", result.error)


@slow
def test_threads_do_not_grow_with_the_peers(start):
    holders = [start(Form(), 0) for _ in range(6)]
    cache, endpoint = start()
    before = set(threading.enumerate())
    for held, source in holders:
        source.submit([offer(held)])
        succeed(carry_out(endpoint, fetch(cache, [source])))
    assert endpoint.stats()["peers"] == 6
    for thread in set(threading.enumerate()) - before:
        thread.join(paged.PATIENCE.total_seconds())
        assert not thread.is_alive(), thread


def test_closing_starts_no_thread_and_frees_a_neighbours_shared_memory(start, monkeypatch):
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:hetccl")

    gc.collect()
    before, (held, source), (cache, endpoint) = mappings(), start(WIDE, 0), start(WIDE)
    source.submit([lease := offer(held)])
    succeed(carry_out(endpoint, fetch(cache, [source])) + results_of(source, lease))
    assert mappings() > before
    # Python 3.12 does this at exit, which closes every endpoint and connector.
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError))
    endpoint.close()
    source.close()
    assert not (endpoint._loop.crash or source._loop.crash)
    assert eventually(lambda: mappings() <= before)


def test_a_neighbour_hears_all_that_was_said_while_it_was_busy_though_the_speaker_has_closed(start):
    (held, source), (cache, endpoint) = start(WIDE, 0), start(WIDE)
    source.submit([first := offer(held)])
    succeed(carry_out(endpoint, fetch(cache, [source])) + results_of(source, first))
    assert endpoint._engine._receivers[source.address]._shortcut
    # The releases are several times as long as the shortcut's ring.
    offers = [kv.Offer(f"{number:900}", [0], range(1)) for number in range(500)]
    source.submit(offers)
    source._loop.post((is_free := threading.Event()).wait)
    releases = [kv.Fetch(each.name, [], range(0), [source.address]) for each in offers]
    try:
        succeed(carry_out(endpoint, *releases))
        endpoint.close()
    finally:
        is_free.set()
    succeed(results_of(source, *offers))


def test_threads_share_a_copy_in_a_process_without_a_job_and_end_with_the_endpoints(
    start, monkeypatch
):
    def helpers():
        names = Path("/proc/self/task").glob("*/comm")
        return [name.read_text() for name in names].count("hetccl-pool\n")

    monkeypatch.setenv("HETCCL_THREADS", "3")
    monkeypatch.setattr(receiver, "_HOST_TURN_BYTES", 1 << 30)
    before, (held, source), (cache, endpoint) = helpers(), start(WIDE, 0), start(WIDE)
    source.submit([offer(held)])
    succeed(carry_out(endpoint, fetch(cache, [source])))
    cache.expect(0)
    cache.check()
    endpoint.close()
    assert helpers() == before + 2
    source.close()
    assert eventually(lambda: helpers() == before)


def test_a_short_fetch_does_not_wait_behind_a_long_one(start, monkeypatch):
    monkeypatch.setattr(sender, "SLOT_BYTES", 20 << 10)
    (held, source), (cache, endpoint) = start(Form(), 0, 1), start()
    source.submit([offer(held, 0), offer(held, 1)])
    endpoint.submit(
        [long := fetch(cache, [source], 0), short := fetch(cache, [source], 1, range(9))]
    )
    results = []
    while len(results) < 2:
        results += endpoint.poll(paged.PATIENCE)
    succeed(results)
    assert [result.transfer for result in results] == [short, long]
    cache.expect(0), cache.expect(1, range(9))
    cache.check()


@slow
def test_tcp_is_bulk_traffic_and_survives_resets_in_mid_transfer(start, monkeypatch):
    monkeypatch.setenv("HETCCL_TRANSPORT", "tcp")
    (held, source), (cache, endpoint) = start(Form(), 0), start()
    gather, start_pump, calls, are_bulk, broken = (
        HostCopier.gather,
        _core.pump_start,
        count(),
        [],
        [],
    )

    def reset_and_gather(*arguments):
        if next(calls) == 3:
            mender = source._engine._senders[0].peer.links._listener.mender
            broken.append(break_connections(list(mender._lines.values())))
        gather(*arguments)

    def note_class(*arguments):
        are_bulk.append(arguments[-1])
        return start_pump(*arguments)

    monkeypatch.setattr(HostCopier, "gather", reset_and_gather)
    monkeypatch.setattr(_core, "pump_start", note_class)
    source.submit([lease := offer(held)])
    succeed(carry_out(endpoint, fetch(cache, [source])) + results_of(source, lease))
    assert broken[0] >= 3 and are_bulk == [True, True]
    cache.expect(0)
    cache.check()


@slow
def test_an_error_on_the_endpoints_thread_is_raised_and_fails_its_peers_fetches(start):
    (held, source), (cache, endpoint) = start(Form(), 0), start()
    source._loop.copier.table = mock.Mock(side_effect=RuntimeError("out of memory"))
    source.submit([offer(held)])
    (result,) = carry_out(endpoint, fetch(cache, [source]))
    assert result.bad_blocks == cache.blocks(0)
    with pytest.raises(HetcclError, match=r"has stopped: RuntimeError\('out of memory'\)"):
        source.poll()
