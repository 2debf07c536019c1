"""Callers who do not belong to the job."""

import ast
import os
import socket
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from support import CHECKOUT
from support.harness import layout, run
from support.scenarios import Suite
from support.scenarios.faults import raised_by

from hetccl.bootstrap.auth import key_of, prove
from hetccl.bootstrap.connection import Connection
from hetccl.bootstrap.listener import Listener
from hetccl.errors import PeerError


def connect(place, local):
    if not local:
        return socket.create_connection((place.address, place.port), timeout=10)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"\0{place.local_name}")
    connection.settimeout(10)
    return connection


def heard_until_dropped(connection):
    heard = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(999):
            heard += more
    return heard


def among_strangers(rank):
    me = dist.group.WORLD.communicator.peer_infos[rank]
    sayings = [bytes(64), b"\xff" * 99, b"GET / HTTP/1.1\r\n" * 9, os.urandom(50_000)]
    for local in (False, True):
        for saying in sayings:
            with connect(me, local) as stranger:
                with suppress(ConnectionError):
                    stranger.sendall(saying)
                assert len(heard_until_dropped(stranger)) <= 32, "no more than the challenge"
    threads = threading.active_count()
    with ExitStack() as silent:
        crowd = [silent.enter_context(connect(me, index % 2)) for index in range(300)]
        assert len(heard_until_dropped(crowd[0])) == 32
        assert threading.active_count() <= threads + 2, "the peer's own calls take threads"
        # Every link is made while the crowd is there.
        Suite().everything(99)
        Suite(dist.new_group()).all_reduce(99)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_garbage_and_a_silent_crowd_are_dropped_and_the_job_goes_on(transport):
    run(among_strangers, layout("ab", transport=transport))


@pytest.fixture
def listener():
    made = Listener("127.0.0.1")
    made.open(b"the job's secret")
    yield made
    made.close()


def key_for(place):
    return key_of(b"the job's secret", place.address, place.port, place.local_name)


def test_a_proof_that_is_meant_for_another_listener_is_refused(listener):
    other = SimpleNamespace(**{**vars(listener), "port": listener.port ^ 1})
    with Connection(connect(listener, False), 10) as relayed:
        raised_by(ConnectionError, "another secret", prove, relayed, key_for(other))


class Recording(socket.socket):
    said = b""

    def sendall(self, data, *flags):
        self.said += data
        super().sendall(data, *flags)


def test_an_overheard_proof_shows_no_secret_and_cannot_be_used_again(listener):
    with Connection(Recording(fileno=connect(listener, False).detach()), 10) as member:
        prove(member, key_for(listener))
    assert len(member.socket.said) == 64
    assert b"secret" not in member.socket.said
    with connect(listener, False) as stranger:
        stranger.sendall(member.socket.said)
        assert len(heard_until_dropped(stranger)) == 32


def test_a_huge_length_is_refused_even_from_a_member(listener):
    with Connection(connect(listener, False), 10) as member:
        prove(member, key_for(listener))
        member.socket.sendall(b"\xff\xff\xff\xff")
        raised_by(ConnectionError, "closed", member.receive)


def with_another_secret(launch):
    raised_by(PeerError, "rank 2 on .* cannot reach rank 0 .* HETCCL_SECRET", launch.init)


def test_a_rank_with_another_secret_is_named_on_every_rank():
    ranks = layout("aab", secret="one")
    ranks[2]["HETCCL_SECRET"] = "another"
    run(with_another_secret, ranks, init=False)


def test_the_source_neither_unpickles_nor_evaluates():
    root = CHECKOUT
    parts = [root / part for part in ("hetccl", "backends", "transports")]
    files = [file for part in parts for file in part.rglob("*.py")]
    forbidden = {"pickle", "marshal", "eval", "exec", "all_gather_object", "broadcast_object_list"}
    assert len(files) > 100
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            names = {getattr(node, field, None) for field in ("id", "attr", "name", "module")}
            assert not names & forbidden, f"{file}:{node.lineno}"
