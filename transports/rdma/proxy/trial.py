"""Tests a port without a peer: that it opens, can reach device memory, and has a route."""

from __future__ import annotations

import ctypes
import os
import time
from contextlib import ExitStack, closing

from hetccl.device.memory import PAGE, HostMemory

from .messages import Message, VerbsError
from .verbs import Memory, Nic, QueuePair, explained
from .work import READ, WRITE, Request

_PATTERN_BYTES = 256
_SECONDS = 10.0
_requests = Request(WRITE), Request(READ)


def find_route(nic: Nic, port: Message) -> None:
    """Raises VerbsError unless the address of the port's peer resolves. It sends no RDMA packet."""
    with explained(f"find a route {port['path']}"), closing(QueuePair(nic, port)) as pair:
        pair.connect({**pair.address, "gid": port["peer_gid"]})


def try_out(nic: Nic, port: Message, device: Memory | None) -> None:
    """Raises VerbsError if the port cannot be used, or cannot write `device` and read it back.

    Registering the memory is not proof enough, since PCIe ACS or an IOMMU can still block the data.
    """
    page = HostMemory(PAGE)
    with ExitStack() as held, explained(f"use {nic.name}", PAGE):
        host = held.enter_context(closing(nic.register(Memory(page.address, PAGE))))
        region = device and held.enter_context(closing(nic.register(device, flushed=True)))
        pair = held.enter_context(closing(QueuePair(nic, port)))
        if not (device and region):
            return
        pair.connect(pair.address)
        pattern = os.urandom(_PATTERN_BYTES)
        ctypes.memmove(page.address, pattern, _PATTERN_BYTES)
        places = page.address, page.address + _PATTERN_BYTES
        for request, place in zip(_requests, places, strict=True):
            request.aim((host.lkey, place), (region.rkey, device.start), _PATTERN_BYTES)
            pair.post_send(request.whole)
            deadline = time.monotonic() + _SECONDS
            while not (done := nic.poll()) and time.monotonic() < deadline:
                time.sleep(0.001)
            if not done or done[0][1]:
                outcome = f"status {done[0][1]}" if done else "no answer"
                raise VerbsError(
                    f"a test write from {nic.name} got {outcome}; check ACS and the IOMMU"
                )
        if ctypes.string_at(places[1], _PATTERN_BYTES) != pattern:
            raise VerbsError(f"a test write from {nic.name} was lost; check ACS and the IOMMU")
