"""The CPU time that the RDMA proxy spends on a message. It needs pyverbs and gcc, but no NIC.

The proxy's real loop polls a completion queue that this program fills, and fills in real pyverbs
work requests, but posting them does nothing. The time does not depend on a message's length.
"""

from __future__ import annotations

import ctypes
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock, patch

from hetccl.transports.rdma.client import import_loop, start_with_any_python
from hetccl.transports.rdma.proxy.messages import POINTER

from hetccl import _core
from hetccl.device.memory import PAGE, HostMemory

MESSAGE_BYTES = 4 << 20
ROUNDS, MESSAGES_A_ROUND = 41, 1024
_QUEUE = """
#include "verbs.h"
static Completion added[256];
static unsigned char first, end;
void add(int id, int immediate) { added[end++] = (Completion){id, .immediate = immediate}; }
static int take(CompletionQueue *queue, int most, Completion *taken) {
    int count = 0;
    while (count < most && first != end) taken[count++] = added[first++];
    return count;
}
CompletionQueue queue = {&(VerbsContext){.poll = take}};
"""


class Case(NamedTuple):
    """With one busy link, each completion has its own turn of the loop, which costs the most."""

    busy: int = 1
    idle: int = 0
    rails: int = 1
    flushes: bool = False


CASES = [
    Case(), Case(flushes=True), Case(rails=2), Case(rails=2, flushes=True),
    Case(idle=63), Case(busy=64), Case(busy=64, flushes=True),
]  # fmt: skip


def build_queue() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        headers = Path(__file__).resolve().parents[1] / "hetccl/csrc"
        command = ["gcc", "-O2", "-shared", "-fPIC", f"-I{headers}", "-xc", "-", "-o", "queue.so"]
        subprocess.run(command, input=_QUEUE, text=True, cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/queue.so")


class Bench:
    """A proxy loop with a fake NIC. The benchmark plays the rank and the peers."""

    def __init__(self, proxy: Any, queue: ctypes.CDLL, case: Case) -> None:
        self._rail = import_module("hetccl.transports.rdma.proxy.rail")
        self._credit = import_module("hetccl.transports.rdma.proxy.flow")._CREDIT
        self._allowed = _core.RING_SLOTS
        self._add, self._case, self._sockets = queue.add, case, socket.socketpair()
        self._loop = proxy.Loop(self._sockets[0])
        region = SimpleNamespace(lkey=1, rkey=2, close=int)
        nic = MagicMock(rails=0, register=lambda *_, **access: region)
        nic.name = "none"
        poll = partial(
            _core.completions_poll, ctypes.addressof(ctypes.c_int.in_dll(queue, "queue"))
        )
        self._loop._nics, self._loop._nic = [SimpleNamespace(poll=poll)], lambda *_: nic
        self._links = [self._open(number) for number in range(case.busy + case.idle)][: case.busy]
        # For each rail of a link, the first work request ID of that rail on every busy link.
        ids = list(self._loop._completions.owners)[: case.busy * case.rails]
        self._ids = [ids[rail :: case.rails] for rail in range(case.rails)]

    def _open(self, number: int) -> _core.Link:
        fd = os.memfd_create("page")
        os.ftruncate(fd, PAGE)
        page = HostMemory(PAGE, fd)
        _core.page_init(page.address)
        order = {
            "link": number, "side": True, "slot_bytes": MESSAGE_BYTES, "route": POINTER,
            "start": PAGE, "flushes": self._case.flushes, "rails": range(self._case.rails),
            "ports": [{"device": "none", "path": ""}] * self._case.rails, "no_detour": "",
            "barred": [], "export": None,
            "is_bulk": False, "is_last_try": True, "is_relaxed": True, "keeps_awake": True,
        }  # fmt: skip
        pair = SimpleNamespace(post_send=id, post_recv=id, address={}, connect=id)
        with patch.object(self._rail, "QueuePair", lambda *_: pair):
            self._loop._on_connect({**order, "addresses": self._loop._on_open(order, [fd])}, [])
        self._loop._on_start(order, [])
        os.close(fd)
        return _core.link_new(
            page.address, True, 0, 0, MESSAGE_BYTES, 1, False, False, False, -1, page
        )

    def round(self) -> list[float]:
        """The median microseconds to send a message, and to receive one."""
        pairs = [(0, 1), (2, 3)] * (MESSAGES_A_ROUND // 4 // self._case.busy)
        times = [(self.send_two(slots), self.receive_two(slots)) for slots in pairs]
        sides = zip(*times, strict=True)
        return [statistics.median(side) / 2000 / self._case.busy for side in sides]

    def send_two(self, slots: tuple[int, int]) -> int:
        """The nanoseconds to send two messages on each busy link, as slots come back in pairs."""
        spent = 0
        for slot in slots:
            for link in self._links:
                assert _core.link_room(link) is not None
                _core.link_publish(link, MESSAGE_BYTES, 0, 0, 0, 0)
            spent += self._turn() + self._complete(self._ids, self._rail.SENT + slot)
        self._allowed += 2
        credit = self._credit + self._allowed % self._credit
        return spent + self._complete(self._ids[:1], self._rail.RECEIVED, credit)

    def receive_two(self, slots: tuple[int, int]) -> int:
        spent = 0
        for slot in slots:
            immediate = self._case.rails * _core.RING_SLOTS + slot
            spent += self._complete(self._ids, self._rail.RECEIVED, immediate)
            spent += self._complete(self._ids, self._rail.FLUSHED) if self._case.flushes else 0
            for link in self._links:
                assert _core.link_peek(link)
                _core.link_release(link)
            spent += self._turn()
        return spent + self._complete(self._ids[:1], self._rail.CREDITED)

    def _complete(self, rails: Iterable[list[int]], kind: int, immediate: int = 0) -> int:
        spent = 0
        for ids in rails:
            # A NIC's queue is polled 32 completions at a time.
            for start in range(0, len(ids), 32):
                for first in ids[start : start + 32]:
                    self._add(first + kind, immediate)
                spent += self._turn()
        return spent

    def _turn(self) -> int:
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
    queue = build_queue()
    benches = [Bench(proxy, queue, case) for case in CASES]
    # The cases take turns, so that a noisy moment hits them alike.
    rounds = [[bench.round() for bench in benches] for _ in range(ROUNDS)]
    print("Microseconds a message: the median round, and the best and worst.")
    print(f"{'busy':>5} {'idle':>5} {'rails':>5} {'flush':>6} {'to send':>20} {'to receive':>20}")
    for case, own in zip(CASES, zip(*rounds, strict=True), strict=True):
        send, receive = (
            f"{statistics.median(side):.1f} ({min(side):.1f}-{max(side):.1f})"
            for side in zip(*own, strict=True)
        )
        flush = "yes" if case.flushes else "no"
        print(f"{case.busy:5} {case.idle:5} {case.rails:5} {flush:>6} {send:>20} {receive:>20}")


if __name__ == "__main__":
    main()
