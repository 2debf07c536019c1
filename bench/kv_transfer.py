"""Llama-8B's KV from scattered pages to scattered pages, beside a broadcast of as many bytes.

    torchrun --standalone --nproc-per-node 2 bench/kv_transfer.py --tokens 2048 --against nixl
    torchrun --standalone --nproc-per-node 2 bench/kv_transfer.py --device cuda:0 --tokens 2048 8192

Rank 1 fetches from rank 0, whose offers are already made. A fetch is timed from `submit` until its
result, and a broadcast until the slower rank's device is idle. The cases take turns, and each is
checked once. With --slots, KV takes the way that it does if a rank cannot read its peer's cache.
NIXL reads the same pages as vLLM has it do, from descriptors that are prepared once. It goes last,
since its progress thread takes a core from the moment that it starts.

It then times the engine's own thread, for steps that each have 32 requests of 80 layers.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from importlib import import_module
from itertools import count
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from hetccl import kv
from hetccl.kv.engine import access

LAYERS, HEADS, HEAD, BLOCK_TOKENS = 32, 8, 128, 16
PAGE_BYTES = HEADS * BLOCK_TOKENS * 2 * HEAD * 2
STEP_REQUESTS, STEP_LAYERS, STEP_TOKENS = 32, 80, 1024
PATIENCE = timedelta(seconds=20)
# A case prepares one transfer, and returns the part that is timed.
Case = Callable[[], Callable[[], object]]
_names = count()


def swap(mine: Any) -> Any:
    """Gives the other rank an object, and returns its own. The world is on Gloo."""
    both = [None, None]
    dist.all_gather_object(both, mine)
    return both[1 - dist.get_rank()]


def layer_of(pages: torch.Tensor) -> kv.Layer:
    keys, values = pages.chunk(2, -1)
    return kv.Layer(keys, values)


def finish(endpoint: kv.Endpoint) -> None:
    while endpoint.stats()["transfers"]:
        for result in endpoint.poll(PATIENCE):
            assert not result.error, result.error


class Cache:
    """One rank's pages, of which a request takes every other one, at random."""

    def __init__(self, tokens: int, device: str) -> None:
        self.rank, self.blocks = dist.get_rank(), 2 * tokens // BLOCK_TOKENS
        shape = self.blocks, HEADS, BLOCK_TOKENS, 2 * HEAD
        self.pages = [torch.zeros(shape, dtype=torch.int16, device=device) for _ in range(LAYERS)]
        self.layers = [layer_of(each.view(torch.bfloat16)) for each in self.pages]
        self.tables = [random.Random(r).sample(range(self.blocks), self.blocks) for r in (0, 1)]
        torch.manual_seed(0)
        self._first = torch.randint(1 << 14, shape, dtype=torch.int16).to(device)
        for number, pages in enumerate(self.pages if not self.rank else ()):
            torch.add(self._first, number, out=pages)

    def table(self, rank: int, tokens: int) -> list[int]:
        return self.tables[rank][: tokens // BLOCK_TOKENS]

    def check(self, case: Case, tokens: int) -> None:
        for pages in self.pages if self.rank else ():
            pages.zero_()
        run = case()
        self.settle()
        dist.barrier()
        run()
        sent = self._first[self.table(0, tokens)]
        for number, pages in enumerate(self.pages):
            assert torch.equal(pages[self.table(self.rank, tokens)], sent + number)

    def settle(self) -> None:
        if self.pages[0].is_cuda:
            torch.cuda.synchronize()


def fetches(
    cache: Cache,
    endpoint: kv.Endpoint,
    peer: str,
    tokens: int,
    requests: int = 1,
    is_busy: bool = False,
) -> Case:
    table, each = cache.table(cache.rank, tokens), tokens // requests

    def prepare() -> Callable[[], None]:
        parts = [(str(next(_names)), part.tolist()) for part in np.split(np.array(table), requests)]
        if not cache.rank:
            endpoint.submit(kv.Offer(*part, range(each)) for part in parts)
            return lambda: None
        batch = [kv.Fetch(*part, range(each), [peer]) for part in parts]

        def run() -> None:
            endpoint.submit(batch)
            left = requests
            while left:
                sum(range(500 * is_busy))
                results = endpoint.poll(None if is_busy else PATIENCE)
                assert not any(result.error for result in results), results
                left -= len(results)

        return run

    return prepare


def broadcasts(cache: Cache, group: Any, tokens: int) -> Case:
    nbytes = LAYERS * PAGE_BYTES * tokens // BLOCK_TOKENS
    tensor = torch.zeros(nbytes // 4, device=cache.pages[0].device)

    def run() -> None:
        dist.broadcast(tensor, 0, group)
        cache.settle()

    return lambda: run


class Nixl:
    """An agent of NIXL's, with a descriptor for every page of both ranks."""

    def __init__(self, cache: Cache) -> None:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        api, self._cache = import_module("nixl_cu13._api"), cache
        # The reader polls by itself, and a second polling thread would only slow it.
        config = api.nixl_agent_config(enable_prog_thread=not cache.rank)
        self._agent = agent = api.nixl_agent(f"rank{cache.rank}", config)
        kind, index = (
            ("VRAM", cache.pages[0].get_device()) if cache.pages[0].is_cuda else ("DRAM", 0)
        )
        agent.register_memory(cache.pages)
        pages = [
            (layer.data_ptr() + block * PAGE_BYTES, PAGE_BYTES, index)
            for layer in cache.pages
            for block in range(cache.blocks)
        ]
        metadata, theirs = swap((agent.get_agent_metadata(), pages))
        self._mine = agent.prep_xfer_dlist("NIXL_INIT_AGENT", pages, kind)
        self._theirs = agent.prep_xfer_dlist(agent.add_remote_agent(metadata), theirs, kind)

    def reads(self, tokens: int) -> Case:
        agent, cache = self._agent, self._cache
        layers = cache.blocks * np.arange(LAYERS, dtype=np.int32)[:, None]

        def run() -> None:
            theirs, mine = (
                (layers + np.array(cache.table(r, tokens), np.int32)).ravel() for r in (0, 1)
            )
            handle = agent.make_prepped_xfer("READ", self._mine, mine, self._theirs, theirs)
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE", state
            agent.release_xfer_handle(handle)

        return lambda: run if cache.rank else lambda: None


def medians(cache: Cache, cases: dict[str, Case], turns: int) -> dict[str, float]:
    times = torch.zeros(turns + 1, len(cases), dtype=torch.float64)
    for turn in times:
        for index, case in enumerate(cases.values()):
            run = case()
            cache.settle()
            dist.barrier()
            start = time.perf_counter()
            run()
            turn[index] = time.perf_counter() - start
            dist.barrier()
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return dict(zip(cases, map(statistics.median, times[1:].T.tolist()), strict=True))


def pages_beside_peers(options: argparse.Namespace, held: ExitStack) -> None:
    cache = Cache(max(options.tokens), options.device)
    group = dist.new_group(backend="hetccl")
    endpoint = held.enter_context(kv.Endpoint(cache.layers, model="8B"))
    peer, seconds = swap(endpoint.address), dict[int, dict[str, float]]()
    for tokens in options.tokens:
        cases = {
            "fetch": fetches(cache, endpoint, peer, tokens),
            "fetch, as 8 requests": fetches(cache, endpoint, peer, tokens, 8),
        }
        if options.busy:
            cases["fetch, by a busy caller"] = fetches(cache, endpoint, peer, tokens, is_busy=True)
        for case in cases.values():
            cache.check(case, tokens)
        cases = {"broadcast": broadcasts(cache, group, tokens), **cases}
        seconds[tokens] = medians(cache, cases, options.turns)
    if options.against:
        nixl = Nixl(cache)
        for tokens in options.tokens:
            cache.check(case := nixl.reads(tokens), tokens)
            seconds[tokens] |= medians(cache, {"NIXL": case}, options.turns)
    for tokens, by_case in seconds.items() if cache.rank else ():
        nbytes = LAYERS * PAGE_BYTES * tokens // BLOCK_TOKENS
        for name, each in by_case.items():
            print(
                f"{tokens} tokens, {nbytes >> 20} MiB, {name}: {each * 1e3:.2f} ms, "
                f"{nbytes / each / 1e9:.1f} GB/s, {by_case['broadcast'] / each:.0%} of a broadcast",
                flush=True,
            )
    finish(endpoint)
    if cache.rank:
        print(endpoint.stats(), flush=True)
    dist.barrier()


def engine_thread(options: argparse.Namespace, held: ExitStack) -> None:
    """The pages are tiny, since their size does not matter to that thread."""
    rank, each = dist.get_rank(), STEP_TOKENS // BLOCK_TOKENS
    shape = STEP_LAYERS, STEP_REQUESTS * each, 1, BLOCK_TOKENS, 8
    pages = torch.zeros(shape, dtype=torch.bfloat16, device=options.device)
    layers = list(map(layer_of, pages))
    endpoint = held.enter_context(kv.Endpoint(layers, model="70B"))
    peer, tables = swap(endpoint.address), np.arange(shape[1]).reshape(-1, each).tolist()
    times, tokens = [], range(STEP_TOKENS)
    for _ in range(options.turns + 1):
        dist.barrier()
        start = time.perf_counter()
        named = [(str(next(_names)), table, tokens) for table in tables]
        endpoint.submit([kv.Fetch(*n, [peer]) if rank else kv.Offer(*n) for n in named])
        spent, results = time.perf_counter() - start, list[kv.Result]()
        while len(results) < STEP_REQUESTS:
            time.sleep(0.02)  # The model's step.
            start = time.perf_counter()
            results += endpoint.poll()
            spent += time.perf_counter() - start
        assert not any(result.error for result in results), results
        times.append(spent)
    seconds = statistics.median(times[1:])
    print(
        f"the engine's thread, for {STEP_REQUESTS} {'fetches' if rank else 'offers'} of "
        f"{STEP_TOKENS} tokens and {STEP_LAYERS} layers: {seconds * 1e3:.2f} ms",
        flush=True,
    )
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048], help="multiples of 128")
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--slots", action="store_true", help="use a link, as between two hosts")
    parser.add_argument("--busy", action="store_true", help="add callers that spin in Python")
    parser.add_argument("--against", choices=["nixl"], help="needs the package nixl-cu13")
    options = parser.parse_args()
    os.environ.update(HETCCL_DEVICE=options.device, HETCCL_DOMAIN=f"rank{os.environ['RANK']}")
    for name in ("HETCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    if options.device != "cpu":
        torch.cuda.set_device(options.device)
    dist.init_process_group("gloo")
    secret = [os.urandom(16).hex()]
    dist.broadcast_object_list(secret)
    os.environ["HETCCL_SECRET"] = secret[0]
    with ExitStack() as held:
        if options.slots:
            held.enter_context(mock.patch.object(access, "are_neighbours", return_value=False))
        pages_beside_peers(options, held)
        engine_thread(options, held)
    dist.destroy_process_group()
    if options.against:
        os._exit(0)  # NIXL 1.5 crashes as the interpreter exits.


if __name__ == "__main__":
    main()
