"""Dumps on SIGTERM, and on a request from outside."""

import ctypes
import faulthandler
import json
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from support.doubles import nvrtc
from support.harness import layout, on_doubles, outcomes, run, running_late
from support.scenarios import Suite, meet, poison, synchronize
from support.scenarios.watching import doctor, kernel_of

from hetccl.cli.doctor import request
from hetccl.fault.dump_requests import REQUEST_FILE

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
CULPRIT = f"Culprit: rank 1 on {os.uname().nodename}\n"


def until(condition):
    deadline = time.monotonic() + 40
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def ready(folder, rank):
    """Tells the test this rank's process, and that the rank is about to block."""
    (folder / f"{rank}.draft").write_text(str(os.getpid()))
    (folder / f"{rank}.draft").rename(folder / f"{rank}.pid")


def pids(folder, ranks):
    until(lambda: len(list(folder.glob("*.pid"))) == ranks)
    return [int((folder / f"{rank}.pid").read_text()) for rank in range(ranks)]


def block_natively(holds_gil):
    """Blocks in a call of C that no signal ends."""
    libc, mutex = (ctypes.PyDLL if holds_gil else ctypes.CDLL)(None), bytes(64)
    mutex = ctypes.create_string_buffer(mutex)
    for _ in range(2):
        libc.pthread_mutex_lock(mutex)


def written(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("hetccl-*.json"))]


def awaits_sigterm(launch, folder, how):
    def handler(number, frame):
        (folder / "seen").write_text(str(len(written(folder))))
        os._exit(7)

    if how in ("earlier handler", "ignored", "chained"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN if how == "ignored" else handler)
    before = signal.getsignal(signal.SIGTERM)
    launch.init()
    assert signal.getsignal(signal.SIGTERM) == before
    Suite().all_reduce(5)
    if how == "later handler":
        signal.signal(signal.SIGTERM, handler)
    if how == "chained":
        faulthandler.register(
            signal.SIGTERM, os.open(folder / "stack", os.O_CREAT | os.O_WRONLY), False, True
        )
    time.sleep(0.2 * (how in ("later handler", "chained")))
    ready(folder, 0)
    if how == "by itself":
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(3)
    if how == "ignored":
        return time.sleep(0.5)
    while how == "in Python":
        pass
    time.sleep(30) if "handler" in how or how == "chained" else block_natively(how == "with GIL")


@pytest.mark.parametrize(
    ("how", "code"),
    [
        ("without GIL", -signal.SIGTERM),
        ("earlier handler", 7),
        pytest.param("later handler", 7, marks=slow),
        pytest.param("chained", 7, marks=slow),
        pytest.param("in Python", -signal.SIGTERM, marks=slow),
        pytest.param("with GIL", -signal.SIGTERM, marks=slow),
        pytest.param("by itself", -signal.SIGTERM, marks=slow),
        pytest.param("ignored", 0, marks=slow),
    ],
)
def test_sigterm_leaves_a_dump_and_then_does_what_it_would_have(how, code, tmp_path):
    ranks = layout("a", dump_dir=str(tmp_path))
    with ThreadPoolExecutor() as pool:
        job = pool.submit(outcomes, awaits_sigterm, ranks, tmp_path, how, init=False, limit=30)
        if how != "by itself":
            (pid,) = pids(tmp_path, 1)
            time.sleep(0.1)
            os.kill(pid, signal.SIGTERM)
        assert job.result() == ([None], [code])
    if how == "ignored":
        assert not written(tmp_path)
        return
    (dump,) = written(tmp_path)
    ((call,),) = (group["calls"] for group in dump["groups"])
    assert dump["terminated"] and call["made"] <= call["ended"] < dump["clock"]
    assert how == "by itself" or dump["partial"] == (how == "with GIL")
    assert code != 7 or (tmp_path / "seen").read_text() == "1"
    assert how != "chained" or (tmp_path / "stack").read_text().count("awaits_sigterm") == 1


def ends_its_workers(rank):
    for _ in range(10):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        worker.start()
        worker.terminate()
        worker.join(10)
        assert worker.exitcode == -signal.SIGTERM


@slow
def test_a_forked_worker_just_ends(tmp_path):
    run(ends_its_workers, layout("a", dump_dir=str(tmp_path)))
    assert not written(tmp_path)


def hangs(rank, folder, how):
    Suite().all_reduce(5)
    meet()
    if rank == 1 and how == "stream":
        kernel_of(100)
    ready(folder, rank)
    if rank == 1 and how != "stream":
        block_natively(how == "with GIL")
    dist.recv(poison(5), 1) if how == "receive" else dist.all_reduce(poison(5))
    synchronize()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        pytest.param("with GIL", "its Python could not run", marks=slow),
        pytest.param("receive", "rank 0 waited in recv with tag 0, for rank 1", marks=exhaustive),
        pytest.param(
            "stream", "its device had not reached it", marks=[exhaustive, nvrtc.needs_compiler]
        ),
    ],
)
def test_a_hung_job_answers_a_request_and_then_sigterm(how, words, tmp_path, capsys):
    ranks = layout("ab", dump_dir=str(tmp_path))
    ranks = running_late(on_doubles(ranks, "cuda:0 cuda:1")) if how == "stream" else ranks
    with ThreadPoolExecutor() as pool:
        job = pool.submit(outcomes, hangs, ranks, tmp_path, how, limit=40)
        running = pids(tmp_path, 2)
        try:
            time.sleep(1.1)
            answered = doctor(tmp_path, capsys, "--request")
            assert not job.done() and not any(dump["terminated"] for dump in written(tmp_path))
        finally:
            for pid in running:
                os.kill(pid, signal.SIGTERM)
        assert job.result()[1] == [-signal.SIGTERM] * 2
    for status, report in (answered, doctor(tmp_path, capsys)):
        assert status == 1 and CULPRIT in report and words in report, report


def works_until_told(rank, folder):
    """The ranks take turns to be late, so a dump nearly always finds one of them waiting."""
    pending = dist.irecv(poison(1), 1 - rank, tag=9)
    ready(folder, rank)
    goes_on, step = poison(1), 0
    while goes_on.item():
        time.sleep(0.02 * ((step := step + 1) % 2 == rank))
        dist.all_reduce(goes_on.fill_(not (folder / "stop").exists()))
    dist.send(poison(1), 1 - rank, tag=9)
    pending.wait()
    return [thread.name for thread in threading.enumerate()].count("hetccl-dump")


@slow
def test_a_healthy_job_answers_each_new_request_and_is_not_accused(tmp_path, capsys, monkeypatch):
    (tmp_path / REQUEST_FILE).write_text("meant for an earlier job")
    with ThreadPoolExecutor() as pool:
        job = pool.submit(run, works_until_told, layout("ab", dump_dir=str(tmp_path)), tmp_path)
        try:
            pids(tmp_path, 2)
            time.sleep(0.7)
            assert not written(tmp_path)
            for _ in range(2):
                status, report = doctor(tmp_path, capsys, "--request")
                assert status == 0 and "dumps from 2 of 2 ranks" in report, report
        finally:
            (tmp_path / "stop").touch()
        assert job.result() == [1, 1]
    monkeypatch.setattr(request, "_WAIT_SECONDS", 0.1)
    assert doctor(tmp_path, capsys, "--request")[0] == 2
