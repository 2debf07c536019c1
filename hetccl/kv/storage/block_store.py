"""A store of KV blocks under the caller's keys, which ranks load into their pages and save from."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from ...common.settings import parse_path
from ..layout import Tokens, chained_hashes, ids_of, name_of
from .block_io import os_error
from .folder import Folder, used_at
from .header import FORMAT
from .keys import Key, digests_of, encode
from .pages import Pages, Table, check_caches, checked_table
from .partfile import PartFile
from .parts import MOST_RANKS, Cover, LayerShape, Part, Parts


class BlockStore:
    """Saves and loads one model's KV in a folder, by keys that the caller gives.

    `layers` has a `(heads, width, dtype)` for each layer of the whole model. `model` is any text
    that identifies the model. `limit` bounds the size of all blocks in the folder. Threads may
    share one BlockStore.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: str,
        layers: Iterable[tuple[int, int, torch.dtype]],
        block_tokens: int = 64,
        limit: int | str | None = None,
    ) -> None:
        if not isinstance(model, str):
            raise ValueError(f"model={model!r} is not text")
        self.layers = tuple(_shape_of(layer) for layer in layers)
        self.block_tokens = _whole("block_tokens", block_tokens, 1)
        if not self.layers:
            raise ValueError("layers is empty; give a (heads, width, dtype) for each layer")
        shapes = [(*each[:2], name_of(each.dtype)) for each in self.layers]
        identity = json.dumps([FORMAT, 2, model, shapes, self.block_tokens])
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()
        self.folder = parse_path(folder).absolute()
        self._files = Folder(self.folder, limit)
        self._parts = Parts(self.layers, self.block_tokens)
        self._file_of = lru_cache(256)(partial(PartFile, self.fingerprint, self._parts))

    def keys_of(self, tokens: Tokens, salt: Key = None) -> list[bytes]:
        """Returns a key for each whole block: a hash of `salt` and all tokens up to its end."""
        first = hashlib.sha256(b"\0" + encode(salt)).digest()
        return list(chained_hashes(ids_of(tokens), self.block_tokens, first, b"\1"))

    def lookup(self, keys: Sequence[Key]) -> int:
        """Returns how many of the first keys have a whole block. Only `load` verifies blocks."""
        digests, whole = digests_of(self.fingerprint, keys), self._parts.whole
        return self._files.count_found(digests, lambda each: self._find(each, whole) is not None)

    def load(
        self,
        keys: Sequence[Key],
        caches: Sequence[Tensor],
        pages: Table | None = None,
        *,
        start: int = 0,
        first_layer: int = 0,
        shard: tuple[int, int] = (0, 1),
    ) -> int:
        """Reads this rank's KV into its pages. Returns how many of the first blocks are intact.

        The pages of the other blocks are left with undefined contents. `caches` has a tensor of
        `[pages, heads, page_tokens, width]` for each layer from `first_layer` on. The first block
        begins at token `start` of the block table `pages`. `shard` is the tensor-parallel rank and
        size.
        """
        digests, part = digests_of(self.fingerprint, keys), self._part(caches, first_layer, shard)
        if not digests:
            return 0
        target = self._pages(caches, pages, start, range(len(digests)), is_written=True)
        if target.is_direct:
            return self._load(digests, part, target)
        host = target.on_host(len(digests))
        count = self._load(digests, part, host)
        target.scatter(host, count)
        return count

    def save(
        self,
        keys: Sequence[Key],
        caches: Sequence[Tensor],
        pages: Table | None = None,
        *,
        start: int = 0,
        first_layer: int = 0,
        shard: tuple[int, int] = (0, 1),
        skip: int = 0,
    ) -> int:
        """Writes this rank's part of each block that lacks it. Returns how many it wrote.

        The first `skip` blocks are only marked as used. The other arguments are as for `load`.
        """
        digests, holder = digests_of(self.fingerprint, keys), self._part(caches, first_layer, shard)
        blocks, part = range(_whole("skip", skip, 0), len(digests)), self._parts.simplest(holder)
        source = self._pages(caches, pages, start, blocks, is_written=False) if blocks else None
        if not len(pieces := self._parts.saved(part)):
            return 0
        now, file = time.time_ns(), self._file_of(part)
        absent = [
            n for n, each in enumerate(digests) if not self._touch(each, part, used_at(now, n))
        ]
        names = {n: self._parts.name(digests[n], part) for n in absent if n in blocks}
        if source is None or not names:
            return 0
        rows = np.searchsorted(self._parts.held(holder), pieces)
        in_place = source.memory(rows) if source.is_direct else None

        def write(batch: Sequence[int], fds: Sequence[int]) -> None:
            chosen = [digests[index] for index in batch]
            if in_place:
                return file.write(fds, chosen, in_place, source.first_tokens(batch))
            host = source.gather(batch)
            file.write(fds, chosen, host.memory(rows), host.first_tokens(range(len(batch))))

        sizes = self._parts.piece_bytes
        block_bytes = -(-file.nbytes * int(sizes.sum()) // int(sizes[pieces].sum()))
        return self._files.save(names, now, file.nbytes, block_bytes, write)

    def stats(self) -> dict[str, int]:
        """Counts the bytes read and the blocks saved, evicted or found bad by this object."""
        return self._files.stats()

    def _load(self, digests: Sequence[str], part: Part, target: Pages) -> int:
        """Finds the files of one block, and expects the later blocks to have the same parts.

        That is nearly always so, and the core then reads them all without Python's help.
        """
        now, intact = time.time_ns(), len(digests)
        waiting: list[int] = [*range(intact)]
        while waiting:
            first = waiting[0]
            if (cover := self._find(digests[first], part)) is None:
                name = self._parts.name(digests[first], self._parts.whole)
                self._files.report(name, os_error(errno.ENOENT), first * self.block_tokens)
                return first
            unlike: set[int] = set()
            for stored, pieces in cover:
                names = [self._parts.name(digests[index], stored) for index in waiting]
                faults = self._file_of(stored).read(
                    [f"{self._files.path}/{name}" for name in names],
                    [digests[index] for index in waiting],
                    pieces,
                    target.memory(np.searchsorted(self._parts.held(part), pieces)),
                    target.first_tokens(waiting),
                    [used_at(now, index) for index in waiting],
                )
                nbytes = int(self._parts.piece_bytes[pieces].sum())
                self._files.count("bytes_read", faults.count(None) * nbytes)
                for index, name, fault in zip(waiting, names, faults, strict=True):
                    if isinstance(fault, FileNotFoundError) and index != first:
                        unlike.add(index)
                    elif fault:
                        self._files.report(name, fault, index * self.block_tokens)
                        intact = min(intact, index)
            waiting = sorted(index for index in unlike if index < intact)
        return intact

    def _find(self, digest: str, part: Part, only_saved: bool = False) -> Cover | None:
        """Returns the files of a block that hold the pieces of `part`, or None if any is absent."""
        if self._files.has(self._parts.name(digest, self._parts.whole)):
            return self._parts.cover(None, part, only_saved)
        try:
            files = os.listdir(f"{self._files.path}/{digest[:2]}/{digest}")
        except OSError:
            return None
        return self._parts.cover(frozenset(files), part, only_saved)

    def _touch(self, digest: str, part: Part, used_ns: int) -> bool:
        """Marks the files that hold what `part` saves as used. Returns whether they all exist."""
        if self._files.touch(self._parts.name(digest, part), used_ns):
            return True
        cover = self._find(digest, part, only_saved=True)
        return cover is not None and all(
            self._files.touch(self._parts.name(digest, stored), used_ns) for stored, _ in cover
        )

    def _part(self, caches: Sequence[Tensor], first_layer: int, shard: tuple[int, int]) -> Part:
        first = _whole("first_layer", first_layer, 0)
        if not 0 < len(caches) <= len(self.layers) - first:
            raise ValueError(
                f"{len(caches)} layers from layer {first} on were given; the model has "
                f"{len(self.layers)}"
            )
        is_pair = isinstance(shard, tuple | list) and len(shard) == 2
        if not is_pair or not 0 <= shard[0] < shard[1] <= MOST_RANKS:
            raise ValueError(f"shard={shard!r} is not a tensor-parallel (rank, size)")
        part = Part(first, first + len(caches), *(_whole("shard", each, 0) for each in shard))
        check_caches(caches, self.layers, part)
        return part

    def _pages(
        self,
        caches: Sequence[Tensor],
        pages: Table | None,
        start: int,
        blocks: range,
        is_written: bool,
    ) -> Pages:
        start, size = _whole("start", start, 0), self.block_tokens
        tokens = range(start + blocks.start * size, start + blocks.stop * size)
        return Pages([*caches], checked_table(pages, caches, tokens, is_written), start, size)


def _whole(name: str, given: object, least: int) -> int:
    if not isinstance(given, Integral) or int(given) < least:
        raise ValueError(f"{name}={given!r} is not a whole number of at least {least}")
    return int(given)


def _shape_of(layer: object) -> LayerShape:
    match layer:
        case (heads, width, torch.dtype() as dtype):
            return LayerShape(_whole("heads", heads, 1), _whole("width", width, 1), dtype)
    raise ValueError(f"the layer {layer!r} is not a (heads, width, dtype), with a dtype of torch's")
