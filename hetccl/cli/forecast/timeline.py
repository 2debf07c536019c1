"""Shows when each stage of a pipeline works on each chunk, as text or as a picture."""

from __future__ import annotations

from itertools import accumulate
from pathlib import Path

from ...cluster.units import spell_time
from ...planner.cost import Estimate

_MOST_CHUNKS = 8
_WIDTH = 72


def _bars(estimate: Estimate) -> list[list[tuple[float, float]]]:
    """For each stage, the start time and the duration of each of the first few chunks."""
    full = min(estimate.chunks - len(estimate.tails), _MOST_CHUNKS)
    parts = [*[1.0] * full, *estimate.tails][:_MOST_CHUNKS]
    firsts = accumulate(stage.seconds for stage in estimate.stages)
    # A chunk leaves each stage one beat after the chunk before it, or sooner if it is short.
    delays = list(accumulate((part * estimate.beat for part in parts[1:]), initial=0.0))
    return [
        [
            (first + delay - part * stage.seconds, part * stage.seconds)
            for part, delay in zip(parts, delays, strict=True)
        ]
        for first, stage in zip(firsts, estimate.stages, strict=True)
    ]


def _caption(estimate: Estimate) -> str:
    some = f"the first {_MOST_CHUNKS} of " * (estimate.chunks > _MOST_CHUNKS)
    return f"Predicted timeline of {some}{estimate.chunks} chunk{'s' * (estimate.chunks > 1)}"


def as_text(estimate: Estimate) -> list[str]:
    bars = _bars(estimate)
    end, indent = sum(bars[-1][-1]), max(len(stage.name) for stage in estimate.stages)
    lines = [f"{_caption(estimate)}, by number:"]
    for stage, own in zip(estimate.stages, bars, strict=True):
        cells = ["."] * _WIDTH
        for chunk, (start, length) in enumerate(own):
            first = min(round(start / end * _WIDTH), _WIDTH - 1)
            last = max(first + 1, round((start + length) / end * _WIDTH))
            cells[first:last] = str(chunk + 1) * (last - first)
        lines.append(f"{stage.name:{indent}} |{''.join(cells)}|")
    return [*lines, f"{'':{indent}} 0{spell_time(end):>{_WIDTH + 1}}"]


def draw(estimate: Estimate, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    from ..plotting import save

    figure = Figure(figsize=(10, 1.4 + 0.5 * len(estimate.stages)), layout="constrained")
    axes = figure.subplots()
    for row, own in enumerate(_bars(estimate)):
        spans = [(start * 1e3, length * 1e3) for start, length in own]
        axes.broken_barh(spans, (row - 0.4, 0.8), facecolors=[f"C{c}" for c in range(len(own))])
    axes.set_yticks(range(len(estimate.stages)), [stage.name for stage in estimate.stages])
    axes.invert_yaxis()
    axes.set(xlabel=f"{_caption(estimate)}, a colour each (ms)", xlim=0)
    figure.suptitle(title, parse_math=False)
    save(figure, path)
