"""The doctor on dumps that are damaged, outdated, of mixed versions, or oddly named."""

import copy
import json
import os
import random

import pytest
from support.scenarios.watching import doctor, timeline_of

from hetccl.cli.main import main


def dump_of(rank, calls=5, waiting=False, failure=None, name="g", **fields):
    """A dump of a job of four ranks, in which the rank has made so many barriers."""
    times = [{"made": 1e6 * n + rank, "ended": 1e6 * n + 500} for n in range(1, calls + 1)]
    made = [{"number": n, "call": "barrier()", **at} for n, at in enumerate(times, 1)]
    if waiting:
        del made[-1]["ended"]
    group = {"name": name, "ranks": [0, 1, 2, 3], "calls": made, "transfers": []}
    group["waiting_in"] = calls if waiting else None
    group["failure"] = failure and dict(zip(("error", "cause", "ranks"), failure, strict=True))
    heading = {"format": "hetccl-dump", "version": 2, "job": "j", "time": 1e9, "clock": 1e8}
    return {**heading, "rank": rank, "host": f"h{rank}", "groups": [group], **fields}


def write(folder, dumps):
    for index, dump in enumerate(dumps):
        (folder / f"hetccl-{index}.json").write_text(json.dumps(dump))


def test_every_rank_that_died_is_named(tmp_path, capsys):
    write(tmp_path, [dump_of(r, failure=("PeerError", f"{r + 2} died", [r + 2])) for r in (0, 1)])
    assert "Culprit: rank 2, rank 3\n" in doctor(tmp_path, capsys)[1]


def test_a_frozen_ranks_earlier_dump_is_not_taken_for_its_present_state(tmp_path, capsys):
    earlier = dump_of(3, calls=2)
    earlier["groups"][0]["transfers"] = [{"call": "recv", "peer": 0, "tag": 0}]
    timeout = "CallTimeoutError", "waited", [3]
    write(tmp_path, [*(dump_of(r, waiting=True, failure=timeout) for r in range(3)), earlier])
    assert "Culprit: rank 3 on h3\n  rank 3 on h3 has only an earl" in doctor(tmp_path, capsys)[1]


@pytest.mark.parametrize(("ending", "status"), [("KeyError()", 1), ("SystemExit(143)", 0)])
def test_a_later_sigterm_does_not_hide_a_ranks_own_failure(ending, status, tmp_path, capsys):
    failure = "PeerError", f"rank 1 ended with {ending}", [1]
    write(tmp_path, [dump_of(rank, failure=failure, terminated=True) for rank in range(4)])
    found, report = doctor(tmp_path, capsys)
    assert found == status == ("Culprit: rank 1 on h1\n" in report)


def test_dumps_without_times_are_pointed_out(tmp_path, capsys):
    old = dump_of(3, version=1)
    old["groups"][0]["calls"] = [{"number": n, "call": "barrier()"} for n in range(1, 6)]
    write(tmp_path, [*map(dump_of, range(3)), old])
    status, report = doctor(tmp_path, capsys, "--timeline", tmp_path / "trace.json")
    assert status == 0 and "The dumps of rank 3 are of version 1" in report
    assert list(timeline_of(tmp_path / "trace.json")) == [0, 1, 2]


def test_odd_names_stay_text(tmp_path, capsys):
    odd = '"\\\n\x1b[2J</script>\ud800'
    failure = "HetcclError", odd, [0]
    write(tmp_path, [dump_of(r, failure=failure, name=odd, host=odd, job=odd) for r in range(4)])
    os.mkfifo(tmp_path / "hetccl-pipe.json")
    status, report = doctor(tmp_path, capsys, "--timeline", tmp_path / "trace.json")
    assert status == 1 and all(line.isprintable() for line in report.split("\n"))
    assert "hetccl-pipe.json: it is not a regular file" in report
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(odd in event["args"].get("name", "") for event in events) == 8


def places(value):
    """Yields each container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("rounds", [20, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_no_wrong_value_in_a_dump_crashes_the_doctor(rounds, tmp_path, capsys):
    wrong = [None, 0, -1, 2, 99, 10**30, 1e308, -1e308, 1e-300, "", "x", [], [[]], {}, True]
    sound = [dump_of(rank, calls=4, waiting=rank < 2) for rank in range(4)]
    for dump in sound:
        peer = (dump["rank"] + 1) % 4
        transfer = {"call": "recv", "peer": peer, "tag": 0, "bytes": 8, "made": 5e6, "waited": 9}
        rates = {"best_rate": 1e9, "latest_rate": 1e8, "intake_rate": 1e8}
        links = [{"peer": r, "name": "l", "transport": "tcp", **rates} for r in range(4)]
        past = [{**transfer, "ended": 6e6}]
        dump["groups"][0] |= {"transfers": [transfer], "past_transfers": past, "links": links}
    for seed in range(rounds):
        chance, dumps = random.Random(seed), copy.deepcopy(sound)
        for _ in range(1 + seed % 6):
            container, key = chance.choice(list(places(chance.choice(dumps))))
            container[key] = copy.deepcopy(chance.choice(wrong))
        write(tmp_path, dumps)
        main(["doctor", str(tmp_path), "--timeline", str(tmp_path / "trace.json")])
        error = capsys.readouterr().err
        assert not error or "no call with times" in error or "with a dump in it" in error, seed
