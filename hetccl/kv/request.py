"""The user's handle on a prompt at its prefill rank. Its methods mirror vLLM's KV connectors."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ..common.torch_internals import never_traced
from .errors import CacheMiss
from .layout import Ids
from .load_task import LoadTask
from .peer import Peer
from .prefill_side import PrefillSide

_MOST_NOTE_BYTES = 64 << 10


@never_traced
class Request:
    """Loads a prompt's cached KV layer by layer, and saves the KV that the model computes.

    Only one thread at a time may use a request, but any thread may cancel it. When a method raises
    CacheMiss, the request has already restarted from layer 0 with fewer tokens `cached`.
    """

    # The default keeps `__del__` from ending a request whose constructor raised.
    _has_ended = True

    def __init__(self, prefill_side: PrefillSide, ids: Ids, peer: Peer | None, path: str) -> None:
        self._side, self._layout, self._ids = prefill_side, prefill_side.resources.layout, ids
        self._peer, self._path, self._keys = peer, path, self._layout._keys(ids)
        self._pid, self._task = os.getpid(), self._begin(len(ids) - 1)
        self._has_ended = False

    @property
    def tokens(self) -> list[int]:
        return list(self._ids.tolist())

    @property
    def cached(self) -> int:
        """How many of the prompt's first tokens are loaded. The caller computes the rest."""
        return self._task.hit

    @property
    def path(self) -> str:
        """Which rank reads the store: "prefill" or "decode"."""
        return self._task.path

    def wait_for_layer(self, layer: int) -> Tensor:
        """Returns the cached tokens' KV on this rank's device. Take each layer once, in order."""
        task = self._current(layer)
        if layer != task.taken:
            raise ValueError(f"layer {layer} is out of turn; the next is {task.taken}")
        with self._ending_on_error():
            return task.take_layer()

    def save_layer(self, layer: int, kv: Tensor) -> None:
        """Saves the KV of a layer's next new tokens.

        Leave `kv` unchanged until `wait_for_saves` returns, since it is copied in the background.
        """
        task, device = self._current(layer), self._side.resources.copier.device
        self._layout._check(f"layer {layer}", kv)
        if kv.device != device and not kv.is_cpu:
            raise ValueError(f"layer {layer} is on {kv.device}, but this rank's device is {device}")
        if task.hit and layer >= task.taken:
            raise ValueError(f"layer {layer} has not been loaded; call wait_for_layer first")
        if not 0 < len(kv) <= (left := len(self._ids) - task.filled[layer]):
            raise ValueError(f"layer {layer} got {len(kv)} tokens, but has {left} left to save")
        with self._ending_on_error():
            task.save(operator.index(layer), kv.detach().contiguous())

    def wait_for_saves(self, note: Any = None) -> None:
        """Waits until the store and the decode rank have the prompt's KV, and ends the request.

        `note` is sent to the decode rank as JSON. It might hold the first generated token.
        """
        task, text = self._current(0), json.dumps(note)
        if len(text) > _MOST_NOTE_BYTES:
            raise ValueError(f"the note has {len(text)} bytes; the most is {_MOST_NOTE_BYTES}")
        if (least := min(task.filled)) < len(self._ids):
            raise ValueError(
                f"layer {task.filled.index(least)} lacks its last {len(self._ids) - least} "
                "tokens; save them, or cancel the request"
            )
        with self._ending_on_error():
            task.finish(text)
        self.cancel()

    def cancel(self) -> None:
        """Frees all that the request holds on both ranks. Does nothing if the request has ended."""
        self._has_ended = True
        # A forked child could find the connector's locks held, by threads that it does not have.
        if os.getpid() == self._pid:
            self._side.end(self._task)

    def __enter__(self) -> Request:
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if not self._has_ended and os.getpid() == self._pid:
            # End the task on another thread: the garbage collector can run `__del__` while this
            # thread holds any of the connector's locks.
            end = partial(self._side.end, self._task)
            self._side.resources.writer.submit(end, lambda error: None)

    def _begin(self, most: int) -> LoadTask:
        """Starts a task that loads the stored blocks among the first `most` tokens."""
        size = self._layout.block_tokens
        hit = self._side.resources.block_folder.count(self._keys[: most // size]) * size
        return self._side.begin(self._peer, self._ids, self._keys, hit, self._path)

    def _restart(self, miss: CacheMiss) -> None:
        self._side.end(self._task)
        self._task = self._begin(miss.tokens)
        if self._has_ended:
            self.cancel()

    def _current(self, layer: int) -> LoadTask:
        if os.getpid() != self._pid:
            raise ValueError("a forked child cannot use its parent's KV request")
        if self._has_ended:
            raise ValueError("the request has ended, or was cancelled; start another")
        if not 0 <= operator.index(layer) < self._layout.layers:
            raise ValueError(f"there is no layer {layer}; the layout has {self._layout.layers}")
        return self._task

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """Restarts the request after a CacheMiss, and cancels it after any other error."""
        try:
            try:
                yield
            except CacheMiss as miss:
                self._restart(miss)
                raise
        except CacheMiss:
            raise
        except BaseException:
            self.cancel()
            raise
