"""Connectors whose ranks die, freeze, raise, fork or get a signal."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.harness import layout, outcomes, run
from support.scenarios import caches, eventually
from support.scenarios.caches import (
    accept_all,
    assert_idle,
    compute,
    connect,
    kv_of,
    prompt,
    serve,
    thread_names,
)  # fmt: skip

from hetccl import kv
from hetccl.c10d.gathering import gather_json
from hetccl.errors import CallTimeoutError, HetcclError, PeerError
from hetccl.kv.copier import Copier
from hetccl.kv.engine.copiers import HostCopier
from hetccl.kv.pair_line import PairLine


def loses_a_decode_rank(rank, folder, ending):
    tokens, patience = prompt(300), timedelta(seconds=60 if ending == signal.SIGKILL else 3)
    with connect(folder, decode=[1, 2], timeout=patience) as connector:
        if rank == 1:
            dist.send(torch.tensor(os.getpid()), 0)
            time.sleep(80)
        if rank == 2:
            return accept_all(connector)
        dist.recv(pid := torch.tensor(0), 1)
        serve(connector, tokens, decode=2)
        requests = [connector.start_load(tokens, decode=1, path=p) for p in ("decode", "prefill")]
        os.kill(int(pid), ending)
        for request in requests:
            with pytest.raises((PeerError, CallTimeoutError), match="rank 1") as raised:
                compute(request)
                request.wait_for_saves()
            assert raised.value.ranks == (1,)
        os.kill(int(pid), signal.SIGKILL) if ending != signal.SIGKILL else None
        with pytest.raises(HetcclError, match="rank 1"):
            connector.start_load(tokens, decode=1)
        assert serve(connector, tokens, decode=2, path="decode") == [296]
        assert_idle(connector)
        return connector.stats()["peers"]


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_a_dead_or_frozen_decode_rank_fails_only_its_own_requests(ending, tmp_path):
    results, codes = outcomes(loses_a_decode_rank, layout("abb"), tmp_path, ending)
    assert results == [[2], None, [300, 300]] and codes == [0, -signal.SIGKILL, 0]


def over_a_slow_link(rank, folder):
    """The one layer fills 35 slots or more, each of which takes a twentieth of the timeout."""
    store = kv.Store(folder, kv.Layout("m", 1, (1024,), torch.int8, 1 << 20))
    rows, scatter = torch.full((35, 1024), 7, dtype=torch.int8), HostCopier.scatter
    HostCopier.scatter = lambda *given: (time.sleep(0.1), scatter(*given))
    options = {"memory": "1M", "timeout": timedelta(seconds=2)}
    with kv.Connector(store, prefill=[0], decode=[1], **options) as connector:
        if rank:
            assert connector.accept(caches.PATIENCE).layers[0].equal(rows)
            return
        with connector.start_load(prompt(35), decode=1) as request:
            request.save_layer(0, rows)
            assert eventually(
                lambda: request._task._whole_layers and not connector._peers[1]._tasks
            )
            request.wait_for_saves()


@pytest.mark.slow
def test_a_layer_may_take_longer_than_the_timeout_while_it_moves(tmp_path):
    run(over_a_slow_link, layout("ab", transport="tcp", host_memory="64K"), tmp_path)


def loses_the_prefill_rank(rank, folder):
    connector = connect(folder)
    if rank == 0:
        serve(connector, prompt(50))
        compute(connector.start_load(prompt(300), decode=1))
        os.kill(os.getpid(), signal.SIGKILL)
    assert len(connector.accept().tokens) == 50
    with pytest.raises(PeerError, match="rank 0"):
        connector.accept()
    assert_idle(connector)
    return "raised"


def test_a_dead_prefill_rank_frees_the_decode_rank(tmp_path):
    assert outcomes(loses_the_prefill_rank, layout("ab"), tmp_path) == ([None, "raised"], [-9, 0])


def cannot_pin(rank, folder, failing):
    if rank == failing:
        Copier.__init__ = mock.Mock(side_effect=MemoryError)
    with pytest.raises(MemoryError if rank == failing else PeerError) as raised:
        connect(folder, timeout=timedelta(seconds=600))
    assert rank == failing or raised.value.ranks == (failing,)


@pytest.mark.slow
@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_exits_without_its_connector_fails_its_peers_constructor(failing, tmp_path):
    run(cannot_pin, layout("ab"), tmp_path, failing)


def crashes(rank, folder, news_is_late):
    if news_is_late and rank:
        # A fetch fails first, and its cause and the line's end then come together.
        listen = PairLine.listen
        PairLine.listen = lambda line, on_news: listen(
            line, lambda: threading.Timer(0.2, on_news).start()
        )
    with pytest.raises((KeyError, PeerError), match="a bug"), connect(folder) as connector:
        if not rank:
            compute(request := connector.start_load(prompt(300), decode=1))
            raise KeyError("a bug", request)
        connector.accept()
    dist.barrier()


@pytest.mark.parametrize("news_is_late", [False, True])
def test_a_prefill_ranks_exception_is_not_taken_for_the_end_of_the_work(tmp_path, news_is_late):
    run(crashes, layout("ab"), tmp_path, news_is_late)


def use_in_a_child(connector, request):
    signal.alarm(30)
    try:
        assert connector.stats()["requests"] == 1
        with pytest.raises(ValueError, match="a forked child cannot use"):
            request.wait_for_layer(0)
        request.cancel()
        os._exit(0)
    finally:
        os._exit(1)


def is_interrupted(rank, folder):
    """A signal handler or a fork could come in the midst of any write by the main thread."""
    send, writers = socket.socket.send, set()

    def noting_the_thread(*given):
        writers.add(threading.current_thread())
        return send(*given)

    with connect(folder) as connector:
        if rank:
            return accept_all(connector)
        with mock.patch.object(socket.socket, "send", noting_the_thread):
            serve(connector, prompt(100))
            serve(connector, prompt(100), path="decode")
            connector.start_load(prompt(100), decode=1).cancel()
        assert writers and threading.current_thread() not in writers
        with connector.start_load(prompt(7), decode=1) as request:
            # The connector's threads take these locks, so a child may inherit them held.
            resources = connector._resources
            locks = request._task._changed, resources.arena.changed, resources.reader._lock
            with ThreadPoolExecutor(1) as holder:
                for lock in locks:
                    holder.submit(lock.acquire).result()
                if not (child := os.fork()):
                    use_in_a_child(connector, request)
                for lock in locks:
                    holder.submit(lock.release).result()
            assert os.waitpid(child, 0)[1] == 0
            compute(request)
            request.wait_for_saves({"length": 7})


def test_neither_a_signal_handler_nor_a_forked_child_can_disturb_the_messages(tmp_path):
    assert run(is_interrupted, layout("ab"), tmp_path)[1] == [100, 100, 7]


def aborts_beside_a_frozen_rank(rank, folder):
    connector, pids = connect(folder, timeout=timedelta(seconds=600)), gather_json(os.getpid())
    if rank:
        time.sleep(80)
    serve(connector, prompt(300))
    request = connector.start_load(prompt(300), decode=1, path="prefill")
    os.kill(pids[1], signal.SIGSTOP)
    compute(request)
    time.sleep(0.2)
    dist.group.WORLD.abort()
    os.kill(pids[1], signal.SIGKILL)
    return "aborted"


def test_abort_does_not_wait_for_a_frozen_rank(tmp_path):
    assert outcomes(aborts_beside_a_frozen_rank, layout("ab"), tmp_path)[0] == ["aborted", None]


def closed_by_a_signal(rank, folder):
    connector, rows = connect(folder), kv_of(prompt(60))
    if rank:
        return accept_all(connector)
    request, copied = connector.start_load(prompt(60), decode=1), threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: connector.close())
    lose_peer = request._task.lose_peer
    # The engine's thread reports the first layer while the second's `save_layer` has the lock.
    request._task.lose_peer = lambda error: (copied.wait(), lose_peer(error))
    request.save_layer(0, rows[0])
    assert eventually(lambda: request._task._whole_layers)
    connector._resources.copier.record_event = lambda: (
        copied.set() or signal.raise_signal(signal.SIGUSR1)
    )
    request.save_layer(1, rows[1])
    assert eventually(lambda: "hetccl-kv" not in thread_names())


@pytest.mark.slow
def test_a_signal_handler_can_close_a_connector_that_it_has_interrupted(tmp_path):
    assert run(closed_by_a_signal, layout("ab"), tmp_path) == [None, []]
