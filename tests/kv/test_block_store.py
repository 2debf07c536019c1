"""`BlockStore`: keys, parts, pages, and damaged files."""

import os
import random
import shutil
import zlib

import numpy as np
import pytest
import safetensors
import torch
from support import DATA
from support.scenarios.caches import flip_a_bit, prompt
from support.scenarios.paged_store import (
    KEYS,
    LAYERS,
    ORDERS,
    Rank,
    assert_read_once_in_parallel,
    bytes_of,
    files_of,
    ranks_of,
    store_in,
)

from hetccl import _core
from hetccl.kv.storage import BlockStore

STAGES = [range(1), range(1, 4)]


def saved(folder, size=1, stages=None, keys=KEYS, **options):
    store = store_in(folder, **options)
    for rank in ranks_of(store, keys, size, stages):
        rank.save()
    return store


@pytest.mark.parametrize("bits", [0, 128, 256, 512])
def test_the_checksum_is_zlibs(bits):
    chance = random.Random(bits)
    data = np.frombuffer(chance.randbytes(70_000), np.uint8)
    for size in (*range(800), 4096, 65_537):
        seed, start = chance.getrandbits(32), chance.randrange(64)
        wanted = zlib.crc32(data[start : start + size], seed)
        assert _core.crc32(seed, data.ctypes.data + start, size, bits) == wanted


@pytest.mark.parametrize(
    ("savers", "loaders"),
    [
        ({}, {"size": 4, "stages": STAGES, "page_tokens": 16, "start": 24}),
        ({"size": 4, "order": "tokens first"}, {"page_tokens": 3, "start": 5}),
        (
            {"size": 2, "stages": STAGES, "order": "transposed", "start": 2},
            {"size": 8, "stages": [range(2), range(2, 4)], "order": "tokens first"},
        ),
        ({"size": 8, "page_tokens": 32}, {"size": 2, "order": "transposed", "start": 7}),
    ],
)
def test_savers_and_loaders_may_divide_and_arrange_kv_differently(savers, loaders, tmp_path):
    store = store_in(tmp_path)
    for rank in ranks_of(store, KEYS, **savers):
        rank.save()
    assert store.lookup([*KEYS, "absent", KEYS[0]]) == 6
    assert {rank.load() for rank in ranks_of(store_in(tmp_path), KEYS, **loaders)} == {6}
    # A head that several ranks hold is stored once.
    stored = [safetensors.deserialize(path.read_bytes()) for path in files_of(store, KEYS[0])]
    whole = sum(bytes_of(store, KEYS[:1], layer).numel() for layer in range(4))
    assert sum(len(dict(tensors)["kv"]["data"]) for tensors in stored) == whole


def test_a_block_is_found_only_once_every_part_is_there(tmp_path):
    store = store_in(tmp_path)
    *early, last = ranks_of(store, KEYS, 2, STAGES)
    for rank in early:
        assert rank.save() == 6 and store.lookup(KEYS) == 0
    assert (early[0].load(), last.load(), Rank(store, KEYS).load()) == (6, 0, 0)
    assert last.save() == 6 and store.lookup(KEYS) == 6
    assert [rank.save() for rank in (last, Rank(store, KEYS), *ranks_of(store, KEYS, 4))] == [0] * 6


def test_the_blocks_of_a_prompt_may_come_from_different_servers(tmp_path):
    for count, size in enumerate([2, 1, 4, 2, 1], 1):
        store = saved(tmp_path, size, keys=KEYS[:count])
    # Half of the last block comes from each of two servers.
    for shard in ((0, 2), (2, 4), (3, 4)):
        Rank(store, KEYS, shard).save()
    assert [len(files_of(store, key)) for key in KEYS] == [2, 1, 4, 2, 1, 3]
    assert store.lookup(KEYS) == 6
    assert {rank.load() for size in (1, 4) for rank in ranks_of(store, KEYS, size)} == {6}
    assert not store.stats()["blocks_missing"]


def test_mla_is_one_file_that_the_first_rank_writes(tmp_path):
    store = store_in(tmp_path, layers=[(1, 36, torch.bfloat16)] * 3)
    ranks = ranks_of(store, KEYS, 3)
    assert [rank.save() for rank in reversed(ranks)] == [0, 0, 6]
    assert [path.parent.parent for path in files_of(store, KEYS[0])] == [tmp_path]
    assert [rank.load() for rank in ranks] == [6] * 3


@pytest.mark.slow
@pytest.mark.parametrize("order", ["heads first", "tokens first"])
def test_long_pieces_are_moved_in_batches_by_several_threads(order, tmp_path):
    # One layer fills a batch with bytes, and the other with runs.
    layers = [(2, 130, torch.uint8), (2, 3, torch.uint8)]
    store = store_in(tmp_path, layers=layers, block_tokens=2100)
    rank = Rank(store, KEYS[:4], page_tokens=1400, order=order)
    assert rank.save() == rank.load() == 4
    flip_a_bit(files_of(store, KEYS[2])[0], 300_000)
    assert rank.load() == 2


@pytest.mark.parametrize("width", [1, 63, 64, 200, 512, 656, 1152, 70_000])
@pytest.mark.parametrize("skew", [0, 1, 48])
def test_rows_of_any_length_and_alignment_are_loaded_exactly(width, skew, tmp_path):
    store = store_in(tmp_path, layers=[(2, width, torch.uint8)], block_tokens=5)
    values = torch.randint(255, (2, 2, 5, width), dtype=torch.uint8)
    assert store.save(["a", "b"], [values]) == 2
    for gap in (0, 3, 64):
        got, wanted = (torch.full((skew + 20 * (width + gap) + 64,), 255).byte() for _ in range(2))
        rows = [each[skew:-64].view(2, 2, 5, -1)[..., :width] for each in (got, wanted)]
        rows[1].copy_(values)
        assert store.load(["a", "b"], rows[:1]) == 2 and got.equal(wanted)


@pytest.mark.parametrize("blocks", [1, 3, 11])
def test_a_load_reads_each_byte_once_on_several_threads(blocks, tmp_path):
    store = store_in(tmp_path, layers=[(1, 1 << 16, torch.uint8)] * 7, block_tokens=8)
    keys, values = range(blocks), torch.randint(256, (7, blocks, 1, 8, 1 << 16), dtype=torch.uint8)
    store.save(keys, values)
    got = torch.zeros_like(values)
    assert_read_once_in_parallel(lambda: store.load(keys, got), tmp_path)
    assert got.equal(values)
    # Another thread than the one that has the header reads the file's end.
    flip_a_bit(files_of(store, blocks - 1)[0], -1)
    assert store.load(keys, got) == blocks - 1 and store.stats()["blocks_corrupt"] == 1


def test_skipped_blocks_are_not_written_and_need_no_pages(tmp_path):
    store = store_in(tmp_path)
    rank = Rank(store, KEYS)
    assert store.save(KEYS, rank.caches(6), [-1] * 8 + rank.table[8:], skip=4) == 2
    assert (store.lookup(KEYS), store.lookup(KEYS[4:])) == (0, 2)
    assert rank.save(skip=9) == 0 and rank.save() == 4 and rank.load() == 6


def test_no_two_keys_share_a_block_and_none_leaves_the_folder(tmp_path):
    keys = [
        "", b"", None, (), ((),), (None,), "a", b"a", ("a",), ("a", ""), ("", "a"), ("ab", "c"),
        ("a", "bc"), (("a", "b"), "c"), ("a", ("b", "c")), "s1:a", 1, -1, "1", b"\1", 1 << 20_000,
        "../../outside", "/", "\0", "A", "\ud83d\ude00", "\U0001f600", "\udc80", b"\x80",
        "\u00e9", "e\u0301", "x" * 100_000,
    ]  # fmt: skip
    store = store_in(tmp_path / "store", layers=[(1, 1, torch.int64)], block_tokens=1)
    numbers = torch.arange(len(keys)).view(-1, 1, 1, 1)
    assert store.save(keys, [numbers]) == len(keys)
    assert store.load(keys, [got := torch.full_like(numbers, -1)]) == len(keys)
    assert got.equal(numbers) and os.listdir(tmp_path) == ["store"]
    assert store.lookup([["ab", "c"], bytearray(b"a"), np.int32(1)]) == 3


def test_two_salts_share_no_block(tmp_path):
    store, tokens = store_in(tmp_path), prompt(27)
    salts = None, "", "tenant", b"tenant", ("tenant", "adapter"), ("tenant", 2)
    for salt in salts:
        keys = store.keys_of(tokens, salt)
        assert [store.lookup([key]) for key in keys] == [0] * 3
        assert Rank(store, keys).save() == 3
    assert [Rank(store, store.keys_of(tokens, salt)).load() for salt in salts] == [3] * 6
    assert store.lookup(store.keys_of(torch.tensor([*tokens[:20], 1, *tokens[21:]]))) == 2
    assert store.lookup(store.keys_of([1, *tokens[1:]])[1:]) == 0


def test_another_model_has_blocks_of_its_own(tmp_path):
    saved(tmp_path)
    for other in (
        BlockStore(tmp_path, "tuned", LAYERS, 8),
        store_in(tmp_path, block_tokens=4),
        store_in(tmp_path, layers=LAYERS[:3]),
        store_in(tmp_path, layers=[*LAYERS[:3], (4, 24, torch.float16)]),
    ):
        assert other.lookup(KEYS) == 0


def test_a_store_of_format_2(tmp_path):
    folder = shutil.copytree(DATA / "stores" / "version-2", tmp_path / "store")
    store = store_in(folder)
    keys = [*store.keys_of(prompt(16), ("tenant", 7)), (b"\xff", "text", -3, None)]
    assert [len(files_of(store, key)) for key in keys] == [1, 4, 1]
    assert store.lookup(keys) == Rank(store, keys).load() == 3
    # Its journal is read too: eviction finds the files although the folder is not listed.
    store = store_in(folder, limit=6000)
    store._files._evictor._list = None
    assert Rank(store, ["new"]).save() == 1 and store.stats()["blocks_evicted"] == 6


def replace(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new, 1))


def splice(path, other):
    """Keeps the file's header, with another block's checksums and KV."""
    length = 8 + int.from_bytes(path.read_bytes()[:8], "little")
    path.write_bytes(path.read_bytes()[:length] + other.read_bytes()[length:])


DAMAGE = {
    "cut short": ("torn", lambda path, _: os.truncate(path, path.stat().st_size - 1)),
    "grown": ("torn", lambda path, _: os.truncate(path, path.stat().st_size + 1)),
    "emptied": ("corrupt", lambda path, _: path.write_bytes(b"")),
    "a bit": ("corrupt", lambda path, _: flip_a_bit(path, -1)),
    "a huge header": ("corrupt", lambda path, _: flip_a_bit(path, 7)),
    "another block": ("foreign", lambda path, other: shutil.copy(other, path)),
    "another block's contents": ("corrupt", splice),
    "a later format": ("newer", lambda path, _: replace(path, b'"version":"2"', b'"version":"3"')),
    "a folder": ("unreadable", lambda path, _: (path.unlink(), path.mkdir())),
    "a pipe": ("unreadable", lambda path, _: (path.unlink(), os.mkfifo(path))),
    "deleted": ("missing", lambda path, _: path.unlink()),
}


@pytest.mark.parametrize(("kind", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_part_is_a_reported_miss(kind, damage, tmp_path, caplog):
    store = saved(tmp_path, 2)
    path = files_of(store, KEYS[2])[1]
    damage(path, files_of(store, KEYS[0])[1])
    assert Rank(store, KEYS).load() == 2
    assert store.stats()[f"blocks_{kind}"] == 1 and str(path.parent) in caplog.text
    is_kept = kind in ("unreadable", "newer")
    assert Rank(store, KEYS, (1, 2)).save() == (not is_kept)
    assert Rank(store, KEYS).load() == (2 if is_kept else 6)


def test_every_bad_block_of_a_load_is_reported(tmp_path, caplog):
    store = saved(tmp_path)
    for index in (1, 3, 5):
        flip_a_bit(files_of(store, KEYS[index])[0], -1)
    assert Rank(store, KEYS, order="transposed").load() == 1
    assert store.stats()["blocks_corrupt"] == 3 and "head 3 of layer 3" in caplog.text
    assert Rank(store, KEYS).save() == 3


@pytest.mark.parametrize("order", ORDERS)
def test_a_load_refuses_pages_that_overlap(order, tmp_path):
    store = saved(tmp_path)
    rank = Rank(store, KEYS, order=order)
    *others, last = rank.caches(0)
    longer = torch.cat([last, last])
    expanded = [last.narrow(dim, 0, 1).expand_as(last) for dim in range(4)]
    for first, fourth in [(last, last), (longer, longer[1:]), *((others[0], x) for x in expanded)]:
        with pytest.raises(ValueError, match="share memory"):
            store.load(KEYS, [first, *others[1:], fourth], rank.table)
    # Layers may be interleaved in one tensor, page by page.
    both = torch.stack([last, last], 1)
    assert store.load(KEYS, [both[:, 0], *others[1:], both[:, 1]], rank.table) == 6
    assert both[:, 1].view(torch.uint8).equal(rank.caches(6)[3].contiguous().view(torch.uint8))


@pytest.mark.slow
def test_a_change_to_any_byte_is_detected(tmp_path):
    store = saved(tmp_path, keys=KEYS[:1], layers=[(2, 3, torch.uint8), (1, 5, torch.uint8)])
    [path], caches = files_of(store, KEYS[0]), Rank(store, KEYS[:1]).caches(0)
    content = path.read_bytes()
    for place in range(len(content)):
        path.write_bytes(content)
        flip_a_bit(path, place)
        assert store.load(KEYS[:1], caches) == 0
    kinds = "corrupt", "foreign", "newer"
    assert sum(store.stats()[f"blocks_{kind}"] for kind in kinds) == len(content)


def test_bad_arguments_name_their_cause(tmp_path):
    store = saved(tmp_path)
    rank = Rank(store, KEYS)
    caches, table = rank.caches(0), rank.table
    (freed := caches[3].clone()).untyped_storage().resize_(0)
    for cause, call in {
        "keys is one str": lambda: store.lookup("key"),
        "keys is one set": lambda: store.load({*KEYS}, caches, table),
        "layer 3 has no memory": lambda: store.load(KEYS, [*caches[:3], freed], table),
        "holds a float": lambda: store.lookup([("key", 1.5)]),
        "page 14 is not among": lambda: store.load(KEYS, caches, [14, *table[1:]]),
        "page -1 is not among": lambda: store.save(KEYS, caches, [-1, *table[1:]]),
        "is not among the cache's 3": lambda: store.load(KEYS, [*caches[:3], caches[3][:3]], table),
        "named twice": lambda: store.load(KEYS, caches, [table[1], *table[1:]]),
        "reach token 57, but 14 pages": lambda: store.load(KEYS, caches, table, start=9),
        "start=-4": lambda: store.load(KEYS, caches, table, start=-4),
        "pages are float64": lambda: store.load(KEYS, caches, [0.5] * 14),
        r"rank 1 of 2 needs torch.bfloat16 \[pages, 2, 4, 24\]": lambda: store.load(
            KEYS, caches, shard=(1, 2)
        ),
        "layer 1 is torch.bfloat16": lambda: store.load(KEYS, caches[:1], first_layer=1),
        r"layer 3 .* \[pages, 4, 4, 24\]": lambda: store.load(
            KEYS, [*caches[:3], caches[3][:, :, :2]]
        ),
        "4 layers from layer 1": lambda: store.load(KEYS, caches, first_layer=1),
        r"shard=\(2, 2\)": lambda: store.save(KEYS, caches, shard=(2, 2)),
        "heads=0": lambda: store_in(tmp_path, layers=[(0, 1, torch.uint8)]),
        "a dtype of torch's": lambda: store_in(tmp_path, layers=[(1, 1, "float16")]),
        "limit='lots'": lambda: store_in(tmp_path, "lots"),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
    assert store.lookup([]) == store.load([], caches) == store.save([], caches) == 0
