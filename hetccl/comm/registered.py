"""A group's registered memory: this rank's own segments, and those that it maps for its peers.

hetccl/planner/registered.py says what workers are. A rank asks the workers to map a segment when a
call first uses it, and they answer on their listeners' threads with the address that it got. So
the rank can tell each worker exactly where its tensors are, and the worker looks nothing up.

A group without workers may have NICs that use the memory in place; see hetccl/planner/in_place.py.
The rank then registers a segment with its own NICs when a call first uses it.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..backend import IpcBackend
from ..bootstrap.connection import Connection, Message
from ..bootstrap.listener import Listener
from ..bootstrap.peer_info import PeerInfo
from ..common.log import warn_once
from ..device.contract import Backend, DeviceBackend
from ..device.memory import HostMemory
from ..device.segments import Segment, Segments
from ..discovery.workers import find_registrar, lets_messages_land
from ..errors import HetcclError
from ..fault.health import Health
from ..link.contract import Transport
from ..link.link import LinkError

# How long a rank that is destroying the group waits for a worker to unmap its memory.
_UNMAP_SECONDS = 0.5


class RegisteredMemory:
    """One rank's part of a group's registered memory."""

    def __init__(
        self,
        name: str,
        peer_infos: Sequence[PeerInfo],
        rank: int,
        workers: Sequence[int],
        obstacle: str,
        backend: Backend,
        listener: Listener,
        health: Health,
    ) -> None:
        """If the group has no `workers`, `obstacle` says why."""
        self._name, self._peer_infos, self._rank = name, peer_infos, rank
        self._other_workers = [worker for worker in workers if worker != rank]
        self._obstacle, self._backend = obstacle, backend
        self._listener, self._health = listener, health
        self.is_in_use = False
        # Called when the user first registers memory.
        self.on_first_use: Callable[[], None] = lambda: None
        # For each of this rank's segments, by its address: where each worker sees it.
        self._seen_at: dict[int, dict[int, int]] = {}
        # For each of them: its first byte's name in the NICs' memory, or 0 if it has none.
        self._names: dict[int, int] = {}
        self._with_nics = ExitStack()
        self._mapped: defaultdict[int, ExitStack] = defaultdict(ExitStack)
        self._mapping, self._is_closed = threading.Lock(), False

    @cached_property
    def lets_messages_land(self) -> bool:
        return lets_messages_land(self._peer_infos)

    @cached_property
    def _registrar(self) -> Transport | None:
        return find_registrar(self._peer_infos, self._rank)

    @cached_property
    def _own(self) -> Segments | None:
        is_usable = not self._obstacle or self._registrar or self.lets_messages_land
        return self._backend.segments() if is_usable else None

    @property
    def is_supported(self) -> bool:
        return self._own is not None

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        self._require_open()
        if self._own is None:
            self._warn()
            return torch.empty(count, dtype=dtype, device=self._backend.device)
        self._begin()
        return self._own.allocate(count, dtype)

    def register(self, pool: Any) -> None:
        self._require_open()
        if self._own is None:
            return self._warn()
        self._own.register(pool)
        self._begin()

    def deregister(self, pool: Any) -> None:
        """Forgets a pool. None of this rank's calls may be in flight."""
        if self._own is not None:
            self._own.deregister(pool)
            self._take_from_nics()
            # Unmapping waits for the worker's streams, which may be waiting for this rank's next
            # call. So a thread waits for the workers, and keeps the pool's memory until then.
            waiting = self._start_unmapping(self._health.timeout), pool
            threading.Thread(target=_await_unmapping, args=waiting, daemon=True).start()

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """Whether any of the tensors is registered."""
        own = self._own
        return own is not None and any(own.find(tensor.data_ptr()) for tensor in tensors)

    def addresses(self, tensors: Sequence[Tensor]) -> list[int] | None:
        """For each rank, where it sees the first and the last of `tensors`, or else two zeros.

        Returns None unless all the tensors are registered.
        """
        assert self._own
        ends = [tensors[0].data_ptr(), tensors[-1].data_ptr()]
        segments = [segment for end in ends if (segment := self._own.find(end))]
        if len(segments) < len(ends):
            return None
        addresses = [0] * 2 * len(self._peer_infos)
        for side, (end, segment) in enumerate(zip(ends, segments, strict=True)):
            seen_at = self._seen_at.setdefault(segment.address, {})
            for worker in self._other_workers:
                if worker not in seen_at:
                    seen_at[worker] = self._have_mapped(worker, segment)
                addresses[2 * worker + side] = seen_at[worker] + end - segment.address
        return addresses

    def names(self, tensors: Sequence[Tensor]) -> list[int | None]:
        """Each tensor's name in the NICs' memory.

        It is None for a tensor that is not registered, and 0 for one that the NICs cannot reach.
        """
        assert self._own
        names: list[int | None] = []
        for address in (tensor.data_ptr() for tensor in tensors):
            if segment := self._own.find(address):
                if segment.address not in self._names:
                    self._names[segment.address] = self._give_to_nics(segment)
                first = self._names[segment.address]
            names.append(segment and first and first + address - segment.address)
        return names

    def answer(self, connection: Connection, hello: Message) -> None:
        """Maps a peer's segment or, if `hello` names none, unmaps all of that peer's.

        A request to unmap gets two replies: one at once, and one when the memory is unmapped.
        """
        connection.timeout, connection.check = self._health.timeout, self._health.check
        peer = hello["rank"]
        try:
            if isinstance(self._backend, DeviceBackend):
                self._backend.enter_thread()
            with self._mapping:
                if self._is_closed:
                    return
                if "nbytes" in hello:
                    address = self._map(connection, hello, self._mapped[peer])
                    return connection.send(address=address)
                held = self._mapped.pop(peer, ExitStack())
            with held:
                connection.send()
            connection.send()
        except (ConnectionError, TimeoutError):
            raise  # The dialer or the control tree reports these failures.
        except Exception as error:
            self._health.fail_on(
                error, f"mapping the registered memory of {self._peer_infos[peer]}"
            )

    def close(self) -> None:
        """Unmaps the peers' memory, and lets go of this rank's. No call may be in flight."""
        with self._mapping:
            self._is_closed = True
            while self._mapped:
                self._mapped.popitem()[1].close()
        if self.is_in_use and self._own is not None:
            self._take_from_nics()
            # The driver does not allow device memory to be freed while a peer maps it.
            if isinstance(self._backend, DeviceBackend):
                _await_unmapping(self._start_unmapping(_UNMAP_SECONDS))
            self._own.close()

    def _require_open(self) -> None:
        if self._is_closed or self._health.is_inherited:
            raise self._health.local_error(HetcclError, "the group has been destroyed, or forked")

    def _begin(self) -> None:
        if not self.is_in_use:
            self.is_in_use = True
            self.on_first_use()

    def _warn(self) -> None:
        warn_of_copies(self._health.me, self._obstacle)

    def _give_to_nics(self, segment: Segment) -> int:
        if not self._registrar:
            return 0
        me = self._health.me
        try:
            return self._registrar.register(self._backend, me, segment, self._with_nics)
        except LinkError as error:
            warn_of_copies(me, f"its NICs cannot use a segment of it: {error}")
            return 0

    def _take_from_nics(self) -> None:
        self._names.clear()
        self._with_nics.close()

    def _dial(self, worker: int, timeout: float, **request: Any) -> Connection:
        hello = {"to": "registered", "group": self._name, "rank": self._rank, **request}
        health = self._health
        return self._listener.dial(self._peer_infos[worker], True, timeout, health.check, **hello)

    def _have_mapped(self, worker: int, segment: Segment) -> int:
        """Has a worker map a segment, and returns the address at which the worker sees it."""
        health, peer_info = self._health, self._peer_infos[worker]
        request = {"nbytes": segment.nbytes, "handle": segment.handle.hex()}
        try:
            with self._dial(worker, health.timeout, **request) as connection:
                if not segment.handle:
                    connection.send_descriptor(segment.fd)
                return int(connection.receive()["address"])
        except OSError as error:
            if isinstance(error, TimeoutError):
                health.time_out(f"{peer_info} to map its registered memory")
            cause = f"{health.me} cannot reach {peer_info}: {error}"
            raise health.fail_unless_explained(cause, [peer_info.rank]) from None

    def _start_unmapping(self, timeout: float) -> list[Connection]:
        """Has the workers unmap all of this rank's segments. Each connection owes one reply."""
        connections = []
        for worker in self._other_workers if self._seen_at else ():
            # A worker that does not answer has destroyed the group, or has died.
            with suppress(OSError, HetcclError):
                connections.append(self._dial(worker, timeout))
                connections[-1].receive()
        self._seen_at.clear()
        return connections

    def _map(self, connection: Connection, hello: Message, held: ExitStack) -> int:
        backend, nbytes = self._backend, hello["nbytes"]
        if hello["handle"]:
            assert isinstance(backend, IpcBackend)
            opened = backend.opened(bytes.fromhex(hello["handle"]), nbytes)
            return held.enter_context(opened).data_ptr()
        fd = connection.receive_descriptor()
        try:
            memory = HostMemory(nbytes, fd)
        finally:
            os.close(fd)
        # The mapping lasts as long as this callback refers to it.
        held.callback(id, memory)
        if isinstance(backend, DeviceBackend):
            return held.enter_context(backend.pinned(memory))
        return memory.address


def warn_of_copies(me: PeerInfo, cause: str) -> None:
    warn_once(f"{me} copies registered memory as usual, since {cause}", topic="registered memory")


def _await_unmapping(connections: Sequence[Connection], kept_alive: object = None) -> None:
    for connection in connections:
        with suppress(OSError, HetcclError), connection:
            connection.receive()
