"""The benchmark's flags. A flag that nccl-tests also has keeps its letter and its meaning."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

from .. import flags as values

COLLECTIVES = (*values.COLLECTIVES, "sendrecv")
OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX", "avg": "AVG"}
DTYPES = {
    "int8": "int8", "uint8": "uint8", "int32": "int32", "int64": "int64",
    "half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64",
}  # fmt: skip


def _dtype(text: str) -> str:
    return next((name for name, torchs in DTYPES.items() if torchs == text), text)


def _rivals(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if not {*names} <= {"gloo", "mpi"}:
        raise argparse.ArgumentTypeError(f"{text!r} is not gloo, mpi or gloo,mpi")
    return names


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "collective",
        type=values.collective,
        choices=COLLECTIVES,
        help="or else moe or kv, which have flags of their own",
    )
    add("-b", "--minbytes", type=values.size, default="32M", help="first size (32M)")
    add(
        "-e", "--maxbytes", type=values.size, help="last size (32M, or the first if that is larger)"
    )
    add("-i", "--stepbytes", type=values.size, default="1M", help="step between sizes (1M)")
    add("-f", "--stepfactor", type=values.at_least(1), default=1, help="factor between sizes")
    add(
        "-n", "--iters", type=values.at_least(1), help="timed calls (enough for 0.25 s, at least 5)"
    )
    add("-w", "--warmup_iters", type=values.at_least(0), default=1, help="untimed calls first (1)")
    add("-m", "--agg_iters", type=values.at_least(1), default=1, help="calls to an iteration (1)")
    add("-o", "--op", choices=[*OPS, "all"], default="sum")
    add("-d", "--datatype", type=_dtype, choices=[*DTYPES, "all"], default="float")
    add("-r", "--root", type=values.at_least(0), default=0)
    add("-c", "--check", type=values.at_least(0), default=1, help="checked calls for each size (1)")
    add("-a", "--average", type=int, choices=range(4), default=1,
        help="the time of: 0 rank 0, 1 the mean rank, 2 the fastest, 3 the slowest")  # fmt: skip
    add("-z", "--blocking", type=int, choices=(0, 1), default=0, help="1: barrier after each call")
    add("-g", "--ngpus", type=int, choices=(1,), default=1, help="devices a rank")
    add("-t", "--nthreads", type=int, choices=(1,), default=1, help="threads a rank")
    add("--against", type=_rivals, default=[], help="also time gloo, mpi or gloo,mpi, in turns")
    add("--json", type=values.path, metavar="FILE", help="also write the figures there")
    add(
        "--plot", type=values.picture, metavar="FILE", help="draw them there, as .png, .svg or .pdf"
    )


@dataclass(frozen=True)
class Options:
    """The flags of a sweep over sizes, checked against each other."""

    flags: argparse.Namespace

    @classmethod
    def from_arguments(cls, flags: argparse.Namespace) -> Options:
        if flags.maxbytes is None:
            flags.maxbytes = max(flags.minbytes, 32 << 20)
        if flags.minbytes > flags.maxbytes:
            raise ValueError(f"-b {flags.minbytes} is above -e {flags.maxbytes}")
        if flags.stepfactor == 1 and not flags.stepbytes:
            raise ValueError("-i 0 never reaches the last size; give a step, or a factor with -f")
        return cls(flags)

    def check_ranks(self, ranks: int) -> None:
        flags = self.flags
        if flags.root >= ranks:
            raise ValueError(f"-r {flags.root} is not one of the {ranks} ranks")
        if flags.collective == "sendrecv" and ranks < 2:
            raise ValueError("sendrecv needs at least 2 ranks")

    def sizes(self) -> Iterator[int]:
        size, factor = self.flags.minbytes, self.flags.stepfactor
        while size <= self.flags.maxbytes:
            yield size
            size = max(size * factor, 1) if factor > 1 else size + self.flags.stepbytes
