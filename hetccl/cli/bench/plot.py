"""Draws the results of `hetccl bench --plot`."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from ..plotting import plot_sweep
from .results import Results


def plot(results: Results, path: Path) -> None:
    kinds = {(row.dtype, row.op) for row in results.rows}
    curves = defaultdict(list)
    for row in results.rows:
        for library in ("hetccl", *results.staged):
            if row.nbytes and (timing := row.of(library)):
                label = library + " (staged)" * results.staged.get(library, False)
                label += f" {row.dtype} {row.op or ''}" * (len(kinds) > 1)
                curves[label].append((row.nbytes, row.busbw(timing), timing.seconds))
    devices = ", ".join(dict.fromkeys(own["name"] or own["device"] for own in results.ranks))
    title = f"{results.collective} on {len(results.ranks)} ranks ({devices})"
    plot_sweep(curves, title, path)
