"""Bandwidth and latency against size, as a picture."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from .results import Results


def plot(results: Results, path: Path) -> None:
    kinds = {(row.dtype, row.op) for row in results.rows}
    curves = defaultdict(list)
    for row in results.rows:
        for library in ("hetccl", *results.staged):
            if row.nbytes and (timing := row.of(library)):
                label = library + " (staged)" * results.staged.get(library, False)
                label += f" {row.dtype} {row.op or ''}" * (len(kinds) > 1)
                curves[label].append((row.nbytes, row.busbw(timing), timing.seconds * 1e6))
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    bandwidth, latency = figure.subplots(1, 2)
    for label, points in curves.items():
        sizes, speeds, times = zip(*points, strict=True)
        bandwidth.plot(sizes, speeds, marker=".", label=label)
        latency.plot(sizes, times, marker=".")
    bandwidth.set(ylabel="bus bandwidth (GB/s)", ylim=0)
    latency.set(ylabel="time (µs)", yscale="log")
    for axes in (bandwidth, latency):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("size")
        axes.xaxis.set_major_locator(LogLocator(base=2, numticks=6))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: _size(size)))
        axes.grid(alpha=0.3)
    bandwidth.legend()
    devices = ", ".join(dict.fromkeys(own["name"] or own["device"] for own in results.ranks))
    title = f"{results.collective} on {len(results.ranks)} ranks ({devices})"
    figure.suptitle(title, parse_math=False)
    figure.savefig(path)


def _size(nbytes: float) -> str:
    power = min(3, max(0, int(nbytes).bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
