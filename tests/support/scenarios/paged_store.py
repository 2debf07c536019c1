"""A model for `BlockStore`, with KV that differs by key, layer, head, token and column."""

import random
import zlib
from pathlib import Path

import torch

from hetccl.kv.storage import BlockStore
from hetccl.kv.storage.keys import digests_of

# Ordinary layers, a layer with fewer heads than some ranks, and one as MLA has.
LAYERS = [
    (4, 24, torch.bfloat16),
    (2, 40, torch.float8_e4m3fn),
    (1, 36, torch.float32),
    (4, 24, torch.bfloat16),
]
KEYS = [f"block {index}" for index in range(6)]
# The order in memory of the dimensions [pages, heads, tokens, width].
ORDERS = {"heads first": (0, 1, 2, 3), "tokens first": (0, 2, 1, 3), "transposed": (0, 1, 3, 2)}
UNTOUCHED = 0xEE


def store_in(folder, limit=None, layers=LAYERS, block_tokens=8):
    return BlockStore(folder, "fixture", layers, block_tokens, limit)


def files_of(store, key):
    [digest] = digests_of(store.fingerprint, [key])
    parent = store.folder / digest[:2]
    return sorted([*parent.glob(f"{digest}.*"), *parent.glob(f"{digest}/*")])


def assert_read_once_in_parallel(load, folder):
    """Checks by the kernel's counts that `load` reads the block files once, on several threads."""

    def bytes_read():
        texts = [Path(f"/proc/{who}/io").read_text() for who in ("self", "thread-self")]
        return torch.tensor([int(text.split()[1]) for text in texts])

    stored, tries = sum(path.stat().st_size for path in folder.glob("??/*.safetensors")), []
    # On a busy machine, the caller may do all the work before another thread gets a core.
    for _ in range(1000):
        before = bytes_read()
        load()
        process, caller = (bytes_read() - before).tolist()
        # The counts include those of the files in /proc.
        if 0 <= process - stored < 1000 and caller < stored:
            return
        tries.append((process, caller))
    raise AssertionError(f"of {stored} bytes, the process and the caller read {tries[-5:]}")


def bytes_of(store, keys, layer):
    """A layer's KV, as uint8 `[heads, tokens, bytes]`."""
    heads, width, dtype = store.layers[layer]
    places = torch.arange(heads * store.block_tokens * width * dtype.itemsize)
    starts = torch.tensor([zlib.crc32(ascii((key, layer)).encode()) for key in keys])
    values = (starts[:, None] + places) % 1_000_003 * (places % 8191 + 7) % 251
    return (
        values.byte().view(len(keys), heads, store.block_tokens, -1).transpose(0, 1).flatten(1, 2)
    )


class Rank:
    """One rank's paged cache, whose block table is shuffled."""

    def __init__(
        self, store, keys, shard=(0, 1), layers=None, page_tokens=4, order="heads first", start=0
    ):
        self.store, self.keys, self.layers = store, keys, layers or range(len(store.layers))
        self.page_tokens, self.order, self.start, self.shard = page_tokens, order, start, shard
        self.count = (start + len(keys) * store.block_tokens) // page_tokens + 2
        self.table = random.Random(self.count).sample(range(self.count), self.count)
        self.options = {"start": start, "first_layer": self.layers[0], "shard": shard}

    def caches(self, blocks):
        """The caches as they are when the first `blocks` blocks are in place."""
        (rank, size), order, caches = self.shard, ORDERS[self.order], []
        tokens = self.start + torch.arange(blocks * self.store.block_tokens)
        pages = torch.tensor(self.table)[tokens // self.page_tokens]
        for layer in self.layers:
            total, _, dtype = self.store.layers[layer]
            own = bytes_of(self.store, self.keys, layer)[rank * total // size :]
            own = own[: max(1, total // size), : len(tokens)]
            shape = self.count, len(own), self.page_tokens, own.shape[2]
            cache = torch.full(shape, UNTOUCHED, dtype=torch.uint8)
            cache[pages, :, tokens % self.page_tokens] = own.transpose(0, 1)
            caches.append(cache.view(dtype).permute(order).contiguous().permute(order))
        return caches

    def save(self, **options):
        caches = self.caches(len(self.keys))
        return self.store.save(self.keys, caches, self.table, **self.options, **options)

    def load(self):
        """Returns how many blocks were loaded. They must be right, and no other page may change."""
        caches, size = self.caches(0), self.store.block_tokens
        count = self.store.load(self.keys, caches, self.table, **self.options)
        undefined = self.start + torch.arange(count * size, len(self.keys) * size)
        pages = torch.tensor(self.table)[undefined // self.page_tokens]
        for got, wanted in zip(caches, self.caches(count), strict=True):
            got, wanted = (each.contiguous().view(torch.uint8) for each in (got, wanted))
            got[pages, :, undefined % self.page_tokens] = UNTOUCHED
            assert got.equal(wanted)
        return count


def ranks_of(store, keys, size=1, stages=None, **options):
    stages = stages or [range(len(store.layers))]
    return [
        Rank(store, keys, (rank, size), layers, **options)
        for layers in stages
        for rank in range(size)
    ]
