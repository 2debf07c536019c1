"""Runs PyTorch's own distributed tests, from the installed torch, with ranks in two domains.

    python tests/support/programs/torch_suite.py --like gloo
    python tests/support/programs/torch_suite.py --like mpi -k all_to_all

A test is "refused" if torch reserves its call for Gloo. The exit status is 0 only if something
passed and nothing failed. These tests check few values, and none of a plain all-reduce.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
import unittest
from collections import Counter
from pathlib import Path

FORK = multiprocessing.get_context("fork")


# Up to 2.13, torch refuses the call unless the backend's name is "gloo".
ONLY_FOR_GLOO = "monitored_barrier is only implemented for GLOO backend"


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--backend", default="hetccl", metavar="NAME")
    add("-k", dest="pattern", default="", metavar="PATTERN", help="regex on test names")
    add("--world-size", type=int, default=3)
    add("-j", "--jobs", type=int, default=1, help="tests to run at once")
    add("--timeout", type=int, default=90, help="seconds allowed per test")
    add("--like", choices=["gloo", "mpi"], help="run the tests this backend would get")
    add("--logs", type=Path, help="folder for one log per test (default: a temp dir)")
    return parser.parse_args()


def load_suite(args):
    """Return a TestCase class. Order matters: skips are decided on import."""
    os.environ.update(
        BACKEND=args.like or args.backend,
        WORLD_SIZE=str(args.world_size),
        DISTRIBUTED_TESTS_DEFAULT_TIMEOUT=str(args.timeout),
        GLOO_SOCKET_IFNAME="lo",
        HETCCL_SOCKET_IFNAME="lo",
        HETCCL_DEVICE="cpu",
        # Neither an OpenMP pool nor a CUDA context survives a fork.
        OMP_NUM_THREADS="1",
        CUDA_VISIBLE_DEVICES="",
    )

    import torch._dynamo  # noqa: F401  (slow import: pay once, not in every rank)
    from torch.testing._internal import common_distributed, common_utils

    from hetccl.link import selection

    selection.transports()
    for feature in ("gpu", "cuda", "ddp", "subgroup", "plugin"):
        common_distributed.DistTestCases.backend_feature[feature].add(args.backend)
    if getattr(common_utils, "SEED", None) is None:
        common_utils.SEED = 1234

    from torch.testing._internal.distributed import distributed_test as suite

    class Name(str):
        """The real backend's name, which test bodies also take for --like."""

        __hash__ = str.__hash__

        def __eq__(self, other):
            return other in (args.backend, args.like or args.backend)

        def __ne__(self, other):
            return not self == other

    suite.BACKEND = Name(args.backend)

    class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        @classmethod
        def _run(cls, rank, *test, **options):
            os.environ["HETCCL_DOMAIN"] = "ab"[rank % 2]
            super()._run(rank, *test, **options)

        def run_test(self, *test):
            assert str(suite.dist.get_backend()) == args.backend
            super().run_test(*test)

        def setUp(self):
            super().setUp()
            self._start_processes(FORK.Process)

        def _check_return_codes(self, fn, elapsed_time):
            super()._check_return_codes(fn, elapsed_time)
            # torch would overlook a crash on any rank but 0.
            codes = [process.exitcode for process in self.processes]
            if fn not in self.skip_return_code_checks and min(codes) < 0:
                self.fail(f"a rank died of a signal: exit codes {codes}")

    return Suite


def run_one(suite, name, log, pipe):
    """In a child process: run one test and send back (outcome, reason)."""
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    result = unittest.TestResult()
    unittest.TestSuite([suite(name)]).run(result)
    problems = result.errors + result.failures
    if problems:
        print(problems[0][1], flush=True)
        output = log.read_text(errors="replace")
        errors = re.findall(r"^[\w.]*(?:Error|Exception): .*", output, re.MULTILINE)
        errors = [error for error in errors if "exited with error code" not in error]
        outcome = "refused" if ONLY_FOR_GLOO in output else "failed"
        pipe.send((outcome, (errors or ["see log"])[0][:200]))
    elif result.skipped:
        pipe.send(("skipped", result.skipped[0][1]))
    else:
        pipe.send(("passed", ""))


def run_all(suite, names, jobs, logs):
    """Yield (name, outcome, reason, seconds) as tests finish."""
    waiting, running = list(reversed(names)), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            name = waiting.pop()
            test = getattr(suite, name)
            if getattr(test, "__unittest_skip__", False):
                yield name, "skipped", test.__unittest_skip_why__, 0.0
                continue
            reader, writer = FORK.Pipe(duplex=False)
            process = FORK.Process(target=run_one, args=(suite, name, logs / f"{name}.log", writer))
            process.start()
            writer.close()
            running[reader] = name, process, time.monotonic()
        for reader in multiprocessing.connection.wait(running) if running else ():
            name, process, started = running.pop(reader)
            try:
                outcome, reason = reader.recv()
            except EOFError:
                outcome, reason = "failed", "the test runner died"
            process.join()
            yield name, outcome, reason, time.monotonic() - started


def main():
    args = parse_args()
    started = time.monotonic()
    suite = load_suite(args)
    names = unittest.defaultTestLoader.getTestCaseNames(suite)
    names = [name for name in names if re.search(args.pattern, name)]
    logs = args.logs or Path(tempfile.mkdtemp(prefix="torch_suite_"))
    logs.mkdir(parents=True, exist_ok=True)

    counts = Counter()
    for name, outcome, reason, seconds in run_all(suite, names, max(args.jobs, 1), logs):
        counts[outcome] += 1
        reason = " ".join(reason.split())
        print(f"{outcome.upper():7} {name} ({seconds:.1f}s) {reason}", flush=True)
    print(f"took {time.monotonic() - started:.0f}s; logs in {logs}")
    print(
        ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "refused", "skipped"))
    )
    return 0 if counts["passed"] and not counts["failed"] else 1


if __name__ == "__main__":
    sys.exit(main())
