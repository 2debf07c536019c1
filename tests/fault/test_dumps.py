"""Dumps, and `hetccl doctor` on them."""

import json
import os
import shutil
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from support import DATA
from support.harness import layout, outcomes, run
from support.scenarios import Suite, meet, poison

import hetccl
from hetccl.cli.main import main

VERSION_1 = DATA / "dumps" / "version-1"


def goes_wrong(rank, how):
    pairs = {pair: dist.new_group(pair, timedelta(seconds=30)) for pair in ((0, 1), (1, 2))}
    Suite().all_reduce(5)
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    if how == "killed" and rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "chain" and rank == 2:
        return time.sleep(2)
    if how == "chain" and rank == 1:
        # The timeout blames this rank too, but it is only waiting for rank 2.
        dist.barrier(pairs[1, 2])
    if how == "circle" and rank == 2:
        dist.recv(poison(1), 0)
    if how == "bystander":
        # Rank 0 hears only that rank 1 has ended with its error.
        if rank == 1:
            pairs[1, 2].set_timeout(timedelta(seconds=0.5))
        return time.sleep(2) if rank == 2 else dist.barrier(pairs[rank, rank + 1])
    if how == "mismatch":
        # The odd call comes last: a rank that has not made its own by then has no vote.
        work = None if rank == 1 else dist.all_reduce(poison(5), async_op=True)
        meet()
        return work.wait() if work else dist.all_reduce(poison(6))
    dist.all_reduce(poison(5))


@pytest.mark.parametrize(
    ("how", "culprit", "words"),
    [
        ("killed", "rank 2\n", "dumps from 2 of 3 ranks"),
        ("mismatch", "rank 1 on HOST\n", "ranks 0, 2 called all_reduce(count=5"),
        (
            "chain",
            "rank 2 on HOST\n",
            "rank 1 waited in barrier(), number 1 of the group of ranks 1, 2",
        ),
        ("bystander", "rank 2 on HOST\n", "rank 1 waited in barrier()"),
        (
            "circle",
            "rank 0 on HOST, rank 2 on HOST\n",
            "rank 2 waited in recv with tag 0, for rank 0",
        ),
    ],
)
def test_the_doctor_names_the_culprit(how, culprit, words, tmp_path, capsys):
    outcomes(goes_wrong, layout("aab", dump_dir=str(tmp_path / "my dumps")), how, limit=30)
    assert main(["doctor", str(tmp_path)]) == 1
    report = capsys.readouterr().out
    assert f"Culprit: {culprit}".replace("HOST", os.uname().nodename) in report
    assert words in report


def on_request(rank, folder):
    start, tensor = time.monotonic() * 1e6, poison(7)
    for count in range(2100):
        dist.all_reduce(tensor[: count % 7])
    with pytest.raises(ValueError, match="set HETCCL_DUMP_DIR"):
        hetccl.dump()
    (path,) = hetccl.dump(folder)
    (group,) = json.loads(path.read_text())["groups"]
    assert [call["number"] for call in group["calls"]] == list(range(53, 2101))
    assert group["calls"][-1]["call"] == "all_reduce(count=6, dtype=float32, op=sum)"
    times = [call[key] for call in group["calls"] for key in ("made", "ended")]
    assert times == sorted(times) and start < times[0] < times[-1] < time.monotonic() * 1e6


def test_a_healthy_jobs_dumps(tmp_path, capsys):
    run(on_request, layout("ab"), tmp_path)
    assert main(["doctor", str(tmp_path)]) == 0
    assert "No rank has failed" in capsys.readouterr().out


def test_dumps_of_format_1_open_beside_files_that_are_not_dumps(tmp_path, capsys):
    shutil.copytree(VERSION_1, tmp_path / "host")
    whole = next(VERSION_1.iterdir()).read_text()
    others = {
        "Expecting|Unterminated": whole[:200],
        "format version 3; use a newer": whole.replace('"version": 1', '"version": 3'),
        "it has no 'clock'": whole.replace('"version": 1', '"version": 2'),
        "nan in place of a number": whole.replace('"number": 1,', '"number": 1, "made": NaN,'),
        "it has no 'groups'": whole.replace('"groups"', '"x"'),
        "list indices": "[]",
    }
    for index, text in enumerate(others.values()):
        (tmp_path / f"hetccl-{index}.json").write_text(text)
    assert main(["doctor", str(tmp_path)]) == 1
    *skipped, report = capsys.readouterr().out.split("\n", len(others))
    for line, causes in zip(skipped, others, strict=True):
        assert any(cause in line for cause in causes.split("|"))
    assert "dumps from 3 of 3 ranks\nCulprit: rank 2 on node\n" in report
    assert main(["doctor", str(tmp_path / "nothing")]) == 2
    assert "set HETCCL_DUMP_DIR" in capsys.readouterr().err
