"""The router's view of its servers, and its placing of requests by DualPath's rules."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from ..common.log import log
from ..kv import scheduler
from .params import Description


def now() -> float:
    return asyncio.get_running_loop().time()


class NoServerError(Exception):
    """No decode server that a request could use is up."""


@dataclass(eq=False)
class Server:
    """A server, and the load that the router has given it. Loads are in tokens."""

    url: str
    # None while the server is down.
    description: Description | None = None
    # When its engine last gave a token, and whether it has answered with an error since a probe.
    heard_at: float = -math.inf
    is_suspect: bool = False
    tokens: int = 0
    requests: int = 0
    read_queue: int = 0
    # The calls that are waiting for the server, which are cancelled if it falls silent.
    calls: set[asyncio.Task[object]] = field(default_factory=set)

    def engine(self) -> scheduler.Engine:
        free = max(0, self.room - self.tokens)
        return scheduler.Engine(self.tokens, self.requests, self.read_queue, free)

    @property
    def room(self) -> int:
        return self.description.room if self.description else 0

    @property
    def has_store(self) -> bool:
        return bool(self.description and self.description.has_store)


class Fleet:
    """Gives requests to servers in their order of arrival, as the servers have room."""

    def __init__(
        self,
        prefill: Sequence[str],
        decode: Sequence[str],
        path: str,
        short_queue: int,
        most_tokens: int,
    ) -> None:
        self.prefill, self.decode = list(map(Server, prefill)), list(map(Server, decode))
        self._path, self._limits = path, {"short_queue": short_queue, "most_tokens": most_tokens}
        self._decode_queue, self._prefill_queue = asyncio.Lock(), asyncio.Lock()
        self._changed = asyncio.Event()

    def mark_up(self, server: Server, description: Description) -> None:
        if server.description != description:
            log.info("hetccl: %s is up", server.url)
        server.description, server.heard_at = description, now()
        self._announce()

    def mark_down(self, server: Server, why: str) -> None:
        if server.description:
            log.warning("hetccl: %s gets no requests until it answers again: %s", server.url, why)
        server.description = None
        self._announce()

    @asynccontextmanager
    async def decoder(self, length: int, failed: Sequence[Server]) -> AsyncIterator[Server]:
        """Holds room for `length` tokens on a decode server that is not among those `failed`."""
        async with self._decode_queue:
            while True:
                if not (up := _usable(self.decode, failed)):
                    raise NoServerError
                if length > max(server.room for server in up):
                    # A request that can never fit must not hold up those behind it. The server will
                    # refuse it, unless its length was overestimated.
                    length = 0
                if placed := scheduler.place_decode([length], [server.engine() for server in up]):
                    break
                await self._changed.wait()
        async with self._load(up[placed[0]], length) as server:
            yield server

    @asynccontextmanager
    async def prefiller(
        self, length: int, decoder: Server, failed: Sequence[Server]
    ) -> AsyncIterator[tuple[Server, Server] | None]:
        """Holds a prefill server, and the server that is to read the store. None if none is up."""
        placed: list[int] = []
        async with self._prefill_queue:
            while up := _usable(self.prefill, failed):
                engines = [server.engine() for server in up]
                if placed := scheduler.place_prefill([length], engines, **self._limits):
                    break
                await self._changed.wait()
        if not placed:
            yield None
            return
        async with self._load(up[placed[0]], length) as server:
            path = self._path
            if path == "auto":
                path = scheduler.choose_path(server.read_queue, decoder.read_queue)
            can_read = decoder.has_store and server.has_store
            reader = decoder if path == "decode" and can_read else server
            # The router cannot see how much is stored. In a long chat nearly all of a prompt is.
            reader.read_queue += length
            try:
                yield server, reader
            finally:
                reader.read_queue -= length

    @asynccontextmanager
    async def _load(self, server: Server, length: int) -> AsyncIterator[Server]:
        server.tokens += length
        server.requests += 1
        try:
            yield server
        finally:
            server.tokens -= length
            server.requests -= 1
            self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()


def _usable(servers: Sequence[Server], failed: Sequence[Server]) -> list[Server]:
    return [server for server in servers if server.description and server not in failed]
