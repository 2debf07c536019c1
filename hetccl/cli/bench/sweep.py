"""One rank of `hetccl bench`: times each size, and reports the figures if it is rank 0."""

from __future__ import annotations

import argparse
import itertools
import json
import socket
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

import hetccl

from ...c10d.gathering import gather_json
from ..flags import writing
from . import table
from .cases import ROOTED, Case
from .options import DTYPES, OPS, Options
from .results import Results, Row, Timing, bus_factor
from .rivals import RIVALS, Rival
from .turns import ROUNDS, mean_seconds, own_device, repeats_in_a_round, show

_QUIET_SECONDS = 10.0


class _Contender(NamedTuple):
    """One library's form of the call that is being timed."""

    library: str
    in_place: bool
    call: Callable[[], object]


def sweep(options: Options) -> int:
    """Times every size, dtype and op. Returns the exit status: 1 if any value was wrong."""
    flags, device = options.flags, own_device()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    rivals = [RIVALS[name]() for name in flags.against]
    results = _described(flags.collective, device, rivals)

    show(table.heading(results, flags))
    ops = [flags.op] if flags.op != "all" or "reduce" not in flags.collective else list(OPS)
    dtypes = list(DTYPES) if flags.datatype == "all" else [flags.datatype]
    cases = list(itertools.product(dtypes, ops, options.sizes()))
    start = told = time.monotonic()
    for done, (dtype, op, size) in enumerate(cases):
        if rank == 0 and (now := time.monotonic()) - told > _QUIET_SECONDS:
            told = now
            print(f"# {done} of {len(cases)} done in {now - start:.0f} s", file=sys.stderr)
        kind = getattr(torch, DTYPES[dtype])
        case = Case(flags.collective, size, kind, OPS.get(op, "SUM"), flags.root, device)
        root = case.root if case.collective in ROOTED else None
        described = case.nbytes, case.count, dtype, op if case.reduces else None, root
        factor = bus_factor(case.collective, ranks)
        results.rows.append(Row(*described, factor, _measure(case, rivals, flags)))
        show(table.line(results, results.rows[-1]))
    stats = hetccl.stats()
    # The figures of each link would make this gather large, and the footer has no use for them.
    del stats["by_peer"], stats["by_link"], stats["process"]
    show(table.footer(results, flags.check, gather_json(stats)))
    dist.destroy_process_group()
    if rank == 0 and flags.json:
        with writing(flags.json):
            flags.json.write_text(json.dumps(results.as_json(), indent=1), "utf-8")
    if rank == 0 and flags.plot:
        from .plot import plot

        plot(results, flags.plot)
    return int(results.wrong > 0)


def _described(collective: str, device: torch.device, rivals: list[Rival]) -> Results:
    """Results that describe the job, and have no rows yet."""
    stats = hetccl.stats()
    own = {
        "host": socket.gethostname(),
        "domain": stats["domain"],
        "library": stats["domains"][stats["domain"]]["library"],
        "device": str(device),
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else "",
    }
    ranks = gather_json(own)
    has_device = any(each["device"] != "cpu" for each in ranks)
    staged = {rival.name: has_device and rival.stages(collective) for rival in rivals}
    return Results(hetccl.__version__, torch.__version__, collective, ranks, staged, [])


def _measure(case: Case, rivals: list[Rival], flags: argparse.Namespace) -> list[Timing]:
    """Checks and times one case for every library.

    The libraries take turns over several rounds, so that noise affects them alike. Each rank
    reports its median round.
    """
    forms = sorted({False, case.has_in_place})
    contenders = [_Contender("hetccl", form, case.call(form, None)) for form in forms]
    contenders += [
        _Contender(rival.name, rival.in_place(case), rival.call(case))
        for rival in rivals
        if rival.has(case)
    ]
    wrong, repeats = [0] * len(contenders), []
    for index, (_, in_place, call) in enumerate(contenders):
        for _ in range(flags.check):
            case.fill(in_place)
            call()
            wrong[index] += case.wrong(in_place)
        case.fill(in_place)
        for _ in range(flags.warmup_iters):
            call()
        if flags.iters:
            shares = [(flags.iters + turn) // ROUNDS for turn in range(ROUNDS)]
        else:
            shares = [repeats_in_a_round(mean_seconds(call, 1, case.device, flags.blocking))]
            shares *= ROUNDS
        repeats.append([share * flags.agg_iters for share in shares])
    times: list[list[float]] = [[] for _ in contenders]
    for turn, (index, contender) in itertools.product(range(ROUNDS), enumerate(contenders)):
        if calls := repeats[index][turn]:
            times[index].append(mean_seconds(contender.call, calls, case.device, flags.blocking))
    combine = (lambda every: every[0], statistics.fmean, min, max)[flags.average]
    return [
        Timing(
            library,
            in_place,
            combine(gather_json(statistics.median(own))),
            sum(gather_json(count)) if flags.check else None,
        )
        for (library, in_place, _), own, count in zip(contenders, times, wrong, strict=True)
    ]
