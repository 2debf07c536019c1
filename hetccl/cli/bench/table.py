"""Formats the benchmark's table, with the same columns as nccl-tests."""

from __future__ import annotations

import argparse
import statistics
from typing import Any

from .results import Results, Row, Timing


def heading(results: Results, flags: argparse.Namespace) -> str:
    def columns(ours: str, theirs: str) -> str:
        return ours * 2 + (ours + theirs) * len(results.staged)

    names = columns(f"{'time':>10}{'algbw':>8}{'busbw':>8}{'#wrong':>7}", "  speedup")
    units = columns(f"{'(us)':>10}{'(GB/s)':>8}{'(GB/s)':>8}{'':>7}", " " * 9)
    titles = f"{'out-of-place':^33}{'in-place':^33}" + "".join(f"{r:^42}" for r in results.staged)
    place = "on {host} domain {domain} ({library}) device {device} {name}"
    lines = [
        f"hetccl {results.hetccl} torch {results.torch} {results.collective} "
        f"minBytes {flags.minbytes} maxBytes {flags.maxbytes} validation: {flags.check}",
        *(f" Rank {rank:2} {place.format(**own)}" for rank, own in enumerate(results.ranks)),
        *(
            f"{rival} is timed in place where it has that form"
            + "; its device tensors are staged through pinned host memory" * staged
            for rival, staged in results.staged.items()
        ),
        "",
        " " * 50 + titles,
        f"{'size':>10}{'count':>14}{'type':>10}{'redop':>8}{'root':>8}{names}",
        f"{'(B)':>10}{'(elements)':>14}{'':>26}{units}",
    ]
    return "\n".join(f"# {line}".rstrip() for line in lines)


def line(results: Results, row: Row) -> str:
    def columns(timing: Timing | None) -> str:
        if not timing:
            return f"{'N/A':>10}{'N/A':>8}{'N/A':>8}{'N/A':>7}"
        speeds = f"{row.algbw(timing):8.2f}{row.busbw(timing):8.2f}"
        wrong = "N/A" if timing.wrong is None else timing.wrong
        return f"{timing.seconds * 1e6:10.1f}{speeds}{wrong:>7}"

    root = -1 if row.root is None else row.root
    text = f"{row.nbytes:12}{row.elements:14}{row.dtype:>10}{row.op or 'none':>8}{root:8}"
    text += columns(row.of("hetccl", False)) + columns(row.of("hetccl", True))
    for theirs in map(row.of, results.staged):
        ours = theirs and row.of("hetccl", theirs.in_place)
        speedup = f"{theirs.seconds / ours.seconds:.2f}x" if theirs and ours else "N/A"
        text += f"{columns(theirs)}{speedup:>9}"
    return text


def footer(results: Results, checked: bool, stats: list[dict[str, Any]]) -> str:
    verdict = f"{results.wrong} {'FAILED' if results.wrong else 'OK'}" if checked else "not checked"
    speeds = [row.busbw(t) for row in results.rows for t in row.timings if t.library == "hetccl"]
    lines = [
        f"Out of bounds values : {verdict}",
        f"Avg bus bandwidth    : {statistics.fmean(speeds):.4g}",
    ]
    for rank, own in enumerate(stats):
        links = ", ".join(f"{peer} by {name}" for peer, name in own["links"].items())
        lines.append(
            f" Rank {rank:2} links: {links or 'none'}; "
            f"cross-domain bytes sent {own['cross_domain_bytes_sent']}; "
            f"host-staged bytes {own['host_staged_bytes']}; "
            f"border reductions {own['border_reductions']}"
        )
    return "\n".join(f"# {line}" for line in lines)
