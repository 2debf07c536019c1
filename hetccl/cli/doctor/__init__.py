"""`hetccl doctor`: examines this host, a job's links, or a job's dumps."""

from __future__ import annotations

import argparse

from ... import launch
from .. import flags

SUMMARY = "check this host; under a launcher, every link; or read a job's dumps"


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("DUMP_DIR", type=flags.path, nargs="?", help="where the ranks' dumps are, at any depth")
    add(
        "--write", type=flags.path, metavar="FILE", help="write what is measured as a topology file"
    )
    add("--size", type=flags.size, default="16M", help="bytes in a link's test (16M)")
    add("--all-pairs", action="store_true", help="test every pair, however many the ranks")
    add("--request", action="store_true", help="first ask the running ranks for new dumps")
    add("--timeline", type=flags.path, metavar="FILE", help="write the dumps' calls for Perfetto")


def run(given: argparse.Namespace) -> int:
    """Runs the examination that the flags and the launcher call for.

    Returns 1 if it finds a problem.
    """
    if (given.request or given.timeline) and not given.DUMP_DIR:
        raise ValueError("--request and --timeline need DUMP_DIR; name the job's HETCCL_DUMP_DIR")
    place = None if given.DUMP_DIR else launch.find()
    if place and place.size > 1:
        from .links import examine_links

        return examine_links(given)
    if given.write:
        raise ValueError(
            "--write needs links to measure; start this under torchrun, mpirun or srun"
        )
    if given.DUMP_DIR:
        from .report import examine

        return examine(given.DUMP_DIR, given.request, given.timeline)
    from .host import examine_host

    return examine_host()
