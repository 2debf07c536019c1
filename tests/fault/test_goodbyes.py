"""The cost of many ranks leaving a group."""

import json
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hetccl.bootstrap.connection import MAX_MESSAGE_BYTES, encode
from hetccl.bootstrap.listener import Listener
from hetccl.fault import goodbyes, tree


def left(rank, calls=7, peers=1):
    sent = [[peer, rank + peer] for peer in range(peers)]
    return {"type": "left", "group": "g", "rank": rank, "sent": sent, "calls": calls, "last": []}


def in_any_order(notices):
    return sorted(json.dumps(notice, sort_keys=True) for notice in notices)


def test_packing_loses_nothing_and_keeps_an_exit_after_the_leaving():
    notices = [{"type": "exited", "rank": 3}, *(left(r, 7 + r % 2, 400) for r in range(400))]
    messages = list(goodbyes.pack(notices))
    unpacked = [notice for message in messages for notice in goodbyes.unpack(message)]
    assert in_any_order(unpacked) == in_any_order(notices) and unpacked[-1] == notices[0]
    assert len(messages) < 10 and all(len(encode(each)) < MAX_MESSAGE_BYTES for each in messages)


@pytest.mark.slow
def test_every_rank_hears_every_goodbye_in_far_fewer_messages_than_pairs(monkeypatch):
    size, sent, send = 64, [], tree._Neighbour.send
    # Long enough that a slow machine makes no more rounds than a quick one.
    monkeypatch.setattr(tree, "_GOODBYES_EVERY_SECONDS", 0.1)
    heard, trees = [[] for _ in range(size)], []
    with ExitStack() as held:
        listeners = [Listener("127.0.0.1", rank=rank) for rank in range(size)]
        for rank, listener in enumerate(listeners):
            observer = SimpleNamespace(on_notice=heard[rank].append, keep_house=lambda: None)
            trees.append(tree.Tree(listener.contact, listener, observer))
            trees[rank].start()
            listener.open(b"secret")
            held.callback(listener.close)
            held.callback(trees[rank].close)
            if rank:
                trees[rank].attach(listeners[tree.neighbours_of(rank, size)[0]].contact, 10)
        monkeypatch.setattr(tree._Neighbour, "send", lambda *given: sent.append(send(*given)))
        for rank in range(size):
            trees[rank].announce(left(rank))
        deadline = time.monotonic() + 20
        while min(map(len, heard)) < size and time.monotonic() < deadline:
            time.sleep(0.01)
        wanted = in_any_order(map(left, range(size)))
        assert all(in_any_order(each) == wanted for each in heard)
        assert len(sent) < size * (size - 1) / 4
