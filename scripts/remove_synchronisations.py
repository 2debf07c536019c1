"""Shows that the tests notice the loss of each stream synchronisation in hetccl.

Each removal in synchronisations.yaml is made in a temporary copy of the package, and its test must
then fail. Arguments pick removals by a part of their file's name or their text. Run it with the
Python that has the test extra installed, after scripts/fetch-vendors.
"""

import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml

ROOT = Path(__file__).resolve().parents[1]
TABLE = ROOT / "scripts/synchronisations.yaml"
# A missing order shows only if the device takes the other one, so a test gets several seeds.
SEEDS = 4
# A line like this that no removal touches is an error.
SYNCHRONISES = re.compile(
    r"\.(synchronize|follow_overlapping|wait_event|wait_stream|record_event|query)\(|event\.wait\("
)
# Benchmarks synchronise only to time.
UNCHECKED = "cli/bench/"


class Removal(NamedTuple):
    file: str
    remove: str
    fails: str
    before: str = ""
    instead: str = "pass"


REMOVALS = [
    Removal(file, **each)
    for file, listed in yaml.safe_load(TABLE.read_text()).items()
    for each in listed
]


def locate(package, removal):
    """The file's text, and where in it the removal lies."""
    following = r"\s*".join(map(re.escape, removal.before.split()))
    source = (package / removal.file).read_text()
    found = list(re.finditer(rf"(?<!\w){re.escape(removal.remove)}(?=\s*{following})", source))
    if len(found) != 1:
        sys.exit(f"{removal.file} has `{removal.remove}` {len(found)} times; update {TABLE}")
    return source, found[0]


def node_id(test):
    definition = f"def {test.partition('[')[0]}("
    files = [path for path in (ROOT / "tests").rglob("test_*.py") if definition in path.read_text()]
    if len(files) != 1:
        sys.exit(f"{len(files)} files have {test}; update {TABLE}")
    return f"{files[0]}::{test}"


def check_that_none_is_left_out(package):
    covered = set()
    for removal in REMOVALS:
        source, found = locate(package, removal)
        covered.add((removal.file, source.count("\n", 0, found.start())))
    for path in package.rglob("*.py"):
        file = str(path.relative_to(package))
        for index, line in enumerate(path.read_text().splitlines()):
            is_due = SYNCHRONISES.search(line) and not file.startswith(UNCHECKED)
            if is_due and (file, index) not in covered:
                sys.exit(f"{file} has `{line.strip()}`, which needs a removal in {TABLE}")


def pytest_on(package, tests, seed=0):
    """Returns pytest's exit code and output. A fork saves importing torch each time."""
    named = list(map(node_id, tests))
    with tempfile.TemporaryFile("w+") as output:
        if not (child := os.fork()):
            code = 99
            try:
                for descriptor in (1, 2):
                    os.dup2(output.fileno(), descriptor)
                os.environ.update(FORK_RANKS="1", DOUBLES_SEED=str(seed))
                sys.path.insert(0, str(package.parent))
                import hetccl

                assert Path(hetccl.__file__).parent == package
                code = pytest.main(["-q", "-m", "", "--tb=short", "-pno:cacheprovider", *named])
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return code, output.read()


def failure_without(package, removal):
    """The first line of the test's failure, or None if it passes with every seed."""
    path, (source, found) = package / removal.file, locate(package, removal)
    changed = source[: found.start()] + removal.instead + source[found.end() :]
    if path.suffix == ".py":
        # Any test would fail on a syntax error.
        compile(changed, path, "exec")
    path.write_text(changed)
    # Bytecode is checked by its source's size and time, which two removals could share.
    shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)
    try:
        for seed in range(SEEDS):
            code, output = pytest_on(package, [removal.fails], seed)
            if code == pytest.ExitCode.TESTS_FAILED:
                return re.search(r"^E +(.*)", output, re.M)[1]
            if code:
                sys.exit(output)
        return None
    finally:
        path.write_text(source)
        shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)


@contextmanager
def copy_of_the_package():
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(ROOT / "hetccl", Path(folder, "hetccl"))
        for name in ("backends", "transports"):
            shutil.copytree(ROOT / name, package / name)
        yield package


def count_unnoticed(removals):
    with copy_of_the_package() as package:
        check_that_none_is_left_out(package)
        code, output = pytest_on(package, dict.fromkeys(removal.fails for removal in removals))
        if code or "skipped" in output:
            sys.exit(f"{output}\nthe tests must all run and pass with nothing removed")
        unnoticed = 0
        for removal in removals:
            failure = failure_without(package, removal)
            unnoticed += not failure
            verdict = f"fails: {failure[:80]}" if failure else "STILL PASSES"
            print(
                f"{removal.file} without `{removal.remove}`\n  {removal.fails} {verdict}",
                flush=True,
            )
    return unnoticed


def main(words):
    chosen = [r for r in REMOVALS if any(word in r.file + r.remove for word in words or [""])]
    if not chosen:
        sys.exit(f"no removal has any of {words} in its file's name or its text")
    # In two halves side by side, each with tests of its own.
    chosen.sort(key=lambda removal: removal.fails)
    halves = filter(None, (chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]))
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        unnoticed = sum(pool.map(count_unnoticed, halves))
    print(f"{len(chosen) - unnoticed} of {len(chosen)} removals fail a test")
    sys.exit(bool(unnoticed))


if __name__ == "__main__":
    # Otherwise torch would import the real hetccl, and not the copy.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    import pytest
    import torch.distributed  # noqa: F401

    main(sys.argv[1:])
