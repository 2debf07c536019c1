"""An endpoint's loads and saves, on both read paths."""

import threading
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from support.scenarios.paged import (
    TOKENS,
    WIDE_MODEL,
    Form,
    carry_out,
    keys_of,
    results_of,
    store_for,
    succeed,
)

from hetccl import kv
from hetccl.kv.engine.copiers import HostCopier

STORED = range(192)
slow = pytest.mark.slow
on_both_paths = pytest.mark.parametrize("path", ["prefill", pytest.param("decode", marks=slow)])


def save(cache, request=0, tokens=range(TOKENS)):
    return kv.Save("", cache.blocks(request), tokens, keys_of(request))


def load(cache, request=0, tokens=STORED, via=()):
    return kv.Load("", cache.blocks(request), tokens, keys_of(request), [e.address for e in via])


def saved(start, folder, form=Form(), **options):  # noqa: B008
    """A worker that has saved request 0."""
    cache, endpoint = start(form, 0, store=(store := store_for(folder, form, **options)))
    succeed(carry_out(endpoint, save(cache, 0, range(70)), save(cache, 0, range(70, TOKENS))))
    return endpoint, store


@on_both_paths
def test_what_one_worker_saves_another_of_a_different_form_loads(start, tmp_path, path):
    saver, theirs = saved(start, tmp_path, Form("transposed", 8))
    assert theirs.lookup(keys_of(0)) == 6
    form = Form("bth", 20, shard=(1, 2), stage=(1, 2))
    cache, endpoint = start(form, store=(mine := store_for(tmp_path, form)))
    succeed(carry_out(endpoint, load(cache, 0, range(45, 190), [saver] * (path == "decode"))))
    cache.expect(0, range(45, 190))
    cache.check()
    reads = [bool(store.stats()["bytes_read"]) for store in (mine, theirs)]
    assert reads == [path == "prefill", path == "decode"]


@slow
def test_shards_save_their_parts_in_a_wider_dtype_for_a_worker_with_other_scales(start, tmp_path):
    form = Form(dtype=torch.float8_e4m3fn, model=WIDE_MODEL, is_scaled=True)
    for rank in range(3):
        saver, _ = saved(start, tmp_path, replace(form, shard=(rank, 3)), dtype=torch.float16)
    form = Form(dtype=torch.float8_e4m3fnuz, model=WIDE_MODEL)
    cache, endpoint = start(form, store=store_for(tmp_path, form, dtype=torch.float16))
    succeed(carry_out(endpoint, load(cache, via=[saver])))
    cache.expect(0, STORED)
    cache.check()
    with pytest.raises(ValueError, match=r"cannot be stored as torch\.float8_e4m3fn;"):
        start(form, store=store_for(tmp_path, form, dtype=torch.float8_e4m3fn))
    with pytest.raises(ValueError, match=r"layer 0 has heads 0 to 5 of 6, .* but the store has"):
        start(form, store=store_for(tmp_path, Form()))


def test_a_store_of_fp8_takes_no_cache_with_scales(start, tmp_path):
    form = Form(dtype=torch.float8_e4m3fn, is_scaled=True)
    with pytest.raises(ValueError, match=r"has the scale 0\.5, .* give the store torch\.bfloat16"):
        start(form, store=store_for(tmp_path, form))


@slow
def test_fp8_is_stored_without_loss_as_itself_or_with_its_scales_applied(start, tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).view(1, 1, 32, 8)
    codes[codes % 128 == 127] = 0  # The NaNs.
    for scale, dtype in [(1, torch.float8_e4m3fn), (0.0123, torch.bfloat16), (777, torch.bfloat16)]:
        store = kv.BlockStore(tmp_path, str(scale), [(1, 8, dtype)], 32)
        pages = torch.cat([codes, torch.zeros_like(codes)])
        layer = kv.Layer(pages.view(torch.float8_e4m3fn), scales=(scale, 1))
        with kv.Endpoint([layer], model="", store=store) as endpoint:
            succeed(carry_out(endpoint, kv.Save("", [0], range(32), ["key"])))
            succeed(carry_out(endpoint, kv.Load("", [1], range(32), ["key"])))
        assert pages[1].equal(codes[0])


def test_a_save_cannot_take_a_stored_block_whose_start_is_still_being_loaded(start, tmp_path):
    cache, endpoint = start(store=store_for(tmp_path, Form()))
    with pytest.raises(ValueError, match="use the same tokens of block"):
        endpoint.submit([load(cache, 0, range(10)), save(cache, 0, range(20, 32))])


@on_both_paths
def test_a_damaged_block_leaves_the_tokens_before_it_and_blocks_to_recompute(start, tmp_path, path):
    held, saver = start(Form(), 0, store=store_for(tmp_path, Form()))
    succeed(carry_out(saver, save(held, 0, range(96))))
    before = set(tmp_path.rglob("*.safetensors"))
    succeed(carry_out(saver, save(held, 0, range(96, 128))))
    (fourth,) = set(tmp_path.rglob("*.safetensors")) - before
    succeed(carry_out(saver, save(held)))
    fourth.write_bytes(fourth.read_bytes()[:-100] + bytes([1]) * 100)
    cache, endpoint = start(Form(block_tokens=20), store=store_for(tmp_path, Form()))
    via = [saver] * (path == "decode")
    result, other = carry_out(endpoint, load(cache, via=via), load(cache, 1, range(7, 64), via))
    error = "the store has no intact block for token 96"
    assert result[1:] == (range(96), cache.blocks(0)[4:], error)
    assert (other.tokens, other.bad_blocks) == (range(7, 7), cache.blocks(1)[:4])
    cache.expect(0, range(96))
    cache.check()


@slow
@pytest.mark.parametrize("fault", ["closed", "no store", "another store"])
def test_a_load_that_a_peer_cannot_forward_is_read_here_with_a_warning(
    start, tmp_path, caplog, fault
):
    saved(start, tmp_path)
    theirs = store_for(tmp_path, Form(), 16) if fault == "another store" else None
    _, peer = start(store=theirs)
    if fault == "closed":
        peer.close()
    cache, endpoint = start(store=store_for(tmp_path, Form()))
    succeed(carry_out(endpoint, load(cache, via=[peer])))
    cache.expect(0, STORED)
    cache.check()
    assert "reads the store itself, and not through a peer" in caplog.text


def test_a_cancelled_save_keeps_its_finished_blocks_and_none_that_were_reused(
    start, tmp_path, monkeypatch
):
    cache, endpoint = start(Form(), 0, store=(store := store_for(tmp_path, Form())))
    preempted, gather = save(cache), HostCopier.gather

    def reuse_before_the_second(copier, plan, blocks, tokens, *rest):
        if tokens.start:
            endpoint.cancel(preempted)
            cache.buffer.zero_()
        gather(copier, plan, blocks, tokens, *rest)

    monkeypatch.setattr(HostCopier, "gather", reuse_before_the_second)
    assert carry_out(endpoint, preempted)[0][1:] == (range(64), [], "it was cancelled")
    assert store.lookup(keys_of(0)) == 2
    other, loader = start(store=store)
    succeed(carry_out(loader, load(other, 0, range(64))))
    other.expect(0, range(64))
    other.check()


@slow
def test_storage_that_hangs_fails_its_transfers(start, tmp_path):
    class Hanging(kv.BlockStore):
        def load(self, *arguments, **named):
            go.wait()
            return super().load(*arguments, **named)

        def save(self, *arguments, **named):
            go.wait()
            return super().save(*arguments, **named)

    saved(start, tmp_path)
    store, go = store_for(tmp_path, Form(), kind=Hanging), threading.Event()
    cache, endpoint = start(Form(), 1, store=store, timeout=timedelta(seconds=0.2))
    try:
        for result in carry_out(endpoint, load(cache), save(cache, 1)):
            assert not result.tokens
            assert result.error == f"the store {tmp_path} has not answered for 0.2 s"
    finally:
        go.set()
    endpoint.close()
    cache.check()


@slow
def test_the_read_queue_counts_the_tokens_of_peers_too(start, tmp_path):
    class Gated(kv.BlockStore):
        def load(self, *arguments, **named):
            reading.set()
            go.wait()
            return super().load(*arguments, **named)

    saved(start, tmp_path)
    reading, go = threading.Event(), threading.Event()
    _, decoder = start(store=store_for(tmp_path, Form(), kind=Gated))
    cache, endpoint = start(store=store_for(tmp_path, Form()))
    endpoint.submit([forwarded := load(cache, 0, range(64, 192), [decoder])])
    reading.wait()
    queues = [each.stats()["read_queue"] for each in (endpoint, decoder)]
    go.set()
    assert queues == [0, 128]
    succeed(results_of(endpoint, forwarded))
    assert decoder.stats()["read_queue"] == 0


@slow
def test_a_save_to_a_folder_that_has_gone_and_keys_that_are_wrong_are_errors(start, tmp_path):
    cache, endpoint = start(Form(), 0, store=store_for(tmp_path / "kv", Form()))
    with pytest.raises(ValueError, match="has 5 keys, and needs the first 6"):
        endpoint.submit([kv.Load("", cache.blocks(0), range(161), keys_of(0)[:5])])
    (result,) = carry_out(endpoint, kv.Load("", cache.blocks(0), range(32), [0.5]))
    assert "a key holds a float" in result.error
    (tmp_path / "kv").rename(tmp_path / "elsewhere")
    (result,) = carry_out(endpoint, save(cache))
    assert (result.tokens, "has no room for the blocks" in result.error) == (range(0), True)
