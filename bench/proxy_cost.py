"""The CPU time that the RDMA proxy spends on a 4 MiB chunk. It needs pyverbs, but no NIC.

The proxy's real loop fills in real pyverbs work requests, but the calls that would reach a NIC do
nothing. Each completion arrives in its own turn of the loop, which is the most costly case.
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
from hetccl.device.memory import PAGE, HostMemory

CHUNK_BYTES = 4 << 20
ROUNDS, CHUNKS_A_ROUND = 101, 2000


class Bench:
    """A proxy loop with one link and a fake NIC. The benchmark plays the rank and the peer."""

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
        # A dict's `pop` stands in for polling the NIC, because it costs almost nothing.
        self._polled: dict[int, tuple[int, list[Any]]] = {}
        region = SimpleNamespace(lkey=1, rkey=2, close=int)
        nic = MagicMock(rails=0, register=lambda *_, **access: region)
        nic.name = "none"
        self._loop._nics, self._loop._nic = [SimpleNamespace(poll=self._polled.pop)], lambda *_: nic
        order = {
            "link": 0, "side": True, "slot_bytes": CHUNK_BYTES, "route": POINTER, "start": PAGE,
            "flushes": flushes, "ports": [{"device": "none", "path": ""}] * rails,
            "rails": range(rails), "is_bulk": False, "is_last_try": True,
            "is_relaxed": True,
        }  # fmt: skip
        pair = SimpleNamespace(post_send=id, post_recv=id, address={}, connect=id)
        with patch.object(self._rail, "QueuePair", lambda *_: pair):
            self._loop._on_connect({**order, "addresses": self._loop._on_open(order, [fd])}, [])
        self._loop._on_start(order, [self._sockets[1].fileno()])
        self._ids, self._batch = list(self._loop._rails), proxy._BATCH
        self._credit = import_module("hetccl.transports.rdma.proxy.flow")._CREDIT + 2

    def round(self) -> list[float]:
        """The median microseconds to send a chunk, and to receive one."""
        pairs = [(0, 1), (2, 3)] * (CHUNKS_A_ROUND // 4)
        times = [(self.send_two(slots), self.receive_two(slots)) for slots in pairs]
        return [statistics.median(side) / 2000 for side in zip(*times, strict=True)]

    def send_two(self, slots: tuple[int, int]) -> int:
        """The nanoseconds to send two chunks: the shortest cycle, as slots come back in pairs."""
        spent = 0
        for slot in slots:
            assert _core.link_room(self._link) is not None
            _core.link_publish(self._link, CHUNK_BYTES, 0, 0, 0, 0)
            spent += self._turn() + self._on_each_rail(self._rail.SENT + slot)
        return spent + self._turn(self._ids[0] + self._rail.RECEIVED, self._credit)

    def receive_two(self, slots: tuple[int, int]) -> int:
        spent = 0
        for slot in slots:
            immediate = len(self._ids) * _core.RING_SLOTS + slot
            spent += self._on_each_rail(self._rail.RECEIVED, immediate)
            spent += self._on_each_rail(self._rail.FLUSHED) if self._flushes else 0
            assert _core.link_peek(self._link)
            _core.link_release(self._link)
            spent += self._turn()
        return spent + self._turn(self._ids[0] + self._rail.CREDITED)

    def _on_each_rail(self, kind: int, immediate: int = 0) -> int:
        return sum(self._turn(first + kind, immediate) for first in self._ids)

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
    cases = [(1, False), (1, True), (2, False), (2, True)]
    benches = [Bench(proxy, *case) for case in cases]
    # The cases take turns, so that a noisy moment hits them alike.
    rounds = [[bench.round() for bench in benches] for _ in range(ROUNDS)]
    print("Microseconds a chunk: the median round, and the best and worst.")
    print(f"{'rails':>5} {'flush':>6} {'to send':>20} {'to receive':>20}")
    for (rails, flushes), own in zip(cases, zip(*rounds, strict=True), strict=True):
        send, receive = (
            f"{statistics.median(side):.1f} ({min(side):.1f}-{max(side):.1f})"
            for side in zip(*own, strict=True)
        )
        print(f"{rails:5} {'yes' if flushes else 'no':>6} {send:>20} {receive:>20}")


if __name__ == "__main__":
    main()
