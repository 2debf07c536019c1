"""Loads a request's cached KV, and saves its new KV, on the prefill rank."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..bootstrap.connection import Message
from ..device.contract import Event
from ..errors import CallTimeoutError, HetcclError
from .arena import Lease
from .errors import CacheMiss, NoRoomError
from .layout import Ids
from .peer import Peer
from .reader import ReadJob
from .resources import Resources

# How many layers are copied to the device ahead of the layers that the caller has taken.
_PREFETCH_LAYERS = 2


class LoadTask:
    """One try at serving a request, with a fixed number of cached tokens and a fixed path.

    `hit` is the number of cached tokens, `keys` are the keys of the prompt's blocks, and `number`
    identifies the task in messages to `peer`, the decode rank. After a cache miss, the Request
    replaces its task with one that has a smaller `hit`.

    The caller's thread calls `start`, `take_layer`, `save` and `finish`. The connector's threads
    report progress through `on_message` and the `_on_*` callbacks.
    """

    def __init__(
        self,
        resources: Resources,
        peer: Peer | None,
        number: int,
        ids: Ids,
        keys: list[str],
        hit: int,
    ) -> None:
        self._resources, self.peer, self.number = resources, peer, number
        self._ids, self._keys, self.hit, self.path = ids, keys, hit, ""
        self._layers = resources.layout.layers
        self._changed = threading.Condition()
        self._lease: Lease | None = None
        # The caller's progress: how many layers it has taken, and how many tokens of each layer
        # have KV.
        self.taken, self.filled = 0, [hit] * self._layers
        # For each prefetched layer: its device tensor, and the event after which the tensor may be
        # written.
        self._targets: dict[int, tuple[Tensor, Event | None]] = {}
        self._arrived: set[int] = set()
        self._wanted = self._whole_layers = 0
        self._is_stored, self._is_received = False, peer is None
        self._error: Exception | None = None

    def start(self, path: str) -> None:
        """Agrees on the path with the decode rank, borrows host memory, and starts prefetching."""
        resources, peer = self._resources, self.peer
        if peer:
            queue = resources.reader.queued_tokens
            peer.post_message(
                "start", self.number, self._ids.tobytes(), hit=self.hit, path=path, queue=queue
            )
            self._await(lambda: bool(self.path), "to take a request", peer)
        self.path = self.path or "prefill"
        # The first token held in this rank's host memory. On the decode path, cached KV goes
        # straight to the device.
        self._first = self.hit if self.path == "decode" else 0
        self._lease = lease = resources.arena.lend(len(self._ids) - self._first)
        if self.hit and self.path == "prefill":
            keys = self._keys[: self.hit // resources.layout.block_tokens]
            self._read_job = ReadJob(keys, lease, self._copy_to_device, self.fail)
            resources.reader.add(self._read_job)
        self._request_layers()

    def take_layer(self) -> Tensor:
        """Waits for the next layer's cached KV, and returns it on the device."""
        layer = self.taken
        source = self.peer if self.path == "decode" else None
        self._await(
            lambda: layer in self._arrived or not self.hit, f"to give layer {layer}", source
        )
        self.taken += 1
        self._request_layers()
        return self._targets.pop(layer)[0]

    def save(self, layer: int, kv: Tensor) -> None:
        """Starts copying a layer's next new tokens to host memory."""
        copier, start = self._resources.copier, self.filled[layer] - self._first
        self.filled[layer] += len(kv)
        copied = partial(self._on_copied, layer, self.filled[layer] == len(self._ids))
        with self._changed:
            self._check()
            assert self._lease
            rows = self._lease.layers[layer][start : start + len(kv)]
            copier.copy(rows, kv, copier.record_event(), self._lease.held_until(copied))

    def finish(self, note: str) -> None:
        """Waits until the decode rank has received the new KV and the store has been written."""
        if peer := self.peer:
            peer.post_message("finish", self.number, note=note)
            self._await(lambda: self._is_received, "to receive a prompt's KV", peer)
        self._await(lambda: self._is_stored, "to take a prompt's KV", None)

    def lose_peer(self, error: Exception | None) -> None:
        """Fails the task with `error`, unless the decode rank already has the prompt's KV.

        A decode rank is free to exit once it has the KV.
        """
        self.fail(None if self._is_received else error)

    def on_message(self, message: Message) -> None:
        """Handles a message from the decode rank."""
        assert self.peer
        kind = message["type"]
        if kind == "layer":
            if not (entry := self._targets.get(message["layer"])):
                return self.peer.discard(message)
            return self.peer.receive_layer(
                message, *entry, partial(self._on_arrived, message["layer"])
            )
        with self._changed:
            if kind == "started":
                self.path = message["path"]
            elif kind == "received":
                self._is_received = True
            elif kind == "refused":
                self.fail(NoRoomError(message["cause"]))
            elif kind == "missed":
                self.fail(CacheMiss.after(message["tokens"], message["cause"]))
            self._changed.notify_all()

    def fail(self, error: Exception | None) -> None:
        """Keeps the first error, if `error` is one, and wakes the caller in either case."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._error = self._resources.health.local_error(HetcclError, "the request has ended")
            self._changed.notify_all()
            if self._lease:
                self._lease.close()
            if self.peer and not self._is_received and not self.peer.lost:
                self.peer.post_message("close", self.number)

    def _check(self) -> None:
        if self._error:
            # Raise a copy: many requests may share one error, and each raise adds to its traceback.
            raise copy.copy(self._error)

    def _await(self, is_done: Callable[[], bool], what: str, peer: Peer | None) -> None:
        """Waits for `is_done`, or raises. A timeout blames `peer`, or else the store."""
        resources = self._resources
        with self._changed:
            self._changed.wait_for(lambda: is_done() or self._error, resources.timeout)
            if is_done():
                return
            self._check()
        awaited = peer.info if peer else resources.block_folder.folder
        cause = f"it waited {resources.timeout:g} s for {awaited} {what}"
        raise resources.health.local_error(
            CallTimeoutError, cause, [peer.info.rank] if peer else []
        )

    def _request_layers(self) -> None:
        """Allocates device tensors for the next layers, and asks for their cached KV.

        This runs on the caller's thread, so that torch's allocator ties the tensors to the caller's
        stream.
        """
        resources, layout, stop = (
            self._resources,
            self._resources.layout,
            min(self.taken + _PREFETCH_LAYERS, self._layers),
        )
        if stop == self._wanted:
            return
        for layer in range(self._wanted, stop):
            kv = torch.empty(
                self.hit, *layout.shape, dtype=layout.dtype, device=resources.copier.device
            )
            self._targets[layer] = kv, resources.copier.record_event()
        self._wanted = stop
        if self.peer and self.path == "decode":
            self.peer.post_message("want", self.number, layers=stop)
        elif self.hit:
            resources.reader.want(self._read_job, stop)

    def _copy_to_device(self, layer: int) -> None:
        with self._changed:
            if self._lease and not self._lease.is_closed:
                target, event = self._targets[layer]
                arrived = self._lease.held_until(partial(self._on_arrived, layer))
                self._resources.copier.copy(
                    target, self._lease.layers[layer][: self.hit], event, arrived
                )

    def _on_arrived(self, layer: int, error: Exception | None) -> None:
        with self._changed:
            if not error:
                self._arrived.add(layer)
            self.fail(error)

    def _on_copied(self, layer: int, is_whole: bool, error: Exception | None) -> None:
        """Sends each complete layer to the decode rank, and stores the blocks after the last."""
        with self._changed:
            self.fail(error)
            lease = self._lease
            if error or not is_whole or not lease or lease.is_closed:
                return
            if self.peer and not self.peer.lost:
                self.peer.send_layer(
                    self.number, layer, lease.layers[layer], lease.held_until(self.lose_peer)
                )
            self._whole_layers += 1
            if self._whole_layers == self._layers:
                new = [rows[self.hit - self._first :] for rows in lease.layers]
                first = self.hit // self._resources.layout.block_tokens
                write = partial(self._resources.block_folder.write, self._keys, first, new)
                self._resources.writer.submit(write, lease.held_until(self._on_stored))

    def _on_stored(self, error: Exception | None) -> None:
        with self._changed:
            self._is_stored = not error
            self.fail(error)
