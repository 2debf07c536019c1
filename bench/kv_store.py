"""The KV store's two targets, each beside its baseline in the same run. See docs/kv-store.md.

    python bench/kv_store.py load            loading, against a plain read of the same files
    python bench/kv_store.py load --cold     the same, with the files dropped from the page cache
    python bench/kv_store.py evict           the longest save while evicting among 1,000,000 blocks

The files are made in a temporary folder inside --folder, and deleted afterwards.
"""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from hetccl import kv
from hetccl.kv.storage import BlockStore

# Llama-8B's KV, in vLLM's pages.
LAYERS, HEADS, WIDTH, PAGE_TOKENS = 32, 8, 256, 16
TOKEN_BYTES = LAYERS * HEADS * WIDTH * 2
# As many as a store reads with.
THREADS = 8


def timed(call: Callable[[], object]) -> tuple[float, float]:
    """Returns the seconds that a call takes, on the clock and of all threads on the CPU."""
    wall, cpu = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - wall, time.process_time() - cpu


def block_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("??/**/*.safetensors"))


def plain_read(files: Sequence[Path], ends: Sequence[int], memory: memoryview) -> None:
    """Reads each file with one system call, into its own range of `memory`."""

    def read(first: int) -> None:
        for index in range(first, len(files), THREADS):
            fd = os.open(files[index], os.O_RDONLY)
            count = os.readv(fd, [memory[ends[index] : ends[index + 1]]])
            os.close(fd)
            assert count == ends[index + 1] - ends[index]

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(read, range(THREADS)))


def compare(
    name: str, folder: Path, load: Callable[[], object], allocates: bool, flags: argparse.Namespace
) -> None:
    """Times `load` and the plain read in turns, and prints the medians."""
    files = block_files(folder)
    ends = [0, *np.cumsum([path.stat().st_size for path in files]).tolist()]
    kept = torch.zeros(0 if allocates else ends[-1], dtype=torch.uint8)

    def plain() -> None:
        # The new memory is numpy's, as a Store's is.
        plain_read(files, ends, (np.empty(ends[-1], np.uint8) if allocates else kept.numpy()).data)

    def trial(call: Callable[[], object]) -> tuple[float, float]:
        for path in files:
            with path.open("rb") as file:
                os.fdatasync(file)
                if flags.cold:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(call)

    trials = np.array([(trial(load), trial(plain)) for _ in range(flags.repeats + 1)][1:])
    (ours, our_cpu), (theirs, their_cpu) = ends[-1] / 1e9 / np.median(trials, axis=0)
    wall, cpu = np.median(trials[:, 1] / trials[:, 0], axis=0)
    print(
        f"{name:34}{ours:7.2f}{theirs:7.2f}{wall:6.2f}x{our_cpu:10.2f}{their_cpu:7.2f}{cpu:6.2f}x"
    )


class Case(NamedTuple):
    """How a BlockStore's KV was saved, and what it is loaded into."""

    name: str
    is_paged: bool
    savers: int = 1
    tokens_first: bool = False


CASES = (
    Case("BlockStore, into whole blocks", is_paged=False),
    Case("  saved by 4 ranks", is_paged=False, savers=4),
    Case("  into scattered 16-token pages", is_paged=True),
    Case("  into such pages, tokens first", is_paged=True, tokens_first=True),
)


def load_blocks(folder: Path, case: Case, flags: argparse.Namespace) -> None:
    store = BlockStore(folder, "bench", [(HEADS, WIDTH, torch.int16)] * LAYERS, flags.block_tokens)
    page_tokens = PAGE_TOKENS if case.is_paged else flags.block_tokens
    keys, count = range(flags.tokens // flags.block_tokens), flags.tokens // page_tokens
    shape = (page_tokens, HEADS) if case.tokens_first else (HEADS, page_tokens)
    # Each layer is the same random numbers from another place on.
    numbers = torch.randint(1 << 15, (count + LAYERS, *shape, WIDTH), dtype=torch.int16)
    numbers = numbers.transpose(1, 2) if case.tokens_first else numbers
    saved = [numbers[layer : layer + count] for layer in range(LAYERS)]
    caches = [torch.zeros_like(each) for each in saved]
    table = torch.randperm(count) if case.is_paged else None
    for rank in range(case.savers):
        own = [each.chunk(case.savers, 1)[rank] for each in saved]
        store.save(keys, own, table, shard=(rank, case.savers))

    def load() -> None:
        assert store.load(keys, caches, table) == len(keys)

    compare(case.name, folder, load, False, flags)
    assert all(map(torch.equal, caches, saved))


def load_sequence(folder: Path, flags: argparse.Namespace) -> None:
    layout = kv.Layout("bench", LAYERS, (HEADS, WIDTH), torch.int16, flags.block_tokens)
    store, tokens = kv.Store(folder, layout), torch.arange(flags.tokens)
    numbers = torch.randint(1 << 15, (flags.tokens + LAYERS, HEADS, WIDTH), dtype=torch.int16)
    saved = [numbers[layer : layer + flags.tokens] for layer in range(LAYERS)]
    store.save(tokens, saved)
    compare("Store, into new memory", folder, lambda: store.load(tokens), True, flags)
    assert all(map(torch.equal, store.load(tokens), saved))


def loading(folder: Path, flags: argparse.Namespace) -> None:
    flags.tokens -= flags.tokens % (flags.block_tokens * PAGE_TOKENS)
    cache = "dropped from the page cache before each read" if flags.cold else "in the page cache"
    print(f"# {flags.tokens * TOKEN_BYTES / 1e9:.2f} GB in blocks of {flags.block_tokens} tokens,")
    print(f"# {cache}. Medians of {flags.repeats} turns.")
    print(f"{'':34}{'GB/s':>7}{'plain':>7}{'':7}{'GB/CPU s':>10}{'plain':>7}")
    for case in CASES:
        load_blocks(folder / "store", case, flags)
        shutil.rmtree(folder / "store")
    load_sequence(folder / "store", flags)


def waited() -> float:
    """The seconds for which this thread has been ready to run, but had no core."""
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def timed_alone(call: Callable[[], object]) -> tuple[float, float, float]:
    """As `timed`, and also returns the time on the clock without the waits for a core."""
    start, before = time.perf_counter(), waited()
    wall, cpu = timed(call)
    waits = waited() - before
    return wall, cpu, min(wall, time.perf_counter() - start - waits)


def report(name: str, trials: ArrayLike) -> None:
    wall, cpu, alone = np.array(trials).T * 1e3
    figures = np.median(wall), np.percentile(wall, 99.9), wall.max(), alone.max(), cpu.max()
    print(f"{name:46}" + "".join(f"{each:10.2f}" for each in figures), flush=True)


def evicting(folder: Path, flags: argparse.Namespace) -> None:
    space, most = os.statvfs(folder), int(1.2 * flags.blocks) + 3 * flags.saves
    if (space.f_files and space.f_favail < most) or space.f_bavail * space.f_frsize < most * 4096:
        raise SystemExit(f"{folder} lacks the inodes or the space for {most} small files")
    layers, page = [(1, 8, torch.uint8)], [torch.ones(1000, 1, 1, 8, dtype=torch.uint8)]
    store = BlockStore(folder / "store", "bench", layers, 1)
    # The first row adds the rest.
    next_key = max(1, flags.blocks - flags.saves)
    prompts = [range(n, min(n + 1000, next_key)) for n in range(0, next_key, 1000)]
    store.save([0], page)
    nbytes = block_files(store.folder)[0].stat().st_size
    wall, cpu = timed(lambda: [store.save(keys, page) for keys in prompts])
    print(f"# Saving {next_key} blocks of {nbytes} B took {wall:.0f} s, {cpu:.0f} s of CPU.")
    os.sync()
    (others := folder / "plain").mkdir()

    def plain_write(number: int) -> None:
        (others / "draft").write_bytes(bytes(nbytes))
        (others / "draft").rename(others / str(number))

    def run(name: str, blocks: int = 1) -> None:
        nonlocal next_key
        before, saves = store.stats(), flags.saves // blocks
        # A growing list would make Python's garbage collector stop the process now and then.
        ours, theirs = np.zeros((2, saves, 3))
        for turn in range(saves):
            key, next_key = next_key, next_key + blocks
            ours[turn] = timed_alone(partial(store.save, range(key, key + blocks), page))
            theirs[turn] = timed_alone(partial(plain_write, key))
        for thread in threading.enumerate():
            if thread.name == "hetccl-evict":
                thread.join()
        done = {count: value - before[count] for count, value in store.stats().items()}
        assert done["blocks_saved"] == saves * blocks
        report(f"{name}: {done['blocks_evicted']} evicted", ours)
        report("  a plain write and rename of one file", theirs)

    def use(keys: range) -> None:
        for first in range(0, len(keys), 1000):
            store.save(keys[first : first + 1000], page, skip=1000)

    room = int(flags.blocks * (1 / 0.95 - 1))
    print(f"# Each row adds {flags.saves} blocks; {room} would fit without eviction. In ms.")
    print("# 'unqueued' is the longest without its waits for a core, which other programs cause.")
    print(f"{'':46}{'median':>10}{'99.9%':>10}{'longest':>10}{'unqueued':>10}{'most CPU':>10}")
    # This row shows the stalls that the disk causes by itself.
    run("no limit")
    # A store begins to evict at 95% of its limit.
    store = BlockStore(store.folder, "bench", layers, 1, int(flags.blocks * nbytes / 0.95))
    run("no block used")
    # Eviction now finds only used blocks for a long way.
    use(range(flags.saves + flags.blocks // 4))
    run("oldest quarter used")
    # In the worst case it finds no others, and the writer is quicker than it.
    use(range(flags.blocks + 2 * flags.saves))
    run("all used, 16 blocks a save", 16)
    listing = timed_alone(
        lambda: sorted(path.stat().st_mtime_ns for path in block_files(store.folder))
    )
    report("one listing of the folder", [listing])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["load", "evict"])
    parser.add_argument("--folder", help="where to make the files (default: the temporary folder)")
    parser.add_argument("--tokens", type=int, default=8192, help="load: the prompt's length")
    parser.add_argument("--block-tokens", type=int, default=64, help="load: a block's length")
    parser.add_argument("--repeats", type=int, default=9, help="load: the turns of each reader")
    parser.add_argument("--cold", action="store_true", help="load: empty the page cache each time")
    parser.add_argument("--blocks", type=int, default=1_000_000, help="evict: the blocks stored")
    parser.add_argument("--saves", type=int, default=100_000, help="evict: blocks added a row")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        (loading if flags.what == "load" else evicting)(Path(folder), flags)


if __name__ == "__main__":
    main()
