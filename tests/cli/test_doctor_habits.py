"""The doctor's judgement of late ranks, slow links and clocks, on the dumps of simulated jobs."""

import json
import random

import pytest
from support import DATA
from support.scenarios.watching import doctor, set_clocks_apart, timeline_of

from hetccl.cli.main import main


def simulate(folder, ranks, steps, work, links=lambda rank: ()):
    """Writes the dumps of a job whose step is `work(rank, step)` seconds and an all-reduce."""
    calls, now = [[] for _ in range(ranks)], 1e6
    for step in range(steps):
        arrivals = [now + 1e6 * work(rank, step) for rank in range(ranks)]
        now = max(arrivals) + 2000
        for own, made in zip(calls, arrivals, strict=True):
            own.append({"number": step + 1, "call": "barrier()", "made": made, "ended": now})
    for rank, own in enumerate(calls):
        group = {"name": "g", "ranks": [*range(ranks)], "calls": own, "links": [*links(rank)]}
        group |= {"waiting_in": None, "transfers": [], "past_transfers": [], "failure": None}
        dump = {"format": "hetccl-dump", "version": 2, "job": "j", "time": 1e9, "clock": now}
        dump |= {"rank": rank, "host": f"h{rank}", "groups": [group]}
        (folder / f"hetccl-j-rank{rank}.json").write_text(json.dumps(dump))
    set_clocks_apart(folder)


@pytest.mark.parametrize(
    ("ranks", "steps", "extra", "named"),
    [
        (8, 60, lambda rank, step: 0, []),
        (8, 60, lambda rank, step: 0.15 * (rank == 5), [5]),
        (8, 60, lambda rank, step: 0.15 * (rank in (2, 5)), [2, 5]),
        (8, 60, lambda rank, step: 0.15 * (rank == 5 and step > 40), [5]),
        # One long pause, a rank that is early, and ranks that take turns are no habit.
        (8, 60, lambda rank, step: 30 * (rank == 0 and step == 9), []),
        (3, 60, lambda rank, step: 0.15 * (rank > 0), []),
        (2, 60, lambda rank, step: 0.15 * (step % 2 == rank), []),
        # A busy host, on which one rank's delays happen to be a little longer.
        (2, 200, lambda rank, step: (step % 8 == rank) * (0.09 + 0.06 * rank), []),
        (2, 200, lambda rank, step: 0.15 * (step % 8 == 0) if rank else 0.02 * (step % 2), []),
        # A delay that costs next to nothing.
        (2, 60, lambda rank, step: 100 + 0.15 * rank, []),
    ],
)
def test_only_a_habit_is_named(ranks, steps, extra, named, tmp_path, capsys):
    noise = random.Random(0)
    simulate(tmp_path, ranks, steps, lambda *at: noise.uniform(0.5, 0.505) + extra(*at))
    status, report = doctor(tmp_path, capsys)
    assert status == bool(named)
    assert [rank for rank in range(ranks) if f"rank {rank} on h" in report] == named


def test_jitter_accuses_nobody(tmp_path, capsys):
    for seed in range(24):
        (folder := tmp_path / str(seed)).mkdir()
        noise = random.Random(seed)
        simulate(folder, 2 + seed % 3 * 3, 12 + seed * 2, lambda *_, n=noise: n.expovariate(10))
    assert not [folder for folder in tmp_path.iterdir() if doctor(folder, capsys)[0]]


@pytest.mark.parametrize(
    ("latest", "intake", "is_slow"),
    [
        (1e8, 1.2e8, True),
        (9e8, 1.2e8, False),  # The receiver waits, but the sender has nothing to send.
        (1e8, 9e8, False),  # The sender waits, but the receiver does not take its messages.
        (0, 1.2e8, False),  # The sender has not measured enough.
    ],
)
def test_a_link_is_slow_only_if_both_ends_say_so(latest, intake, is_slow, tmp_path, capsys):
    def links(rank):
        rates = {"latest_rate": 1e9 if rank else latest, "intake_rate": intake if rank else 1e9}
        return [{"peer": 1 - rank, "name": "wide", "transport": "rdma", "best_rate": 1e9, **rates}]

    simulate(tmp_path, 2, 3, lambda *_: 1, links)
    line = "Slow link: rank 0 on h0 sends to rank 1 on h1 over rdma at no more than 800 Mb/s"
    status, report = doctor(tmp_path, capsys)
    assert status == (line in report) == is_slow


@pytest.mark.parametrize(
    ("step", "waited", "stream_is_behind", "status"),
    [(0.1, 0.5, False, 0), (0.1, 3, False, 1), (2, 3, False, 0), (0.1, 3, True, 0)],
)
def test_only_an_unusual_wait_is_a_stall(step, waited, stream_is_behind, status, tmp_path, capsys):
    simulate(tmp_path, 2, 10, lambda rank, number: step * (number % 2 == rank))
    dump = json.loads((path := tmp_path / "hetccl-j-rank0.json").read_text())
    (group,) = dump["groups"]
    group["calls"].append({"number": 11, "call": "barrier()", "made": dump["clock"]})
    group |= {"waiting_in": 11, "stream_is_behind": stream_is_behind}
    path.write_text(json.dumps(dump | {"clock": dump["clock"] + waited * 1e6}))
    assert doctor(tmp_path, capsys)[0] == status


@pytest.mark.parametrize(
    ("terminated", "words"), [({1}, "rank 1 got SIGTERM"), ({0, 1}, "No rank")]
)
def test_a_death_by_sigterm_is_blamed_unless_all_ranks_got_it(terminated, words, tmp_path, capsys):
    simulate(tmp_path, 2, 3, lambda *_: 1)
    for rank, path in enumerate(sorted(tmp_path.iterdir())):
        dump = json.loads(path.read_text()) | {"terminated": rank in terminated}
        if rank == 0:
            dump["groups"][0]["failure"] = {"error": "PeerError", "cause": "died", "ranks": [1]}
        path.write_text(json.dumps(dump))
    assert words in doctor(tmp_path, capsys)[1]


def test_the_timeline_aligns_clocks_that_drift_apart_over_hours(tmp_path, capsys):
    simulate(tmp_path, 3, 100, lambda rank, step: 100 + rank)
    doctor(tmp_path, capsys, "--timeline", tmp_path / "trace.json")
    slices = timeline_of(tmp_path / "trace.json")
    assert [len(own) for own in slices.values()] == [100] * 3
    for call in zip(*slices.values(), strict=True):
        starts = [each["ts"] - call[0]["ts"] for each in call]
        assert starts == pytest.approx([0, 1e6, 2e6], abs=1000)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--timeline", "trace.json"], "need DUMP_DIR"),
        (["--request"], "need DUMP_DIR"),
        (["nowhere", "--request"], "'nowhere' is not a folder"),
        ([DATA / "dumps", "--timeline", "nowhere/trace.json"], "a folder that exists"),
        ([DATA / "dumps/version-1", "--timeline", "trace.json"], "dumps of version 1 lack"),
    ],
)
def test_bad_flags_say_what_to_do(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", *map(str, arguments)]) == 2
    assert words in capsys.readouterr().err and not list(tmp_path.iterdir())
