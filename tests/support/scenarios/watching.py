"""Scenarios in which a rank is late or a link is slow, and the ranks then write dumps."""

import gc
import json
import random
import time

import torch
import torch.distributed as dist

import hetccl
from hetccl.cli.main import main
from support.doubles import streams
from support.scenarios import device, meet, same, synchronize
from support.scenarios.graphs import Repeated, pattern

STEPS = 14


def kernel_of(seconds):
    """Keeps the current stream of a double busy, while the host goes on. A graph can capture it."""
    started = []

    def has_run():
        started[:] = started or [time.monotonic()]
        return time.monotonic() - started[0] > seconds and not started.clear()

    streams.wait_until(streams.thread.stream, has_run)


def trains(rank, folder, late, how="host", seconds=0.15, count=3000):
    """Rank `late` is late for each step's all-reduce, on its host, its stream or in a graph.

    Returns the statistics of those steps' waits, by peer.
    """
    ramp, tensor = pattern(rank, count, 0).to(device()), torch.zeros(count, device=device())

    def step():
        if rank == late:
            (time.sleep if how == "host" else kernel_of)(seconds)
        tensor.copy_(ramp)
        dist.all_reduce(tensor)

    # A full collection would stop a double's device for many steps.
    gc.freeze()
    streams.set_card(streams.own_card())
    if how == "graph":
        step = Repeated(step)
    step()
    synchronize()
    before = hetccl.stats()["by_peer"]
    for _ in range(STEPS):
        step()
    synchronize()
    same(tensor, sum(pattern(each, count, 0) for each in range(dist.get_world_size())))
    hetccl.dump(folder)
    waits = {peer: each["waiting_seconds"] for peer, each in hetccl.stats()["by_peer"].items()}
    meet()
    return {peer: waits[peer] - before[peer]["waiting_seconds"] for peer in waits}


def set_clocks_apart(folder):
    """Rewrites dumps as if each rank's clock had its own origin and pace, and its own date."""
    for path in folder.glob("hetccl-*.json"):
        dump = json.loads(path.read_text())
        chance = random.Random(dump["rank"])
        origin, pace = chance.randrange(10**12), 1 + chance.uniform(-1e-4, 1e-4)
        dump["time"] += chance.uniform(-5000, 5000)
        lists = (g[key] for g in dump["groups"] for key in ("calls", "transfers", "past_transfers"))
        for entry in [dump, *(entry for each in lists for entry in each)]:
            for key in entry.keys() & {"clock", "made", "reached", "ended"}:
                entry[key] = round(origin + entry[key] * pace)
        path.write_text(json.dumps(dump))


def doctor(folder, capsys, *flags):
    """The exit status of `hetccl doctor`, and what it prints."""
    capsys.readouterr()
    return main(["doctor", str(folder), *map(str, flags)]), capsys.readouterr().out


def timeline_of(path):
    """Each rank's slices, by the rank's number. Checks that no two on one track overlap."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    slices = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], e["dur"]))
    free_at = {e["tid"]: 0 for e in events if e["name"] == "thread_name"}
    for each in slices:
        assert each["ts"] >= free_at[each["tid"]] and each["dur"] >= 0
        free_at[each["tid"]] = each["ts"] + each["dur"]
    return {int(name.split()[1]): [e for e in slices if e["pid"] == p] for p, name in names.items()}
