"""The entry point of the `hetccl` command, which hands over to the chosen subcommand."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from .. import launch
from ..common.constants import VERSION
from ..common.text import escaped
from . import check, doctor, route, run
from .bench import options, ranks
from .flags import Parser, check_outputs
from .forecast import options as forecast


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and returns its exit status. A bad argument or file gives status 2."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = Parser(prog="hetccl", description="Collectives across vendors.")
    parser.add_argument("--version", action="version", version=f"hetccl {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help=run.SUMMARY)
    bench = commands.add_parser("bench", help="time a collective, moe or kv, and check the values")
    options.add_to(bench)
    ranks.add_to(bench)
    check.add_to(commands.add_parser("check", help=check.SUMMARY))
    doctor.add_to(commands.add_parser("doctor", help=doctor.SUMMARY))
    forecast.add_plan(commands.add_parser("plan", help="show what a call will do, and why"))
    forecast.add_simulate(commands.add_parser("simulate", help="predict speeds, or rank layouts"))
    route.add_to(commands.add_parser("route", help=route.SUMMARY))
    try:
        if arguments[:1] == ["run"]:
            run.run(arguments[1:])
        if arguments[:2] in (["bench", "moe"], ["bench", "kv"]):
            return _bench_layer(arguments)
        flags = parser.parse_args(arguments)
        if flags.command == "check":
            return check.run(flags, arguments)
        if flags.command == "doctor":
            return doctor.run(flags)
        if flags.command == "route":
            return route.run(flags)
        if flags.command == "plan":
            from .forecast.explain import explain

            return explain(flags)
        if flags.command == "simulate" and forecast.names_a_model(flags):
            from .forecast.layouts import rank_layouts

            return rank_layouts(flags)
        if flags.command == "simulate":
            from .forecast.simulate import simulate

            return simulate(flags)
        return _bench(flags, arguments)
    except BrokenPipeError:
        return 1  # The reader of our output, such as `head`, has closed it.
    except (ValueError, OSError) as error:
        print(escaped(f"hetccl {arguments[0]}: error: {error}"), file=sys.stderr)
        return 2


def _bench(flags: argparse.Namespace, arguments: list[str]) -> int:
    chosen = options.Options.from_arguments(flags)
    place = launch.find()
    if place is None or place.rank == 0:
        check_outputs(flags.json, plot=flags.plot)
    if "mpi" in flags.against and (place is None or place.launcher == "torchrun"):
        raise ValueError("--against mpi needs MPI's launcher; run `mpirun -n 2 hetccl bench ...`")

    def one_rank() -> int:
        from .bench.sweep import sweep

        return sweep(chosen)

    return ranks.run(flags, arguments, chosen.check_ranks, one_rank)


def _bench_layer(arguments: list[str]) -> int:
    """Runs `hetccl bench moe` or `hetccl bench kv`, which have flags of their own."""
    layer = import_module(f".bench.{arguments[1]}", __package__)
    parser = Parser(f"hetccl bench {arguments[1]}", description=layer.__doc__)
    layer.add_to(parser)
    ranks.add_to(parser)
    flags = parser.parse_args(arguments[2:])
    return ranks.run(flags, arguments, partial(layer.check, flags), partial(layer.one_rank, flags))
