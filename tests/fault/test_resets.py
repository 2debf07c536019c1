"""Connections that are reset, on loopback."""

import ctypes
import hashlib
import os
import random
import signal
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from support.harness import each_with, layout, on_doubles, run
from support.scenarios import Suite, meet, poison, resets, same, values
from support.scenarios.faults import raised_by, survivors_of

from hetccl.bootstrap import redial
from hetccl.bootstrap.auth import Dropped
from hetccl.bootstrap.connection import Connection
from hetccl.bootstrap.line import Line
from hetccl.bootstrap.listener import Listener
from hetccl.bootstrap.paths import connect, paths_between
from hetccl.errors import PeerError

TCP = {"transport": "tcp", "library": "builtin"}
JOBS = {
    "inline": layout("ab", **TCP),
    "stripes": layout("ab", sockets="3", **TCP),
    "devices": each_with(
        on_doubles(layout("ab", **TCP), "cuda:0 rocm:0"), {"HETCCL_HOST_MEMORY": "16M"}
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("domains", ["abc", "aabbc"])
def test_hundreds_of_resets(domains):
    ranks = layout(domains, sockets="2", **TCP)
    results = run(resets.calls_among_resets, ranks, 60, limit=600)
    assert len({tuple(digests) for digests, _ in results}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_no_call_fails_though_connections_are_reset_again_and_again(name):
    results = run(resets.calls_among_resets, JOBS[name], 8, (3, 300_001))
    assert len({tuple(digests) for digests, _ in results}) == 1


def killed_among_resets(rank):
    Suite().all_reduce(300_001)
    meet()
    resets.break_connections(resets.own_lines())
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return raised_by(PeerError, "rank 1 on .* died", dist.all_reduce, poison(300_001)).ranks


def test_a_death_just_after_a_reset_names_only_the_dead_rank():
    assert survivors_of(1, killed_among_resets, layout("abc", **TCP)) == [(1,), None, (1,)]


def receiver_leaves_before_it_can_acknowledge(rank):
    Suite().ring(50_000)
    meet()
    real = redial.connect

    def refuse(*_):
        raise TimeoutError

    redial.connect = refuse
    threading.Timer(0.7, setattr, (redial, "connect", real)).start()
    meet("no dials")
    if rank == 0:
        pumps = [each for each in resets.own_lines() if hasattr(each._carrier, "pump")]
        assert resets.break_connections([each for each in pumps if each._carrier.number == 1])
    meet("reset")
    if rank == 0:
        dist.send(values(0, 50_000), 1)
    else:
        dist.recv(got := poison(50_000), 0)
        same(got, values(0, 50_000))
    dist.destroy_process_group()


def test_a_rank_that_leaves_stays_until_its_acknowledgements_are_delivered():
    ranks = layout("ab", sockets="1", **TCP)
    run(receiver_leaves_before_it_can_acknowledge, ranks, timeout=10)


def killed_while_the_survivor_holds_the_gil(rank):
    tensor = poison(300_001)
    dist.all_reduce(tensor)
    meet()
    if rank == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    health = dist.group.WORLD.communicator.health
    dist.all_reduce(tensor, async_op=True)
    sys.setswitchinterval(100)
    ctypes.PyDLL(None).sleep(3)
    has_failed = health.failed
    sys.setswitchinterval(0.005)
    return has_failed


@pytest.mark.slow
def test_a_link_notices_a_death_without_the_gil():
    ranks = layout("ab", sockets="2", **TCP)
    assert survivors_of(1, killed_while_the_survivor_holds_the_gil, ranks) == [True, None]


@pytest.fixture
def pair():
    listeners = [Listener("127.0.0.1", rank=rank) for rank in range(2)]
    for listener in listeners:
        listener.open(b"secret")
    yield listeners
    for listener in listeners:
        listener.close()


def test_each_hello_and_message_arrives_once_and_in_order(pair):
    hellos = []

    def echo(connection, hello):
        hellos.append(hello["number"])
        while size := connection.receive()["size"]:
            connection.send(digest=hashlib.sha256(connection.read(size)).hexdigest())

    def lines():
        return [line for listener in pair for line in list(listener.mender._lines.values())]

    pair[1].handlers["echo"], chance, number = echo, random.Random(1), 0
    with resets.breaking_connections(1, 0.01, lines):
        while pair[0].repairs.counts["reconnects"] < 30:
            with pair[0].dial(pair[1].contact, False, 20, to="echo", number=number) as connection:
                sent = [chance.randbytes(chance.choice([1, 999, 500_000])) for _ in range(4)]
                for data in sent:
                    connection.send(size=len(data))
                    connection.write(data, lambda: False)
                digests = [connection.receive()["digest"] for _ in sent]
                assert digests == [hashlib.sha256(data).hexdigest() for data in sent]
                connection.send(size=0)
                raised_by(ConnectionError, "closed", connection.receive)
            number += 1
    assert hellos == list(range(number))
    deadline = time.monotonic() + 5
    while lines() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not lines()


def test_a_connection_is_resumed_only_with_the_secret_and_a_new_proposal(pair):
    heard, done = [], threading.Event()
    pair[1].handlers["once"] = lambda connection, _: (
        heard.append(connection.receive()),
        done.set(),
    )
    stranger = Listener("127.0.0.1")
    stranger.open(b"another secret")
    with pair[0].dial(pair[1].contact, False, 20, to="once") as connection:
        line = connection.line
        offer = {"to": "line", "token": line.token, "received": 0, "path": 0, "others": []}

        def propose(dialer, proposal):
            sock, path = connect(line.paths, 5, lambda: None)
            with Connection(sock, 5) as raw:
                dialer.mender.authenticate(raw, line.peer, path)
                raw.send(**offer, proposal=proposal, opening=None)
                return raw.receive()

        raised_by(Dropped, "secret", propose, stranger, line.proposal + 2)
        stranger.close()
        assert "received" not in propose(pair[0], line.proposal)
        late = {"token": line.token, "proposal": line.proposal, "opening": {"hello": {}}}
        pair[1].mender.call_back(late)
        assert not pair[1].mender._lines[line.token].wants_dial
        connection.send(word="still here")
        assert done.wait(5) and heard == [{"word": "still here"}]
    assert not any(count for each in pair for count in each.repairs.counts.values())


@pytest.mark.parametrize("error", [Dropped(), ConnectionRefusedError(), TimeoutError()])
def test_one_slow_failure_is_no_evidence_of_a_death(pair, monkeypatch, error):
    now, far = [100.0], replace(pair[1].contact, network="another host")
    monkeypatch.setattr(redial, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def fail_slowly(*_):
        now[0] += 5
        raise error

    monkeypatch.setattr(redial, "connect", fail_slowly)
    line = Line(pair[0].mender, "token", far, paths_between(pair[0].contact, far), True)
    line.broken_at, line.peer_hung_up = now[0], True
    attempts, verdicts = redial.Redial(pair[0].mender, far), []
    for _ in range(3):
        assert not attempts.attempt(line, lambda: None)
        verdicts.append(attempts.has_gone(line))
    assert verdicts == [False, False, True]
