"""One rank of the benchmark: times each size, and on rank 0 prints the table."""

from __future__ import annotations

import argparse
import itertools
import os
import socket
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

import hetccl

from .. import launch
from ..gathering import gather_json
from .cases import Case
from .options import DTYPES, OPS, Options

_ROUNDS = 5
_SECONDS_A_ROUND = 0.05
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


class _Contender(NamedTuple):
    in_place: bool
    group: dist.ProcessGroup | None = None


class _Result(NamedTuple):
    seconds: float
    wrong: int


def sweep(options: Options, rank: int, ranks: int) -> int:
    """Returns the exit status: 1 if any value was wrong."""
    flags = options.flags
    options.check_ranks(ranks)
    if flags.layout:
        os.environ.update(options.local_ranks[rank])
    launch.init_world()
    device = torch.device(hetccl.stats()["device"])
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    peer = dist.new_group(backend=flags.against) if flags.against else None

    def show(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    show(_heading(flags, device))
    ops = [flags.op] if flags.op != "all" or "reduce" not in flags.collective else list(OPS)
    dtypes = list(DTYPES) if flags.datatype == "all" else [flags.datatype]
    wrong, bus_bandwidths = 0, []
    for dtype, op, size in itertools.product(dtypes, ops, options.sizes()):
        kind = getattr(torch, DTYPES[dtype])
        case = Case(flags.collective, size, kind, OPS.get(op, "SUM"), flags.root, device)
        contenders = [_Contender(False), *([_Contender(True)] if case.has_in_place else [])]
        ours = len(contenders)
        # Some of the Gloo releases that hetccl runs beside have no average.
        if peer and not (op == "avg" and "reduce" in flags.collective):
            contenders.append(_Contender(case.has_in_place, peer))
        results = _measure(case, contenders, flags)
        wrong += sum(result.wrong for result in results)
        bus_bandwidths += [case.nbytes / r.seconds / 1e9 * case.bus_factor for r in results[:ours]]
        show(_row(case, dtype, op, results[:ours], results[ours:], flags))
    verdict = f"{wrong} {'FAILED' if wrong else 'OK'}" if flags.check else "not checked"
    show(f"# Out of bounds values : {verdict}")
    show(f"# Avg bus bandwidth    : {statistics.fmean(bus_bandwidths):.4g}")
    show(_traffic())
    dist.destroy_process_group()
    return int(wrong > 0)


def _measure(case: Case, contenders: list[_Contender], flags: argparse.Namespace) -> list[_Result]:
    """The contenders take turns, so that a noisy moment hits them alike. Each gets its median."""
    calls = [case.call(*contender) for contender in contenders]
    wrong, repeats = [0] * len(calls), []
    for index, (call, contender) in enumerate(zip(calls, contenders, strict=True)):
        for _ in range(flags.check):
            case.fill(contender.in_place)
            call()
            wrong[index] += case.wrong(contender.in_place)
        case.fill(contender.in_place)
        for _ in range(flags.warmup_iters):
            call()
        if flags.iters:
            shares = [(flags.iters + turn) // _ROUNDS for turn in range(_ROUNDS)]
        else:
            slowest = max(gather_json(_time(call, 1, case.device, flags)))
            shares = [max(1, min(2000, int(_SECONDS_A_ROUND / slowest)))] * _ROUNDS
        repeats.append([share * flags.agg_iters for share in shares])
    times: list[list[float]] = [[] for _ in calls]
    for turn, (index, call) in itertools.product(range(_ROUNDS), enumerate(calls)):
        if repeats[index][turn]:
            times[index].append(_time(call, repeats[index][turn], case.device, flags))
    combine = (lambda every: every[0], statistics.fmean, min, max)[flags.average]
    return [
        _Result(combine(gather_json(statistics.median(own))), sum(gather_json(count)))
        for own, count in zip(times, wrong, strict=True)
    ]


def _time(
    call: Callable[[], object], repeats: int, device: torch.device, flags: argparse.Namespace
) -> float:
    def settle() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    settle()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
        if flags.blocking:
            dist.barrier()
    settle()
    return (time.perf_counter() - start) / repeats


def _heading(flags: argparse.Namespace, device: torch.device) -> str:
    stats = hetccl.stats()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    library = stats["domains"][stats["domain"]]["library"]
    mine = f"on {socket.gethostname()} domain {stats['domain']} ({library}) device {device} {name}"
    titles = ["out-of-place", "in-place", *([flags.against] if flags.against else [])]
    names = f"{'time':>10}{'algbw':>8}{'busbw':>8}{'#wrong':>7}" * len(titles)
    units = f"{'(us)':>10}{'(GB/s)':>8}{'(GB/s)':>8}{'':>7}" * len(titles)
    lines = [
        f"hetccl {hetccl.__version__} torch {torch.__version__} {flags.collective} "
        f"minBytes {flags.minbytes} maxBytes {flags.maxbytes} validation: {flags.check}",
        *(f" Rank {rank:2} {place}" for rank, place in enumerate(gather_json(mine))),
        *(
            [f"{flags.against} is timed in place where there is that column"]
            if flags.against
            else []
        ),
        *(["gloo sends device tensors through the host"] if _stages(flags) else []),
        "",
        " " * 50 + "".join(f"{title:^33}" for title in titles),
        f"{'size':>10}{'count':>14}{'type':>10}{'redop':>8}{'root':>8}{names}"
        + ("  speedup" if flags.against else ""),
        f"{'(B)':>10}{'(elements)':>14}{'':>26}{units}",
    ]
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _stages(flags: argparse.Namespace) -> bool:
    devices = gather_json(hetccl.stats()["device"])
    return bool(flags.against) and flags.collective == "sendrecv" and set(devices) != {"cpu"}


def _row(
    case: Case,
    dtype: str,
    op: str,
    ours: list[_Result],
    theirs: list[_Result],
    flags: argparse.Namespace,
) -> str:
    def columns(results: list[_Result]) -> str:
        if not results:
            return f"{'N/A':>10}{'N/A':>8}{'N/A':>8}{'N/A':>7}"
        seconds, wrong = results[0]
        speed = case.nbytes / seconds / 1e9
        checked = wrong if flags.check else "N/A"
        return f"{seconds * 1e6:10.1f}{speed:8.2f}{speed * case.bus_factor:8.2f}{checked:>7}"

    redop = op if "reduce" in case.collective else "none"
    root = case.root if case.collective in _ROOTED else -1
    row = f"{case.nbytes:12}{case.count:14}{dtype:>10}{redop:>8}{root:8}"
    row += columns(ours) + columns(ours[1:])
    if flags.against:
        row += columns(theirs)
        row += f"{theirs[0].seconds / ours[-1].seconds:8.1f}x" if theirs else f"{'N/A':>9}"
    return row


def _traffic() -> str:
    lines = []
    for rank, stats in enumerate(gather_json(hetccl.stats())):
        links = ", ".join(f"{peer} by {name}" for peer, name in stats["links"].items())
        lines.append(
            f"#  Rank {rank:2} links: {links or 'none'}; "
            f"cross-domain bytes sent {stats['cross_domain_bytes_sent']}; "
            f"host-staged bytes {stats['host_staged_bytes']}; "
            f"border reductions {stats['border_reductions']}"
        )
    return "\n".join(lines)
