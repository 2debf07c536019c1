"""The `hetccl` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from . import __version__, launch
from .bench import options


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="hetccl", description="Collectives across vendors.")
    parser.add_argument("--version", action="version", version=f"hetccl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help="time a collective and check its values")
    options.add_to(bench)
    try:
        chosen = options.Options.from_arguments(parser.parse_args(arguments))
        if not launch.under_launcher():
            chosen.check_ranks(len(chosen.local_ranks))
            return launch.run_local_ranks(["-m", "hetccl", *arguments], chosen.local_ranks)
        from .bench.sweep import sweep

        return sweep(chosen)
    except ValueError as error:
        print(f"hetccl bench: error: {error}", file=sys.stderr)
        return 2
