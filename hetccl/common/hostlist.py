"""Expands lists of names as Slurm writes them, such as `amd-1,nv[09-10,12],rack[1-2]n[1-4]`."""

from __future__ import annotations

import itertools
import math
import re

_RANGES = r"\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*\]"
_NAME = rf"(?:[\w.:*?-]|{_RANGES})+"
_LONGEST = 255  # the limit on a host's name in DNS


def expand(text: str, most: int) -> list[str]:
    """All the names in a list. Raises ValueError if it is malformed, or has more than `most`."""
    bare = re.sub(r"\s*([,\[-])\s*", r"\1", " ".join(text.split())).replace(" ]", "]").rstrip(",")
    if not re.fullmatch(f"{_NAME}(?:[ ,]{_NAME})*", bare):
        raise ValueError(f"{text!r} is not a list of names; write it like gpu1, gpu[02-08]")
    names: list[str] = []
    for name in re.findall(_NAME, bare):
        pieces = re.split(f"({_RANGES})", name)
        spans = [[_span(each) for each in piece[1:-1].split(",")] for piece in pieces[1::2]]
        if sum(map(len, pieces[::2])) + len(spans) > _LONGEST:
            raise ValueError(f"{name!r} is longer than {_LONGEST} characters; shorten it")
        if len(names) + math.prod(sum(len(span) for span, _ in own) for own in spans) > most:
            raise ValueError(f"{text!r} makes more than {most} names")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [[str(n).zfill(w) for span, w in own for n in span] for own in spans]
        names += map("".join, itertools.product(*choices))
    return names


def _span(text: str) -> tuple[range, int]:
    """The numbers in a range such as `09-12`, and the width to which they are padded with zeros."""
    ends = text.split("-")
    if int(ends[0]) > int(ends[-1]):
        raise ValueError(f"[{text}] runs backwards; put the lower number first")
    return range(int(ends[0]), int(ends[-1]) + 1), len(ends[0])
