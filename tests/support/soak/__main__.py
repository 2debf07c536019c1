"""Makes random calls under random kills and freezes, and checks every value and every error."""

import argparse
import multiprocessing
import multiprocessing.forkserver
import signal
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points

from . import network
from .episodes import FEATURES, plan
from .growth import BOUNDS, BUSY_BOUNDS

PROBLEMS = ("wrong result", "hang", "wrong error", "unexpected error", "logged error", "growth")


def parse():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="decides the layouts, the calls and the faults")
    add("--calls", type=int, default=100_000, help="at least this many, over all jobs")
    add("--faults", type=int, default=200, help="this many, over all jobs")
    add(
        "--rejoins", type=int, default=0, help="further kills, each with a shrink and a replacement"
    )
    add(
        "--network-faults", type=int, default=0,
        help="further resets and flaps; needs root and one job, and leaves Gloo out",
    )  # fmt: skip
    add("--jobs", type=int, default=1, help="independent jobs that run at once")
    add("--devices", default="cpu", help="a cycle for each job's processes, such as cuda:0,cpu")
    add("--libraries", default="builtin,builtin,gloo", help="each CPU domain draws one of these")
    add("--episode", type=int, help="run only the episode of this number, to reproduce a problem")
    meanings = "; ".join(f"{name}: {meaning}" for name, meaning in FEATURES.items())
    add("--features", default=",".join(FEATURES), help=f"some of these (default: all). {meanings}")
    options = parser.parse_args()
    features = tuple(filter(None, options.features.split(",")))
    if unknown := [name for name in features if name not in FEATURES]:
        parser.error(f"--features has {unknown[0]!r}, which is not one of {', '.join(FEATURES)}")
    if options.calls < 1 or options.jobs < 1 or min(options.faults, options.rejoins) < 0:
        parser.error(
            "--calls and --jobs must be positive; --faults and --rejoins cannot be negative"
        )
    if options.network_faults < 0 or (
        options.network_faults and (options.jobs > 1 or not options.faults)
    ):
        parser.error("--network-faults cannot be negative, and needs one job and some --faults")
    options.plans = [
        plan(
            options.seed,
            job,
            calls=(options.calls + job) // options.jobs,
            faults=(options.faults + job) // options.jobs,
            devices=options.devices.split(","),
            libraries=["builtin"] if options.network_faults else options.libraries.split(","),
            features=features,
            rejoins=(options.rejoins + job) // options.jobs,
            network_faults=options.network_faults,
        )
        for job in range(options.jobs)
    ]
    if options.episode is not None:
        options.plans = [episodes[options.episode :][:1] for episodes in options.plans]
        if not any(options.plans):
            parser.error(f"these options make no episode {options.episode}")
    return options


def start_fork_server():
    groups = ("hetccl.backends", "hetccl.transports")
    plug_ins = [entry.module for group in groups for entry in entry_points(group=group)]
    multiprocessing.set_forkserver_preload(["support.soak.rank", "hetccl.c10d.creation", *plug_ins])
    multiprocessing.forkserver.ensure_running()


def print_growth(when, levels, bounds):
    """Prints each resource's levels in the process where it grew most."""
    for name, bound in bounds.items() if levels else ():
        before, after = max((each[name] for each in levels), key=lambda pair: pair[1] - pair[0])
        print(
            f"{name}{when}: {before:.0f} after warm-up, {after:.0f} at the end (may grow {bound})"
        )


def summarise(tallies, seed, seconds):
    faults = sum((tally.faults for tally in tallies), Counter())
    problems = sum((tally.problems for tally in tallies), Counter())
    calls = sum(tally.calls for tally in tallies)
    print(f"seed {seed}: {calls} calls and {faults.total()} faults in {seconds:.0f} s")
    for kind, count in sorted(faults.items()):
        line = f"{kind}: {count}"
        if delays := [delay for tally in tallies for delay in tally.delays[kind]]:
            line += f", raised after {statistics.median(delays):.3f} s (median)"
            line += f" and {max(delays):.3f} s (worst)"
        print(line)
    if seen := sum((tally.seen for tally in tallies), Counter()):
        print(", ".join(f"{name}: {count}" for name, count in sorted(seen.items())))
    print_growth("", [each for tally in tallies for each in tally.levels], BOUNDS)
    over_rejoins = [each for tally in tallies for each in tally.rejoin_levels]
    print_growth(" over the rejoins", over_rejoins, BUSY_BOUNDS)
    print(", ".join(f"{kind}: {problems[kind]}" for kind in PROBLEMS))
    return problems.total()


def main():
    options, start = parse(), time.monotonic()
    if options.network_faults:
        network.isolate()
    start_fork_server()
    # Only now, so that this process and the server import torch side by side.
    from .supervisor import Supervisor

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    supervisors = [Supervisor() for _ in options.plans]
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            tallies = list(pool.map(Supervisor.run, supervisors, options.plans))
        finally:
            # After Ctrl-C this ends each job, and leaves no process frozen.
            for child in multiprocessing.active_children():
                child.kill()
    return 1 if summarise(tallies, options.seed, time.monotonic() - start) else 0


if __name__ == "__main__":
    sys.exit(main())
