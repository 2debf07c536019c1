"""A prompt on its prefill rank. The calls are those of vLLM's connectors."""

from __future__ import annotations

import json
import operator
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
    """One thread at a time uses it, and any may cancel it.

    After a CacheMiss it has begun again from layer 0, with fewer tokens cached.
    """

    _has_ended = True

    def __init__(self, prefill_side: PrefillSide, ids: Ids, peer: Peer | None, path: str) -> None:
        self._side, self._layout, self._ids = prefill_side, prefill_side.resources.layout, ids
        self._peer, self._path, self._keys = peer, path, self._layout._keys(ids)
        self._task = self._begin(len(ids) - 1)
        self._has_ended = False

    @property
    def tokens(self) -> list[int]:
        return list(self._ids.tolist())

    @property
    def cached(self) -> int:
        """How many of the first tokens are loaded. The caller computes the rest."""
        return self._task.hit

    @property
    def path(self) -> str:
        """Which rank reads the store: "prefill" or "decode"."""
        return self._task.path

    def wait_for_layer(self, layer: int) -> Tensor:
        """The cached tokens' KV, on this rank's device. Layers are taken once each, in order."""
        task = self._current(layer)
        if layer != task.taken:
            raise ValueError(f"layer {layer} is out of turn; the next is {task.taken}")
        with self._ending_on_error():
            return task.take_layer()

    def save_layer(self, layer: int, kv: Tensor) -> None:
        """The KV of the layer's next new tokens, which must not change until `wait_for_saves`."""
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
        """Ends the request, once the store and the decode rank have its KV.

        `note` goes to that rank as JSON: the first token, say.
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
        """Frees all that it holds, on both ranks. It does nothing to a request that has ended."""
        self._has_ended = True
        self._side.end(self._task)

    def __enter__(self) -> Request:
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if not self._has_ended:
            # Not here, since the collector can run while this thread holds any lock.
            end = partial(self._side.end, self._task)
            self._side.resources.writer.submit(end, lambda error: None)

    def _begin(self, most: int) -> LoadTask:
        size = self._layout.block_tokens
        hit = self._side.resources.block_folder.count(self._keys[: most // size]) * size
        return self._side.begin(self._peer, self._ids, self._keys, hit, self._path)

    def _restart(self, miss: CacheMiss) -> None:
        self._side.end(self._task)
        self._task = self._begin(miss.tokens)
        if self._has_ended:
            self.cancel()

    def _current(self, layer: int) -> LoadTask:
        if self._has_ended:
            raise ValueError("the request has ended, or was cancelled; start another")
        if not 0 <= operator.index(layer) < self._layout.layers:
            raise ValueError(f"there is no layer {layer}; the layout has {self._layout.layers}")
        return self._task

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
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
