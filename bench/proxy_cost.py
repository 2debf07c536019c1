"""The RDMA proxy's own time for a 4 MiB chunk. It needs pyverbs, but no NIC.

The real loop fills in pyverbs' real work requests. The calls that would reach a NIC do nothing, and
each completion comes in a turn of its own, which is the dearest way for them to come.
"""

from __future__ import annotations

import os
import socket
import statistics
import time
from contextlib import closing
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

from hetccl.transports.rdma.client import import_loop, start_with_any_python
from hetccl.transports.rdma.proxy.messages import POINTER

from hetccl import _core
from hetccl.memory import PAGE, HostMemory

CHUNK_BYTES = 4 << 20
CHUNKS = 20_000


class Bench:
    def __init__(self, proxy: Any, rails: int, flushes: bool) -> None:
        self._rail = import_module("hetccl.transports.rdma.proxy.rail")
        self._completion, self._flushes = import_module("pyverbs.cq").WC, flushes
        fd = os.memfd_create("page")
        os.ftruncate(fd, PAGE)
        page = HostMemory(PAGE, fd)
        _core.page_init(page.address)
        self._link = _core.link_new(
            page.address, True, 0, 0, CHUNK_BYTES, 1, False, False, False, -1, False, page
        )
        self._sockets = socket.socketpair()
        self._loop = proxy.Loop(self._sockets[0])
        # A dict's `pop` is a poll that costs next to nothing.
        self._polled: dict[int, tuple[int, list[Any]]] = {}
        region = SimpleNamespace(lkey=1, rkey=2, close=int)
        nic = MagicMock(rails=0, register=lambda *_: region)
        nic.name = "none"
        self._loop._nics, self._loop._nic = [SimpleNamespace(poll=self._polled.pop)], lambda _: nic
        order = {
            "link": 0, "side": True, "slot_bytes": CHUNK_BYTES, "route": POINTER, "start": PAGE,
            "flushes": flushes, "ports": [{"device": "none", "path": ""}] * rails,
            "rails": range(rails),
        }  # fmt: skip
        pair = SimpleNamespace(post_send=id, post_recv=id, address={}, connect=id)
        with patch.object(self._rail, "QueuePair", lambda *_: pair):
            self._loop._on_connect({**order, "addresses": self._loop._on_open(order, [fd])}, [])
        self._loop._on_start(order, [self._sockets[1].fileno()])
        self._ids = [number << self._rail.RAIL_SHIFT for number in self._loop._rails]
        self._batch = proxy._BATCH

    def send(self, slot: int) -> int:
        rail, detail = self._rail, len(self._ids) * _core.RING_SLOTS + slot
        assert _core.link_room(self._link) is not None
        _core.link_publish(self._link, CHUNK_BYTES, 0, 0, 0, 0)
        spent = self._turn() + sum(self._turn(each | rail.SENT | detail) for each in self._ids)
        return spent + self._turn(self._ids[0] | rail.RECEIVED, rail.CREDIT | 1)

    def receive(self, slot: int) -> int:
        rail, detail = self._rail, len(self._ids) * _core.RING_SLOTS + slot
        spent = sum(self._turn(each | rail.RECEIVED, detail) for each in self._ids)
        if self._flushes:
            spent += sum(self._turn(each | rail.FLUSHED | detail) for each in self._ids)
        assert _core.link_peek(self._link)
        _core.link_release(self._link)
        return spent + self._turn() + self._turn(self._ids[0] | rail.CREDITED)

    def _turn(self, event: int | None = None, immediate: int = 0) -> int:
        completions = [] if event is None else [self._completion(event, imm_data=immediate)]
        self._polled[self._batch] = len(completions), completions
        step, clock = self._loop.step, time.perf_counter_ns
        start = clock()
        moved = step()
        spent = clock() - start
        assert moved
        return spent


def main() -> None:
    _, process = start_with_any_python(os.environ.get("HETCCL_IB_PYTHON", ""))
    with closing(process):
        proxy = import_loop(process.pyverbs)
    print(f"{'rails':>5} {'flush':>6} {'to send (us)':>13} {'to receive (us)':>16}")
    for rails, flushes in ((1, False), (1, True), (2, False), (2, True)):
        bench = Bench(proxy, rails, flushes)
        slots = [number % _core.RING_SLOTS for number in range(CHUNKS)]
        times = [(bench.send(slot), bench.receive(slot)) for slot in slots]
        send, receive = (statistics.median(side) / 1000 for side in zip(*times, strict=True))
        print(f"{rails:5} {'yes' if flushes else 'no':>6} {send:13.1f} {receive:16.1f}")


if __name__ == "__main__":
    main()
