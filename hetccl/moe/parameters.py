"""Packs the structure that a low-latency kernel takes, from the values of its fields.

The fields are read from the kernels' source, so that their order is written down only once.
"""

from __future__ import annotations

import re
from array import array
from functools import cache

from torch import Tensor

from .kernels import source_of

Value = Tensor | int | None


def packed(structure: str, values: dict[str, Value]) -> bytes:
    """A tensor stands for its address. A field that is None or has no value is 0."""
    positions = _positions(structure)
    words = array("q", bytes(8 * len(positions)))
    for name, value in values.items():
        if value is not None:
            words[positions[name]] = value if isinstance(value, int) else value.data_ptr()
    return words.tobytes()


@cache
def _positions(structure: str) -> dict[str, int]:
    bodies = dict(re.findall(r"\nstruct (\w+) \{([^}]*)\};", source_of("low_latency").decode()))

    def fields_of(name: str) -> list[str]:
        """A field that is itself a structure stands for that one's fields."""
        fields: list[str] = []
        for declaration in bodies[name].split(";"):
            kind = re.match(r"\s*(\w+) \w+$", declaration)
            is_nested = kind and kind[1] in bodies
            names = re.findall(r"(\w+)(?:,|$)", declaration)
            fields += fields_of(kind[1]) if kind and is_nested else names
        return fields

    return {name: position for position, name in enumerate(fields_of(structure))}
