"""`hetccl bench kv`: serves LLM agents through hetccl.kv, with emulated storage and compute."""

from __future__ import annotations

import argparse
import itertools
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from ... import kv
from ...c10d.gathering import gather_json
from .. import flags as values
from ..terminal import columns
from .agents import TRACES, ThrottledBlockFolder, agents, kv_of
from .serving import Mode, Prefill, decode
from .turns import own_device, show

_SINGLE = "+ layer streaming (single path)"
_MODES = {
    "whole prompts at once": Mode(streams=False),
    _SINGLE: Mode(),
    "+ second path, in rotation": Mode(has_two_paths=True),
    "+ scheduler (dual path)": Mode(has_two_paths=True, schedules=True),
}
# This KV is far smaller than a real model's, just as the emulated links are far slower than a NIC.
_LAYOUT = kv.Layout("hetccl bench kv", 8, (8,), torch.int32, block_tokens=256)
_ON_TIME, _TURNS_ALONE = 90, 6


def add_to(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, values.at_least(1)
    add("--trace", type=str.upper, choices=list(TRACES), default="64K", help="its longest context")
    add("--agents", type=count, default=24, help="that work at once (24)")
    add("--turns", type=count, default=4, help="of each agent (4)")
    add("--storage", type=values.size, default="32M", help="a rank's link, bytes a second (32M)")
    add("--compute", type=count, default=40, help="ms for the mean prefill (40)")
    add("--deadline", type=count, default=1000, help="ms for the first token (1000)")
    add("--trials", type=values.at_least(0), default=4, help="to find each arrival rate (4)")
    add("--store", type=values.path, help="a folder that all ranks share (a temporary one)")


def check(flags: argparse.Namespace, ranks: int) -> None:
    if ranks < 2 or (flags.layout or [1])[0] != 1:
        raise ValueError("rank 0 prefills and the others decode; give a layout such as 1+1 or 1+2")
    if not flags.storage or (flags.store and not flags.store.is_dir()):
        raise ValueError("--storage must be above 0, and --store a folder that exists")


def one_rank(flags: argparse.Namespace) -> int:
    """Runs one rank of the benchmark. Returns the exit status: 1 if any layer was wrong."""
    own_device()
    with ExitStack() as held:
        folder = ""
        if dist.get_rank() == 0:
            folder = held.enter_context(tempfile.TemporaryDirectory(dir=flags.store))
            filling = kv.Store(folder, _LAYOUT)
            for agent in agents(flags.agents, TRACES[flags.trace]):
                filling.save(agent.tokens, list(kv_of(agent.tokens, _LAYOUT)))
        store = kv.Store(gather_json(folder)[0], _LAYOUT)
        if not all(gather_json((store.folder / "usage").exists())):
            raise ValueError("the ranks do not share the store's folder; name one with --store")
        store._block_folder = ThrottledBlockFolder(store.folder, _LAYOUT, flags.storage)
        with kv.Connector(store, prefill=[0], decode=range(1, dist.get_world_size())) as connector:
            wrong = decode(connector) if dist.get_rank() else _compare(connector, flags)
        wrong = sum(gather_json(wrong))
    show(f"# Wrong layers: {wrong}")
    dist.destroy_process_group()
    return int(wrong > 0)


def _compare(connector: kv.Connector, flags: argparse.Namespace) -> int:
    """Runs every mode from the prefill rank, and prints the table.

    Returns the count of wrong layers.
    """
    means, runs, numbers = TRACES[flags.trace], list[Prefill](), itertools.count(1)
    gaps = np.random.default_rng(0).exponential(size=2 * flags.agents)

    def engine(mode: Mode) -> Prefill:
        runs.append(Prefill(connector, mode, flags.compute / 1e3 / means.appended))
        return runs[-1]

    def is_sustained(mode: Mode, rate: float) -> bool:
        run = engine(mode)
        run.online(agents(flags.agents, means, next(numbers)), list(gaps / gaps.mean() / rate))
        return bool(np.percentile(run.first_token_seconds, _ON_TIME) <= flags.deadline / 1e3)

    show(
        f"# 1 prefill + {dist.get_world_size() - 1} decode: {flags.agents} agents, {flags.turns} "
        f"turns each, with a mean context of {means.context}, {means.appended} appended and "
        f"{means.generated} generated",
        f"# Emulated: each rank's storage link ({flags.storage / 1e6:.1f} MB/s) and the compute "
        f"({flags.compute} ms a prefill). The store and the transfers are real.",
    )
    figures = {}
    for name, mode in _MODES.items():
        alone = engine(mode)
        for agent in agents(flags.agents, means, next(numbers))[:_TURNS_ALONE]:
            alone.offline([agent], 1)
        seconds = engine(mode).offline(agents(flags.agents, means, next(numbers)), flags.turns)
        hits = runs[-1].cached / runs[-1].prompted
        most = flags.agents * flags.turns / seconds
        rate = _highest(partial(is_sustained, mode), most, flags.trials)
        figures[name] = seconds, np.mean(alone.first_token_seconds), rate
        show(f"# {name}: done, with {hits:.1%} of tokens cached")
    head = "Mode", "All turns (s)", "Against single", "First token, alone (ms)", "Turns a second"
    rows = [
        (
            name,
            f"{s:.2f}",
            f"{figures[_SINGLE][0] / s:.2f}x",
            f"{a * 1e3:.0f}",
            f"{r:.2f}" if r else "-",
        )
        for name, (s, a, r) in figures.items()
    ]
    show(
        *columns([head, *rows]),
        f"# The last is the Poisson rate at which {_ON_TIME}% of first tokens take at most "
        f"{flags.deadline} ms.",
    )
    return sum(run.wrong for run in runs)


def _highest(passes: Callable[[float], bool], most: float, trials: int) -> float:
    """Finds the highest rate that `passes`, by bisection.

    `most` is the rate with all requests queued at once. A short trial might pass above that rate,
    but it could not be sustained.
    """
    low, high = 0.0, most
    for _ in range(trials):
        rate = (low + high) / 2
        low, high = (rate, high) if passes(rate) else (low, rate)
    return low
