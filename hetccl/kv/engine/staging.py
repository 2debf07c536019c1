"""The host memory through which KV passes to and from the store.

The store never touches the cache itself. So a transfer can end while its storage hangs.
"""

from __future__ import annotations

import base64
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ...device.memory import HostMemory, Place
from ...device.views import tensor_at
from ..layout import name_of
from ..storage import BlockStore
from .copiers import HostCopier
from .geometry import FORMATS, Geometry, Plane, Share
from .plans import Plan, Wire, aligned, pairs_of

# A chunk is as many stored blocks as fit in this, and at least one. While the store works on one
# chunk, the endpoint's thread can copy another.
CHUNK_BYTES, _BUFFERS = 32 << 20, 2


class StoredForm:
    """One worker's part of the stored blocks, as a wire of pieces `[heads, tokens, width]`.

    A store has no scales. It holds the true numbers, which mean the same to every server.
    """

    def __init__(self, store: BlockStore, cache: Geometry, shard: tuple[int, int]) -> None:
        """Raises ValueError if the store is not for such a cache."""
        self.store, self._cache, self.shard = store, cache, shard
        self.first_layer, self._shapes = min(cache.layers), []
        for number, share in cache.layers.items():
            stored = store.layers[number] if 0 <= number < len(store.layers) else None
            if not stored or stored[:2] != (share.heads, sum(p.width for p in share.planes)):
                raise ValueError(f"layer {number} has {share}, but the store has {stored}")
            _require_storable(number, share, stored[2])
            self._shapes.append((len(share.held), *stored[1:]))
        sizes = [heads * width * dtype.itemsize for heads, width, dtype in self._shapes]
        self.wire = Wire(store.block_tokens, [aligned(n * store.block_tokens) for n in sizes])
        self.chunk_cells = max(1, CHUNK_BYTES // self.wire.cell_bytes)

    def plans(self) -> tuple[Plan, Plan]:
        """The plans that gather the cache's blocks for the store, and that scatter them back."""
        cache, wire, layers = self._cache, self.wire, {}
        for (number, share), (heads, width, dtype), start in zip(
            cache.layers.items(), self._shapes, wire.starts, strict=True
        ):
            size, planes, scales = dtype.itemsize, [], (1.0,) * heads
            strides = wire.cell_bytes, wire.cell_tokens * width * size, width * size, size
            for plane in share.planes:
                planes.append(Plane(name_of(dtype), start, *strides, heads, plane.width, scales))
                start += plane.width * size
            layers[number] = share._replace(planes=tuple(planes))
        stored = replace(cache, layers=layers)
        return (
            Plan(pairs_of(cache, stored, cache.pieces), wire, cache.block_tokens, 0),
            Plan(pairs_of(stored, cache, cache.pieces), wire, 0, cache.block_tokens),
        )

    def caches(self, memory: HostMemory) -> list[Tensor]:
        """A buffer as the store takes it: one tensor for each layer, with a page for each cell."""
        wire, tokens, views = self.wire, self.wire.cell_tokens, []
        cells = tensor_at(Place(memory.address), memory.nbytes, torch.uint8).view(
            -1, wire.cell_bytes
        )
        for (heads, width, dtype), start in zip(self._shapes, wire.starts, strict=True):
            own = cells[:, start : start + heads * tokens * width * dtype.itemsize]
            views.append(own.view(dtype).unflatten(1, (heads, tokens, width)))
        return views


def _require_storable(number: int, share: Share, dtype: torch.dtype) -> None:
    dtypes = {name_of(dtype), *(plane.dtype for plane in share.planes)}
    if dtype.itemsize > 1 and dtypes <= set(FORMATS):
        return
    if len(dtypes) > 1:
        raise ValueError(
            f"layer {number} has {share}, which cannot be stored as {dtype}; give the store the "
            "cache's dtype, or a float of 16 or 32 bits"
        )
    # The true numbers may not fit in FP8, which is why the cache has scales.
    if scales := {scale for plane in share.planes for scale in plane.scales} - {1}:
        raise ValueError(
            f"layer {number} has the scale {min(scales):g}, which a store of {dtype} cannot keep; "
            "give the store torch.bfloat16, which holds scaled FP8 without loss"
        )


class Buffer:
    """Room for one chunk. `caches` are valid only while this object lives."""

    def __init__(self, form: StoredForm) -> None:
        self.memory = HostMemory(form.chunk_cells * form.wire.cell_bytes)
        self.place, self.caches = Place(self.memory.address), form.caches(self.memory)


class Staging:
    """A few buffers, each made and pinned when it is first needed."""

    def __init__(self, form: StoredForm, copier: HostCopier) -> None:
        self.form, self.copier, self._pinned = form, copier, ExitStack()
        self._free: list[Buffer] = []
        self._made = 0

    def take(self) -> Buffer | None:
        if not self._free and self._made < _BUFFERS:
            self._free.append(Buffer(self.form))
            self._pinned.enter_context(self.copier.pinned(self._free[-1].memory))
            self._made += 1
        return self._free.pop() if self._free else None

    def give(self, buffer: Buffer) -> None:
        """Takes a buffer back, once the copies that have been queued have completed."""
        self.copier.after(lambda: self._free.append(buffer))

    def close(self) -> None:
        self._pinned.close()
        self._free.clear()


def key_as_json(key: Any) -> Any:
    if isinstance(key, bytes | bytearray):
        return {"bytes": base64.b64encode(key).decode()}
    if isinstance(key, tuple | list):
        return list(map(key_as_json, key))
    if key is None or isinstance(key, str):
        return key
    if isinstance(key, Integral):
        return {"int": hex(int(key))}
    raise ValueError(f"a key holds a {type(key).__name__}")


def key_from_json(given: Any) -> Any:
    if isinstance(given, dict):
        return int(given["int"], 16) if "int" in given else base64.b64decode(given["bytes"])
    return list(map(key_from_json, given)) if isinstance(given, list) else given
