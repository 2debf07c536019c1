"""Broadcasts a model's weights in buckets, so that packing, sending and loading overlap."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

# One bucket crosses the network while the other is packed or loaded.
_IN_FLIGHT = 2
# Each weight starts at a multiple of this, so that it can be viewed as any dtype.
_ALIGNMENT = 256

Named = tuple[str, torch.Tensor]


class Weight(NamedTuple):
    """What both ends must know of a weight. As a tuple it can be sent as JSON."""

    name: str
    dtype: str
    shape: Sequence[int]

    @classmethod
    def of(cls, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Weight:
        return cls(name, str(dtype).removeprefix("torch."), list(shape))

    @property
    def nbytes(self) -> int:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return math.prod(self.shape) * dtype.itemsize

    @property
    def room(self) -> int:
        return self.nbytes + -self.nbytes % _ALIGNMENT


def send(
    group: dist.ProcessGroup,
    device: torch.device,
    weights: Sequence[Weight],
    bucket_bytes: int,
    tensors: Iterator[Named],
) -> None:
    """Broadcasts `tensors`, which must be the `weights`, from the group's rank 0."""
    works: deque[dist.Work] = deque()
    for bucket in _divide(weights, bucket_bytes):
        if len(works) == _IN_FLIGHT:
            works.popleft().wait()
        packed, views = _allocate(bucket, device)
        for weight, (_, view) in zip(bucket, views, strict=True):
            name, tensor = next(tensors, (None, view))
            if name is None or Weight.of(name, tensor.dtype, tensor.shape) != weight:
                given = name and Weight.of(name, tensor.dtype, tensor.shape)
                raise ValueError(f"the source's metadata lists {weight}, but it yielded {given}")
            view.copy_(tensor.detach())
        works.append(_broadcast(group, packed))
    for name, _ in tensors:
        raise ValueError(f"the source yielded {name!r}, which its metadata does not list")
    for work in works:
        work.wait()


def receive(
    group: dist.ProcessGroup, device: torch.device, weights: Sequence[Weight], bucket_bytes: int
) -> Iterator[list[Named]]:
    """Yields each bucket's weights, while the next bucket arrives."""
    posted: deque[tuple[dist.Work, list[Named]]] = deque()

    def oldest() -> list[Named]:
        work, views = posted.popleft()
        work.wait()
        return views

    for bucket in _divide(weights, bucket_bytes):
        # Each bucket has memory of its own, since vLLM may keep a weight until its layer is whole.
        packed, views = _allocate(bucket, device)
        posted.append((_broadcast(group, packed), views))
        if len(posted) == _IN_FLIGHT:
            yield oldest()
    while posted:
        yield oldest()


def confirm(group: Any) -> None:
    """Raises if a broadcast has failed. A GPU goes on with undefined data until the next call."""
    group.barrier().wait()


def _divide(weights: Sequence[Weight], bucket_bytes: int) -> list[list[Weight]]:
    """Divides the weights into buckets, in order. A longer weight has a bucket to itself."""
    buckets: list[list[Weight]] = []
    free = -1
    for weight in weights:
        if weight.room > free:
            buckets.append([])
            free = bucket_bytes
        buckets[-1].append(weight)
        free -= weight.room
    return buckets


def _allocate(bucket: list[Weight], device: torch.device) -> tuple[torch.Tensor, list[Named]]:
    """A bucket's bytes, and a view of them for each weight."""
    rooms = [weight.room for weight in bucket]
    packed = torch.empty(sum(rooms), dtype=torch.uint8, device=device)
    return packed, [
        (weight.name, part[: weight.nbytes].view(getattr(torch, weight.dtype)).view(weight.shape))
        for weight, part in zip(bucket, packed.split(rooms), strict=True)
    ]


def _broadcast(group: Any, packed: torch.Tensor) -> dist.Work:
    work: dist.Work = group.broadcast(packed, 0)
    return work
