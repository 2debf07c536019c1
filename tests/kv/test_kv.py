"""KV between prefill and decode ranks."""

import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import CHECKOUT
from support.doubles import needs_vendor
from support.doubles.nics import with_nics
from support.harness import SMALL_BUFFERS, each_with, layout, on_doubles, run
from support.scenarios import caches, eventually
from support.scenarios.caches import (
    LAYOUT,
    accept_all,
    assert_idle,
    blocks_of,
    compute,
    connect,
    flip_a_bit,
    kv_of,
    prompt,
    serve,
    thread_names,
)  # fmt: skip

from hetccl import kv
from hetccl.c10d.gathering import gather_json
from hetccl.errors import PeerError
from hetccl.kv.block_folder import BlockFolder
from hetccl.kv.reader import Reader
from hetccl.link.budget import budget

EXAMPLES = CHECKOUT / "examples"


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.slow)])
def test_both_paths(transport, tmp_path):
    run(caches.both_paths, layout("ab", transport=transport), tmp_path)


@pytest.mark.slow
@needs_vendor("hip")
def test_both_paths_between_vendors_over_rdma(tmp_path):
    ranks = on_doubles(each_with(layout("ab", transport="rdma"), SMALL_BUFFERS), "cuda:0 rocm:0")
    run(caches.both_paths, with_nics(ranks, tmp_path), tmp_path / "store")


@needs_vendor("torch_npu")
def test_both_paths_from_ascend(tmp_path):
    run(caches.both_paths, on_doubles(layout("ab"), "ascend:0 cpu"), tmp_path)


def test_a_llama_gets_the_saved_caches_logits_and_one_process_s_text(tmp_path):
    run(caches.llama_turns, layout("ab"), tmp_path)


def test_a_model_is_known_by_its_weights():
    from hetccl.kv.transformers import layout_of

    model, tuned = caches.tiny_llama(), caches.tiny_llama()
    assert layout_of(model) == layout_of(tuned)
    tuned.model.embed_tokens.weight.data[-1, 5] *= 1.001
    assert layout_of(model) != layout_of(tuned)
    assert layout_of(model, name="one") == layout_of(tuned, name="one")
    before, tuned.config.hidden_act = layout_of(tuned), "gelu"
    assert layout_of(tuned) != before
    tuned.config.rope_parameters["rope_type"] = "dynamic"
    with pytest.raises(ValueError, match="changes with the prompt's length"):
        layout_of(tuned)
    model.config.layer_types, model.config.sliding_window = ["sliding_attention"] * 4, 8
    with pytest.raises(ValueError, match="not plain full attention"):
        layout_of(model)


def recomputes(rank, folder):
    tokens = prompt(200)
    with connect(folder / "store") as connector:
        if rank:
            return accept_all(connector)
        serve(connector, tokens)
        blocks = blocks_of(connector.store, tokens)
        for path in ("prefill", "decode"):
            flip_a_bit(blocks[4], -1)
            os.truncate(blocks[9], 5000)
            assert serve(connector, tokens, path=path) == [192, 72, 32]
            assert serve(connector, tokens, path=path) == [192]
        shutil.rmtree(folder / "store")
        assert serve(connector, tokens) == [0]
        assert_idle(connector)


def test_bad_blocks_and_a_missing_store_are_recomputed(tmp_path):
    assert run(recomputes, layout("ab"), tmp_path)[1] == [200] * 6


def with_separate_and_full_stores(rank, folder):
    with connect(folder / str(rank), limit=200_000) as connector:
        if rank:
            return accept_all(connector)
        assert serve(connector, prompt(100)) == [0]
        assert serve(connector, prompt(100), path="decode") == [32, 0]
        assert serve(connector, prompt(100), decode=None) == [32]


def test_a_full_store_that_the_decode_rank_does_not_share(tmp_path):
    assert run(with_separate_and_full_stores, layout("ab"), tmp_path)[1] == [100, 100]


def misses_at_once(rank, folder):
    add = Reader.add
    if rank:
        # The reader finds the block missing while the thread that gave it the job stands still.
        Reader.add = lambda *given: (add(*given), time.sleep(0.2))
    return with_separate_and_full_stores(rank, folder)


def test_a_decode_ranks_quick_miss_is_not_raised_by_start_load(tmp_path):
    assert run(misses_at_once, layout("ab"), tmp_path)[1] == [100, 100]


def many_at_once(rank, folder, turns):
    """Some are cancelled at any point. Memory is short, so some are refused for a while."""
    chance, before = random.Random(rank), (threading.active_count(), os.listdir("/proc/self/fd"))
    served = {2: [], 3: []}
    with connect(folder, prefill=[0, 1], decode=[2, 3], memory="8M") as connector:
        if rank > 1:
            served = accept_all(connector)
        for _ in range(turns * (rank < 2)):
            batch = []
            for _ in range(chance.randint(1, 5)):
                tokens, decode = (
                    prompt(chance.randint(1, 500), chance.randrange(3)),
                    chance.choice([2, 3]),
                )
                path = chance.choice(["auto", "prefill", "decode"])
                try:
                    batch.append((connector.start_load(tokens, decode=decode, path=path), decode))
                except kv.NoRoomError as error:
                    assert "raise the connector's memory" in str(error)
            assert connector.stats()["memory_in_use"] <= 8 << 20
            for request, decode in chance.sample(batch, len(batch)):
                if (stop := chance.randrange(2 * LAYOUT.layers)) < LAYOUT.layers:
                    for layer, rows in enumerate(kv_of(request.tokens)[:stop]):
                        request.wait_for_layer(layer)
                        request.save_layer(layer, rows[request.cached :])
                    request.cancel()
                else:
                    compute(request)
                    request.wait_for_saves({"length": len(request.tokens)})
                    served[decode].append(len(request.tokens))
        assert_idle(connector)
    dist.barrier()
    time.sleep(0.3)
    assert threading.active_count() <= before[0]
    assert len(os.listdir("/proc/self/fd")) <= len(before[1])
    dist.barrier()
    return served


def with_a_warm_world(rank, *arguments):
    gather_json(rank)
    dist.barrier()
    return many_at_once(rank, *arguments)


@pytest.mark.parametrize(
    ("transport", "turns"), [("shm", 15), pytest.param("tcp", 150, marks=pytest.mark.exhaustive)]
)
def test_requests_in_any_order_and_cancelled_ones_leak_nothing(transport, turns, tmp_path):
    first, second, *got = run(
        with_a_warm_world, layout("aabb", transport=transport), tmp_path, turns
    )
    for rank, lengths in enumerate(got, 2):
        assert lengths and sorted(lengths) == sorted(first[rank] + second[rank])


def waits_for_memory(rank, folder):
    """The decode rank's storage hangs, and so keeps the memory of a cancelled request."""
    reading, healed, read = folder / "reading", folder / "healed", BlockFolder.read

    def hang(*given):
        reading.touch()
        while not healed.exists():
            time.sleep(0.01)
        return read(*given)

    with connect(folder / "store", memory="2M" if rank else "16M") as connector:
        if rank:
            BlockFolder.read = hang
            return accept_all(connector)
        serve(connector, prompt(300), decode=None)
        with connector.start_load(prompt(300), decode=1, path="decode"):
            assert eventually(reading.exists)
        with ThreadPoolExecutor(2) as threads:
            served = threads.submit(serve, connector, prompt(300), path="prefill")
            given_up = threads.submit(connector.start_load, prompt(301), decode=1, path="prefill")
            try:
                assert eventually(lambda: connector.stats()["requests"] == 2)
                assert serve(connector, prompt(10, 1)) == [0]
                # This is what a timeout does to a request that has not yet started.
                side = connector._side
                side.end(next(task for task in side._tasks.values() if len(task._ids) == 301))
                assert serve(connector, prompt(11, 2)) == [0]
                assert not served.done()
            finally:
                healed.touch()
        assert served.result() == [296] and "has ended" in str(given_up.exception())


def test_a_request_that_waits_for_the_decode_ranks_memory_holds_up_no_other(tmp_path):
    assert run(waits_for_memory, layout("ab"), tmp_path)[1] == [10, 11, 300]


def with_more_peers(rank, folder):
    def threads_with(decode):
        with connect(folder / str(len(decode)), decode=decode) as connector:
            if rank in decode:
                return accept_all(connector)
            for each in decode * (not rank):
                serve(connector, prompt(100, each), each)
                serve(connector, prompt(100, each), each, path="decode")
            # A thread that connects ends a moment later.
            assert eventually(lambda: not {"hetccl-answer", "hetccl-kv-dial"} & {*thread_names()})
            return sorted(name for name in thread_names() if name != "hetccl-redial")

    return threads_with([1]), threads_with([1, 2, 3])


@pytest.mark.slow
def test_threads_do_not_grow_with_the_peers(tmp_path):
    with_one, with_three = run(with_more_peers, layout("abbb"), tmp_path)[0]
    assert "hetccl-kv" in with_one and with_one == with_three


def with_a_long_prompt(rank, folder):
    tokens, store = prompt(300_001), kv.Store(folder, kv.Layout("m", 1, (3,), torch.int8, 1 << 17))
    rows = (torch.arange(3 * len(tokens)) % 127).to(torch.int8).view(-1, 3)
    with kv.Connector(store, prefill=[0], decode=[1], memory="4M") as connector:
        for path in ("prefill", "decode"):
            if rank:
                handover = connector.accept(caches.PATIENCE)
                assert handover.tokens == tokens and handover.layers[0].equal(rows)
                continue
            with connector.start_load(tokens, decode=1, path=path) as request:
                assert request.cached == (1 << 18) * (path == "decode")
                assert request.wait_for_layer(0).equal(rows[: request.cached])
                request.save_layer(0, rows[request.cached :])
                request.wait_for_saves()


def test_a_prompt_whose_ids_exceed_a_message_and_whose_kv_has_an_odd_size(tmp_path):
    run(with_a_long_prompt, layout("ab", transport="tcp"), tmp_path)


def without_memory_for_a_link(rank, folder):
    with connect(folder) as connector, pytest.raises(PeerError, match="HETCCL_HOST_MEMORY"):
        budget.reserve(budget.limit.plus(budget.reserved, -1))
        connector.accept(caches.PATIENCE) if rank else serve(connector, prompt(100))


@pytest.mark.slow
def test_both_ranks_hear_why_their_link_cannot_be_made(tmp_path):
    run(without_memory_for_a_link, layout("ab", transport="tcp"), tmp_path)


def with_links_both_ways(rank, folder):
    with connect(folder, decode=[1, 2]) as connector:
        if rank:
            return accept_all(connector)
        for decode in (1, 2):
            assert serve(connector, prompt(100, decode), decode) == [0]
            assert serve(connector, prompt(100, decode), decode, path="decode") == [96]


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "limit"), [("tcp", "200K"), ("shm", "1M")])
def test_links_fit_a_small_limit_that_only_one_rank_has(transport, limit, tmp_path):
    ranks = layout("abb", transport=transport)
    ranks[0]["HETCCL_HOST_MEMORY"] = limit
    assert run(with_links_both_ways, ranks, tmp_path)[1:] == [[100, 100]] * 2


def misused(launch, folder):
    launch.init("gloo")
    rank, other = launch.rank, kv.Store(folder, kv.Layout("model", 4, (1,), torch.float32))
    with pytest.raises(ValueError, match="layers=5 on rank 0, but 4 on rank 1"):
        kv.Connector(other if rank else kv.Store(folder, LAYOUT), prefill=[0], decode=[1])
    with pytest.raises(ValueError, match="must be different ranks"):
        connect(folder, decode=[0, 1])
    with pytest.raises(ValueError, match="rank 1 cannot have memory="):
        connect(folder, memory=1 << (20 + 35 * rank))
    connector, tokens, rows = connect(folder, memory="1M"), prompt(20), kv_of(prompt(20))
    if rank:
        with pytest.raises(ValueError, match="not a prefill rank"):
            connector.start_load(tokens)
        assert connector.accept(timedelta()) is None
        dist.barrier()
        return accept_all(connector)
    dist.barrier()
    serve(connector, tokens)
    with pytest.raises(kv.NoRoomError, match=r"rank 1 .* 300 tokens"):
        connector.start_load(prompt(300), decode=1)
    connector.start_load(tokens, decode=1)
    assert_idle(connector)
    request = connector.start_load(tokens, decode=1)
    for cause, call in {
        "not a decode rank": connector.accept,
        "decode=5": lambda: connector.start_load(tokens, decode=5),
        "path='decode'": lambda: connector.start_load(tokens, path="decode"),
        "no tokens": lambda: connector.start_load([]),
        "out of turn": lambda: request.wait_for_layer(1),
        "no layer 5": lambda: request.wait_for_layer(5),
        "wait_for_layer first": lambda: request.save_layer(0, rows[0][16:]),
        "needs torch.bfloat16": lambda: request.save_layer(0, rows[0].float()),
        "lacks its last 4": request.wait_for_saves,
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
    compute(request)
    request.wait_for_saves({"length": 20})
    with pytest.raises(ValueError, match="has ended"):
        request.wait_for_layer(0)
    connector.close()
    with pytest.raises(ValueError, match="is closed"):
        connector.start_load(tokens)


def test_misuse_under_a_gloo_world_loses_nothing(tmp_path):
    assert run(misused, layout("ab"), tmp_path, init=False)[1] == [20, 20]


def python(*arguments):
    command, settings = [sys.executable, *arguments], {**os.environ, "HETCCL_DEVICE": "cpu"}
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_benchmark():
    flags = "--layout 1+2 --trace 32k --agents 3 --turns 2 --storage 1G --compute 5 --trials 1"
    printed = python("-m", "hetccl", "bench", "kv", *flags.split())
    assert "Emulated" in printed and "Wrong layers: 0" in printed
    assert len(re.findall(r"\d\.\d\dx", printed)) == 4


@pytest.mark.slow
def test_the_chat_with_a_real_llama():
    printed = python(str(EXAMPLES / "kv_chat.py"))
    assert "Paris" in printed
    assert {*re.findall(r"\[[1-9]\d* of \d+ tokens cached, read by the (\w+)", printed)} == {
        "prefill",
        "decode",
    }
