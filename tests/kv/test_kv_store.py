"""The `Store` of whole sequences, in one process and in several."""

import dataclasses
import errno
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA
from support.harness import outcomes, run
from support.scenarios.caches import LAYOUT, blocks_of, flip_a_bit, kv_of, prompt
from support.scenarios.paged_store import assert_read_once_in_parallel

from hetccl import kv
from hetccl.kv import block_folder
from hetccl.kv.storage import locks

TOKENS = prompt(43)
BLOCK_BYTES = 40_000


def filled(folder, tokens=TOKENS, **options):
    store = kv.Store(folder, LAYOUT, **options)
    store.save(tokens, kv_of(tokens))
    return store


def loaded(store, tokens):
    """How many tokens it gives, all of which must be right."""
    layers = store.load(tokens)
    for got, wanted in zip(layers, kv_of(tokens, store.layout), strict=True):
        assert got.view(torch.uint8).equal(wanted[: len(got)].view(torch.uint8))
    return len(layers[0])


def stored_bytes(folder):
    files = *Path(folder).glob("??/*"), *Path(folder).glob("drafts/*")
    return sum(path.stat().st_size for path in files)


@pytest.mark.parametrize("starts", [[0] * 5, [0, 1, 2, 2, 7]], ids=["the same", "overlapping"])
def test_layers_may_share_memory(starts, tmp_path):
    store, whole = kv.Store(tmp_path, LAYOUT), kv_of(prompt(50))[0]
    layers = [whole[start : start + len(TOKENS)] for start in starts]
    assert store.save(TOKENS, layers) == 5
    assert torch.stack(store.load(TOKENS)).equal(torch.stack(layers)[:, :40])


def test_only_a_whole_shared_prefix_is_found(tmp_path):
    store = filled(tmp_path)
    assert store.lookup(TOKENS) == loaded(store, TOKENS) == 40
    assert store.lookup(torch.tensor([TOKENS], dtype=torch.int32)) == 40
    assert store.lookup([*TOKENS[:20], 1, *TOKENS[21:]]) == 16
    assert store.lookup(TOKENS[8:]) == store.lookup([]) == 0
    assert store.save(prompt(60), kv_of(prompt(60))) == 2


@pytest.mark.parametrize(
    "change",
    [{"model": "tuned"}, {"dtype": torch.float16}, {"shape": (3, 2, 80)}, {"layers": 4},
     {"block_tokens": 4}, {"dtype": torch.float8_e4m3fn}],
    ids=str,
)  # fmt: skip
def test_another_layout_has_blocks_of_its_own(change, tmp_path):
    store, other = filled(tmp_path), kv.Store(tmp_path, dataclasses.replace(LAYOUT, **change))
    assert other.lookup(TOKENS) == 0
    other.save(TOKENS, kv_of(TOKENS, other.layout))
    assert loaded(other, TOKENS) == loaded(store, TOKENS) == 40


def test_a_long_layer_is_read_by_several_threads(tmp_path):
    layout, tokens = kv.Layout("wide", 2, (8192,), torch.float32, 8), prompt(240)
    store = kv.Store(tmp_path, layout)
    store.save(tokens, kv_of(tokens, layout))
    assert loaded(store, tokens) == 240
    assert_read_once_in_parallel(lambda: store.load(tokens), tmp_path)
    for index in (21, 13):
        flip_a_bit(blocks_of(store, tokens)[index], -1)
    assert loaded(store, tokens) == 13 * 8


@pytest.mark.parametrize(("descriptors", "opens"), [(4096, 5), (8, 5 + 3)])
def test_files_stay_open_within_the_limit_on_descriptors(descriptors, opens, tmp_path, monkeypatch):
    store, read = filled(tmp_path), block_folder.blockfile.move
    by_path = []

    def noting(files, *rest):
        by_path.extend(file for file in files if isinstance(file, str))
        return read(files, *rest)

    monkeypatch.setattr(resource, "getrlimit", lambda _: (descriptors, descriptors))
    monkeypatch.setattr(block_folder.blockfile, "move", noting)
    before = {*os.listdir("/proc/self/fd")}
    assert loaded(store, TOKENS) == 40 and 5 + len(by_path) == opens
    flip_a_bit(blocks_of(store, TOKENS)[3], 7)
    flip_a_bit(blocks_of(store, TOKENS)[1], -1)
    assert loaded(store, TOKENS) == 8 and store.stats()["blocks_corrupt"] == 2
    assert {*os.listdir("/proc/self/fd")} <= before and not block_folder._kept_open


def test_safetensors_reads_a_block(tmp_path):
    tensors = safetensors.torch.load_file(blocks_of(filled(tmp_path), TOKENS)[1])
    assert tensors["layer.0003"].equal(kv_of(TOKENS)[3][8:16])


def test_a_store_of_format_1(tmp_path):
    shutil.copytree(DATA / "stores" / "version-1", tmp_path / "store")
    store = kv.Store(tmp_path / "store", kv.Layout("fixture", 3, (2, 4), torch.bfloat16, 4))
    assert loaded(store, prompt(14)) == 12


def test_a_store_of_format_1_is_evicted_from_in_the_order_of_its_times(tmp_path):
    folder = shutil.copytree(DATA / "stores" / "version-1", tmp_path / "store")
    layout = kv.Layout("fixture", 3, (2, 4), torch.bfloat16, 4)
    for age, path in enumerate(blocks_of(kv.Store(folder, layout), prompt(14))):
        os.utime(path, (1000 - age,) * 2)
    limit = stored_bytes(folder) * 5 // 4
    store, other = kv.Store(folder, layout, limit), prompt(4, seed=1)
    assert store.lookup(prompt(14)) == 12
    assert store.save(other, kv_of(other, layout)) == 1
    assert (loaded(store, prompt(14)), loaded(store, other)) == (8, 4)


def newer(path, others):
    path.write_bytes(path.read_bytes().replace(b'"version":"1"', b'"version":"3"'))


DAMAGE = {
    "cut short": ("torn", lambda path, _: os.truncate(path, path.stat().st_size - 1)),
    "emptied": ("corrupt", lambda path, _: path.write_bytes(b"")),
    "a bit of the last layer": ("corrupt", lambda path, _: flip_a_bit(path, -1)),
    "a huge header": ("corrupt", lambda path, _: flip_a_bit(path, 7)),
    "another block": ("foreign", lambda path, others: shutil.copy(others[0], path)),
    "weights": ("foreign", lambda path, _: safetensors.torch.save_file({"w": torch.ones(1)}, path)),
    "a folder": ("unreadable", lambda path, _: (path.unlink(), path.mkdir())),
    "a later format": ("newer", newer),
}


@pytest.mark.parametrize(("kind", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_block_is_a_reported_miss(kind, damage, tmp_path, caplog):
    store = filled(tmp_path)
    blocks = blocks_of(store, TOKENS)
    damage(blocks[2], blocks)
    assert loaded(store, TOKENS) == 16
    assert store.stats()[f"blocks_{kind}"] == 1
    assert str(blocks[2]) in caplog.text
    is_kept = kind in ("unreadable", "newer")
    assert store.save(TOKENS, kv_of(TOKENS)) == (not is_kept)
    assert loaded(store, TOKENS) == (16 if is_kept else 40)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1000), st.integers(0, 255))
@pytest.mark.slow
def test_no_changed_byte_is_ever_served(tmp_path_factory, place, value):
    store = filled(tmp_path_factory.getbasetemp() / "changed", TOKENS[:16])
    path = blocks_of(store, TOKENS)[1]
    with path.open("r+b") as file:
        file.seek(place)
        file.write(bytes([value]))
    assert loaded(store, TOKENS) in (8, 16)
    path.unlink(missing_ok=True)


def test_the_least_recently_used_go_first_and_a_chain_from_its_end(tmp_path):
    limit, (old, used, new) = 13 * BLOCK_BYTES, (prompt(40, seed) for seed in range(3))
    (tmp_path / "notes.safetensors").write_text("not the store's")
    store = filled(tmp_path, used, limit=limit)
    store.save(old, kv_of(old))
    store.load(used)
    store.save(new, kv_of(new))
    assert [loaded(store, tokens) for tokens in (old, used, new)] == [16, 40, 40]
    assert stored_bytes(tmp_path) <= limit and store.stats()["blocks_evicted"] == 3
    assert (tmp_path / "notes.safetensors").exists()


def test_a_prompt_past_the_limit_keeps_its_beginning(tmp_path, caplog):
    store = filled(tmp_path, prompt(80), limit=4 * BLOCK_BYTES)
    assert loaded(store, prompt(80)) == 24
    assert store.stats()["blocks_unsaved"] == 7 and "longer than its limit" in caplog.text


def on_a_full_disk(launch, folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK_BYTES // 2,) * 2)
    return filled(folder).stats()["blocks_unsaved"]


def test_a_full_disk_loses_only_the_save(tmp_path):
    assert run(on_a_full_disk, [{}], tmp_path, init=False) == [5]
    assert stored_bytes(tmp_path) == 0


def test_a_store_that_goes_missing(tmp_path, caplog):
    with pytest.raises(ValueError, match=os.strerror(errno.ENOENT)):
        kv.Store(tmp_path / "unmounted/store", LAYOUT)
    store = filled(tmp_path / "store")
    shutil.rmtree(store.folder)
    assert loaded(store, TOKENS) == store.save(TOKENS, kv_of(TOKENS)) == 0
    assert "has gone" in caplog.text and "did not take 5 blocks" in caplog.text


def writes(launch, folder, limit):
    store = kv.Store(folder, LAYOUT, limit)
    for turn in range(60):
        tokens = prompt(8 * (1 + turn % 7), (turn + launch.rank) % 9)
        store.save(tokens, kv_of(tokens))
        loaded(store, tokens)
    return store.stats()


@pytest.mark.slow
def test_several_writers_within_one_limit(tmp_path):
    limit = 20 * BLOCK_BYTES
    for stats in run(writes, [{}] * 3, tmp_path, limit, init=False):
        assert stats["blocks_saved"] and not stats["blocks_unsaved"]
        assert not any(stats[f"blocks_{kind}"] for kind in ("torn", "corrupt", "foreign"))
    assert limit / 2 < stored_bytes(tmp_path) <= limit


def test_a_second_writer_of_a_block_leaves_the_first_ones_bits(tmp_path, monkeypatch):
    late, encode = kv.Store(tmp_path, LAYOUT), safetensors.torch.save

    def overtaken(*block):
        monkeypatch.undo()
        filled(tmp_path)
        return encode(*block)

    monkeypatch.setattr(safetensors.torch, "save", overtaken)
    late.save(TOKENS, [rows + 2 for rows in kv_of(TOKENS)])
    assert loaded(late, TOKENS) == 40


def test_a_child_that_is_forked_during_a_save_does_not_keep_the_lock(tmp_path, monkeypatch):
    # To a lock, a second descriptor is what a fork leaves.
    inherited, write = [], os.pwrite
    monkeypatch.setattr(
        os, "pwrite", lambda fd, *rest: inherited.append(os.dup(fd)) or write(fd, *rest)
    )
    monkeypatch.setattr(locks, "_LOCK_SECONDS", 0.1)
    assert loaded(filled(tmp_path), TOKENS) == 40
    for fd in inherited:
        os.close(fd)


def killed_in_mid_write(launch, folder):
    store = filled(folder, TOKENS[:16])
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK_BYTES // 2,) * 2)
    store.save(TOKENS, kv_of(TOKENS))


def killed_with_the_lock(launch, folder):
    store = filled(folder, TOKENS[:16])
    os.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    store.save(TOKENS, kv_of(TOKENS))


@pytest.mark.parametrize("writer", [killed_in_mid_write, killed_with_the_lock])
def test_a_killed_writer_leaves_a_store_that_opens_whole(writer, tmp_path):
    (code,) = outcomes(writer, [{}], tmp_path, init=False)[1]
    assert code < 0 and [*tmp_path.glob("drafts/*")]
    store = kv.Store(tmp_path, LAYOUT)
    assert store.lookup(TOKENS) == loaded(store, TOKENS) == 16
    assert not [*tmp_path.glob("drafts/*")]
    assert store.save(TOKENS, kv_of(TOKENS)) == 3 and loaded(store, TOKENS) == 40


def test_bad_arguments_name_their_cause(tmp_path):
    store, layers = kv.Store(tmp_path, LAYOUT), kv_of(TOKENS)
    for cause, call in {
        "one sequence of ids": lambda: store.lookup("some text"),
        r"\[2, 1\]": lambda: store.lookup([[1], [2]]),
        "4 layers": lambda: store.save(TOKENS, layers[:4]),
        "at most the 5 tokens": lambda: store.save(TOKENS[:5], layers),
        "needs torch.bfloat16": lambda: store.save(TOKENS, [each.float() for each in layers]),
        "limit='lots' is not a size": lambda: kv.Store(tmp_path, LAYOUT, "lots"),
        "at least 1": lambda: dataclasses.replace(LAYOUT, layers=0),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
