"""Processes that end, and jobs that start again on the store of an earlier one."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from support import PROGRAMS
from support.harness import each_with, layout, outcomes, run
from support.scenarios import Suite
from support.scenarios.faults import PROMPTLY, signal_later


@pytest.mark.slow
def test_each_way_of_ending_is_prompt_and_local_and_keeps_the_exit_code(tmp_path):
    expected = {
        "returns": ([0, 0], "^$"),
        "exits": ([7, 1], "PeerError: .* rank 0 on .* left the group after 1 "),
        "destroys": ([6, 1], "PeerError: .* rank 0 on .* left the group after 1 "),
        "raises": ([1, 1], r"PeerError: .* rank 0 on .* ended with KeyError\('a bug'\)"),
        "interrupted": ([-signal.SIGINT, 1], "Error: .* rank 0 on .* KeyboardInterrupt"),
        "aborts": ([5, 1], "PeerError: .* rank 0 on .* aborted"),
    }
    script = PROGRAMS / "endings.py"
    output = subprocess.check_output([sys.executable, script, tmp_path], text=True, timeout=200)
    for way, codes, seconds, errors in map(json.loads, output.splitlines()):
        expected_codes, words = expected.pop(way)
        assert codes == expected_codes, errors
        assert seconds < 2 * PROMPTLY, way
        assert re.search(words, errors), errors
    assert not expected


def one_generation(launch, port, fate, late, size=None):
    launch.port, launch.size = port, size or launch.size
    if fate == "killed at start-up":
        launch.size += 1
        signal_later(0.5, signal.SIGKILL)
    time.sleep(0.7 * (launch.rank == late))
    launch.init()
    Suite(dist.new_group()).all_reduce(99)
    dist.barrier()
    if fate == "killed":
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("late", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_new_start_uses_nothing_that_earlier_ones_left_in_the_store(late):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ranks = layout("aab", library="gloo")
    outcomes(one_generation, ranks, store.port, "killed", None, init=False)
    outcomes(one_generation, ranks, store.port, "killed at start-up", None, init=False)
    outcomes(
        one_generation, each_with(ranks, {"HETCCL_REDUCE": "?"}), store.port, "", None, init=False
    )
    # Each host's agent counts restarts by itself.
    for rank, settings in enumerate(ranks):
        settings["TORCHELASTIC_RESTART_COUNT"] = str(rank)
    run(one_generation, ranks, store.port, "", late, init=False, limit=20)


@pytest.mark.slow
def test_a_rank_that_missed_a_failed_start_is_first_at_the_next():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    (raised,), _ = outcomes(
        one_generation, layout("a", reduce="?"), store.port, "", 9, 2, init=False
    )
    assert "HETCCL_REDUCE" in str(raised.error)
    time.sleep(0.1)
    run(one_generation, layout("ab"), store.port, "", 0, init=False, limit=20)


@pytest.mark.slow
def test_torchrun_restarts_the_workers():
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, "-m", *torchrun.split(), "--max-restarts=1", __file__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert (
        sorted(re.findall(r"start (\d): (\d+)", done.stdout))
        == [("0", "1")] * 2 + [("1", "21")] * 2
    )


def worker():
    rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    os.environ.update(HETCCL_DEVICE="cpu", HETCCL_DOMAIN="ab"[rank])
    dist.init_process_group("hetccl")
    dist.all_reduce(total := torch.tensor(rank + 10 * restarts))
    print(f"start {restarts}: {total}\n", end="", flush=True)
    dist.barrier()
    if (rank, restarts) == (1, 0):
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


if __name__ == "__main__":
    worker()
