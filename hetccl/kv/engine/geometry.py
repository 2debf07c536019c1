"""Where a worker's KV lies in its memory, and which part of another worker's it can take."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout import name_of

# The dtypes that can be converted to each other, in the order of `Format` in items.cu.
FORMATS = "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"
Scale = float | Sequence[float]
# Copies count a block's elements in 32 bits, and one process_vm_readv takes up to eight blocks.
_LARGEST_BLOCK_BYTES = 128 << 20


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer of a paged cache. `keys` and `values` are views `[blocks, heads, tokens, dim]`.

    The views may have any strides, but must not overlap. A layer of MLA has no `values`. `heads` is
    the number of KV heads in the whole model. A stored number, times its scale, is the true one.
    Each of the two `scales` is one number, or one for each of this worker's heads.
    """

    keys: Tensor
    values: Tensor | None = None
    heads: int | None = None
    scales: tuple[Scale, Scale] = (1.0, 1.0)


class Plane(NamedTuple):
    """The keys or the values of some heads of one layer. The four strides are in bytes."""

    dtype: str
    address: int
    block: int
    head: int
    token: int
    element: int
    heads: int
    width: int
    scales: tuple[float, ...]
    # The tensor that it is a part of, in the process that has that.
    tensor: Tensor | None = None

    @property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)

    @property
    def strides(self) -> tuple[int, int, int, int]:
        return self.block, self.head, self.token, self.element

    def narrow(self, first: int, count: int) -> Plane:
        address, scales = self.address + first * self.head, self.scales[first : first + count]
        return self._replace(address=address, heads=count, scales=scales)


class Share(NamedTuple):
    """A worker's part of one layer: the heads `held`, of the model's `heads`."""

    heads: int
    held: range
    planes: tuple[Plane, ...]

    def __str__(self) -> str:
        widths = " + ".join(f"{plane.width} {plane.dtype}" for plane in self.planes)
        return f"heads {self.held[0]} to {self.held[-1]} of {self.heads}, each of {widths}"


class Piece(NamedTuple):
    """Consecutive heads of one layer. Both are numbered as in the whole model."""

    layer: int
    first: int
    heads: int


Pieces = tuple[Piece, ...]


@dataclass(frozen=True, eq=False)
class Geometry:
    """One worker's cache. It is worker `worker` of the `workers` that its server has."""

    model: str
    worker: int
    workers: int
    blocks: int
    block_tokens: int
    layers: dict[int, Share]

    @classmethod
    def of(
        cls,
        layers: Sequence[Layer],
        model: str,
        shard: tuple[int, int],
        stage: tuple[int, int],
        first_layer: int,
    ) -> Geometry:
        """Describes the caller's tensors, or raises ValueError."""
        for name, (index, count) in {"shard": shard, "stage": stage}.items():
            if not 0 <= index < count:
                raise ValueError(f"{name}={index, count} is not a rank and a size that is larger")
        if not (layers and all(isinstance(each, Layer) for each in layers)):
            raise ValueError("an endpoint needs a list of one or more kv.Layer")
        if first_layer < 0 or (stage[0] and not first_layer):
            raise ValueError(
                f"first_layer={first_layer} is not the first layer of stage {stage[0]}"
            )
        if not isinstance(model, str):
            raise ValueError(f"model={model!r} is not text")
        shares = {
            number: _share_of(number, layer, layers[0].keys, *shard)
            for number, layer in enumerate(layers, first_layer)
        }
        blocks, _, tokens, _ = layers[0].keys.shape
        return cls(
            model, stage[0] * shard[1] + shard[0], stage[1] * shard[1], blocks, tokens, shares
        )

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> Geometry:
        layers = {
            number: Share(heads, range(*held), tuple(Plane(*each) for each in planes))
            for number, heads, held, planes in given["layers"]
        }
        return cls(**{**given, "layers": layers})

    def as_json(self) -> dict[str, Any]:
        layers = [
            [number, heads, [held.start, held.stop], [plane[:-1] for plane in planes]]
            for number, (heads, held, planes) in self.layers.items()
        ]
        return {**vars(self), "layers": layers}

    @property
    def pieces(self) -> Pieces:
        return tuple(
            Piece(n, share.held.start, len(share.held)) for n, share in self.layers.items()
        )

    @property
    def planes(self) -> list[Plane]:
        return [plane for share in self.layers.values() for plane in share.planes]

    def shape_of(self, plane: Plane) -> tuple[int, int, int, int]:
        return self.blocks, plane.heads, self.block_tokens, plane.width

    def planes_of(self, piece: Piece) -> list[Plane]:
        share = self.layers[piece.layer]
        if not share.held.start <= piece.first < piece.first + piece.heads <= share.held.stop:
            raise ValueError(f"{piece} is not within {share}")
        return [plane.narrow(piece.first - share.held.start, piece.heads) for plane in share.planes]

    def __str__(self) -> str:
        runs = groupby(self.layers, lambda number: str(self.layers[number]))
        listed = [(text, list(numbers)) for text, numbers in runs]
        layers = "; ".join(f"layers {run[0]} to {run[-1]} with {text}" for text, run in listed[:3])
        more = "; and more" * (len(listed) > 3)
        return f"{self.model!r} in blocks of {self.block_tokens} tokens ({layers}{more})"


def whole(name: str, given: Any) -> int:
    """One of the caller's numbers as an int, which a peer can be sent. Raises ValueError."""
    try:
        return operator.index(given)
    except TypeError:
        raise ValueError(f"{name} has {given!r}, which is not a whole number") from None


def disagreement(one: Geometry, other: Geometry) -> str | None:
    """Why KV cannot pass between two caches, or None if it can."""
    if one.model != other.model:
        return "they name different models"
    for number in sorted(one.layers.keys() & other.layers.keys()):
        mine, theirs = one.layers[number], other.layers[number]
        if len({(each.heads, *(p.width for p in each.planes)) for each in (mine, theirs)}) > 1:
            return f"layer {number} has {mine} at one end, and {theirs} at the other"
        for own, peers in zip(mine.planes, theirs.planes, strict=True):
            if own.dtype != peers.dtype and not {own.dtype, peers.dtype} <= set(FORMATS):
                return f"layer {number} cannot be converted between {own.dtype} and {peers.dtype}"
    return None


def choose_sources(me: Geometry, sources: Sequence[Geometry]) -> list[Pieces]:
    """The pieces that `me` takes from each source. Raises ValueError if a head is in none of them.

    Of the sources that have the same head, different workers choose different ones.
    """
    places = sorted((source.worker, source.workers) for source in sources)
    if len(set(places)) < len(places) or len({workers for _, workers in places}) > 1:
        raise ValueError(
            f"the sources say that they are the workers {places}, as (number, count); name only "
            "one server's, and give each its own shard and stage"
        )
    chosen: list[list[Piece]] = [[] for _ in sources]
    order = sorted(range(len(sources)), key=lambda index: sources[index].worker)

    def holders(number: int, head: int) -> Iterator[int]:
        for index in order:
            if (share := sources[index].layers.get(number)) and head in share.held:
                yield index

    for number, share in me.layers.items():
        for head in share.held:
            if not (able := list(holders(number, head))):
                raise ValueError(f"no source has head {head} of layer {number}")
            pieces = chosen[able[me.worker % len(able)]]
            if pieces and (last := pieces[-1])[:2] == (number, head - last.heads):
                pieces[-1] = last._replace(heads=last.heads + 1)
            else:
                pieces.append(Piece(number, head, 1))
    return list(map(tuple, chosen))


def _share_of(number: int, layer: Layer, first: Tensor, rank: int, size: int) -> Share:
    tensors = [layer.keys] if layer.values is None else [layer.keys, layer.values]
    for tensor in tensors:
        if not (isinstance(tensor, Tensor) and tensor.dim() == 4 and tensor.numel()):
            given = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"layer {number} has {given}; give views [blocks, heads, tokens, dim]")
        wanted = len(first), layer.keys.shape[1], first.shape[2]
        if (tensor.shape[:3], tensor.device) != (wanted, first.device):
            raise ValueError(
                f"layer {number} has {list(tensor.shape)} on {tensor.device}, but needs the "
                f"blocks, heads and tokens {list(wanted)} on {first.device}; all layers share a "
                "block table"
            )
        if tensor.itemsize > 8:
            raise ValueError(f"layer {number} is {tensor.dtype}; give elements of at most 8 bytes")
    if (nbytes := sum(each.nbytes // len(each) for each in tensors)) > _LARGEST_BLOCK_BYTES:
        raise ValueError(
            f"layer {number} has blocks of {nbytes} bytes, and the most is {_LARGEST_BLOCK_BYTES}; "
            "view its tokens as several blocks"
        )
    if not (isinstance(layer.scales, tuple | list) and len(layer.scales) == 2):
        raise ValueError(
            f"layer {number} has scales={layer.scales!r}; give a pair, for the keys and the values"
        )
    own = layer.keys.shape[1]
    heads = own * size if layer.heads is None else whole("heads", layer.heads)
    if heads < 1 or own != max(1, heads // size) or max(heads, size) % min(heads, size):
        raise ValueError(
            f"layer {number} has {own} heads, which is not one rank's share of heads={heads} among "
            f"{size} ranks; give the number of KV heads in the whole model"
        )
    planes = (_plane_of(number, *given) for given in zip(tensors, layer.scales, strict=False))
    return Share(heads, range(start := rank * heads // size, start + own), tuple(planes))


def _plane_of(number: int, tensor: Tensor, scale: Scale) -> Plane:
    _, heads, _, width = tensor.shape
    scales = tuple(torch.as_tensor(scale, dtype=torch.float32, device="cpu").flatten().tolist())
    scales *= heads if len(scales) == 1 else 1
    dtype = name_of(tensor.dtype)
    if len(scales) != heads or not all(0 < each < math.inf for each in scales):
        raise ValueError(
            f"layer {number} has the scale {scale!r}; give one positive number, or one for each of "
            f"its {heads} heads"
        )
    if dtype not in FORMATS and set(scales) != {1}:
        raise ValueError(f"layer {number} is {dtype} with a scale; view it as its own kind of FP8")
    block, head, token, element = (stride * tensor.itemsize for stride in tensor.stride())
    address = tensor.data_ptr()
    return Plane(dtype, address, block, head, token, element, heads, width, scales, tensor.detach())
