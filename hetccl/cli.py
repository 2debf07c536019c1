"""The `hetccl` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from . import __version__, doctor, launch, run
from .bench import options
from .flags import check_outputs
from .forecast import options as forecast


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="hetccl", description="Collectives across vendors.")
    parser.add_argument("--version", action="version", version=f"hetccl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help=run.SUMMARY)
    options.add_to(commands.add_parser("bench", help="time a collective and check its values"))
    doctor.add_to(commands.add_parser("doctor", help=doctor.SUMMARY))
    forecast.add_plan(commands.add_parser("plan", help="show what a collective will do, and why"))
    forecast.add_simulate(commands.add_parser("simulate", help="predict a cluster's speed"))
    try:
        if arguments[:1] == ["run"]:
            run.run(arguments[1:])
        flags = parser.parse_args(arguments)
        if flags.command == "doctor":
            return doctor.run(flags)
        if flags.command == "plan":
            from .forecast.explain import explain

            return explain(flags)
        if flags.command == "simulate":
            from .forecast.simulate import simulate

            return simulate(flags)
        return _bench(flags, arguments)
    except ValueError as error:
        print(f"hetccl {arguments[0]}: error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        # The reader, such as head, has had enough. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _bench(flags: argparse.Namespace, arguments: list[str]) -> int:
    chosen = options.Options.from_arguments(flags)
    place = launch.find()
    if place is None or place.rank == 0:
        check_outputs(flags.json, plot=flags.plot)
    if "mpi" in flags.against and (place is None or place.launcher == "torchrun"):
        raise ValueError("--against mpi needs MPI's launcher; run `mpirun -n 2 hetccl bench ...`")
    # A lone task of srun is how one gets a node, and not a job to measure.
    if place is None or (place.launcher, place.size) == ("srun", 1):
        chosen.check_ranks(len(chosen.local_ranks))
        return launch.run_local_ranks(["-m", "hetccl", *arguments], chosen.local_ranks)
    from .bench.sweep import sweep

    return sweep(chosen, place.rank, place.size)
