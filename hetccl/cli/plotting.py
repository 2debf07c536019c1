"""Draws bandwidth and time against size, for `hetccl bench` and `hetccl simulate`."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from ..cluster.units import spell_bytes
from .flags import writing


def plot_sweep(
    curves: Mapping[str, Sequence[tuple[int, float, float]]], title: str, path: Path
) -> None:
    """Draws one labelled line for each curve.

    A point is (bytes, bus bandwidth in GB/s, seconds).
    """
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    bandwidth, latency = figure.subplots(1, 2)
    for label, points in curves.items():
        sizes, speeds, times = zip(*points, strict=True)
        bandwidth.plot(sizes, speeds, marker=".", label=label)
        latency.plot(sizes, [seconds * 1e6 for seconds in times], marker=".")
    bandwidth.set(ylabel="bus bandwidth (GB/s)", ylim=0)
    latency.set(ylabel="time (µs)", yscale="log")
    for axes in (bandwidth, latency):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("size")
        axes.xaxis.set_major_locator(LogLocator(base=2, numticks=6))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: spell_bytes(size)))
        axes.grid(alpha=0.3)
    bandwidth.legend()
    figure.suptitle(title, parse_math=False)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    """Saves a figure.

    It is drawn in memory first, because matplotlib's PDF writer would report a full disk as a zlib
    error.
    """
    figure.savefig(drawn := io.BytesIO(), format=path.suffix[1:])
    with writing(path):
        path.write_bytes(drawn.getvalue())
