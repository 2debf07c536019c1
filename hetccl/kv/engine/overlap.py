"""Refuses a cache in which two elements share memory, since a copy to one would spoil the other."""

from __future__ import annotations

from contextlib import suppress
from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np

from .geometry import Geometry, Plane

# The exact test can take exponential time. Any layout that an engine uses needs a few steps.
_MOST_STEPS = 10_000


def require_no_overlap(cache: Geometry) -> None:
    """Raises ValueError if a view overlaps itself or another."""
    planes = {
        f"the {kind} of layer {number}": plane
        for number, share in cache.layers.items()
        for kind, plane in zip(("keys", "values"), share.planes, strict=False)
    }
    for name, plane in planes.items():
        if _overlaps_itself(cache, plane):
            raise ValueError(f"{name} repeat their memory; give a view that is not expanded")
    if names := _first_overlap(cache, planes):
        raise ValueError(
            f"{' and '.join(names)} share memory; give each part of the cache only once, and give "
            "MLA no values"
        )


def _overlaps_itself(cache: Geometry, plane: Plane) -> bool:
    extent = plane.itemsize
    for stride, length in sorted(zip(plane.strides, cache.shape_of(plane), strict=True)):
        if length > 1 and stride < extent:
            return True
        extent += (length - 1) * stride
    return False


def _first_overlap(cache: Geometry, planes: dict[str, Plane]) -> tuple[str, str] | None:
    # These arrays may have a device's addresses, so nothing may read them.
    arrays = {name: _as_array(cache, plane) for name, plane in planes.items()}
    steps: Any = _MOST_STEPS
    for one, other in combinations(arrays, 2):
        with suppress(RuntimeError):
            if np.shares_memory(arrays[one], arrays[other], steps):
                return one, other
    return None


def _as_array(cache: Geometry, plane: Plane) -> Any:
    interface = {
        "version": 3,
        "data": (plane.address, True),
        "typestr": f"<u{plane.itemsize}",
        "shape": cache.shape_of(plane),
        "strides": plane.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
