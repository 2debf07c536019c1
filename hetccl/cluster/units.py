"""Parses and prints bandwidths, times, sizes and lists of ranks, in the forms that people type."""

from __future__ import annotations

import math
import re

MOST_RANKS = 1 << 20
_NUMBER = r"((?:\d{1,15}\.?\d{0,15}|\.\d{1,15})(?:e[-+]?\d{1,2})?)"
_SECONDS = {"n": 1e-9, "u": 1e-6, "\N{GREEK SMALL LETTER MU}": 1e-6, "m": 1e-3, "": 1.0}


def bandwidth(text: str) -> float:
    """Parses a bandwidth such as `400Gb/s`, `100GbE` or `50 GB/s` into bytes a second."""
    unit = r"([kmgt]?)(i?)(b|bits?|bytes?)\s*(/\s*s(?:ec)?|ps|e|)"
    match = re.fullmatch(rf"{_NUMBER}\s*{unit}", _single_spaced(text), re.I)
    if not match:
        raise _unreadable(text, "a bandwidth", "400Gb/s or 50GB/s")
    number, prefix, binary, what, per = match.groups()
    if what == "B" and per.isupper():
        raise ValueError(f"{text!r} may be bits or bytes; write Gb/s for bits, or GB/s for bytes")
    in_bytes = (what == "B" and per != "e") or what.lower().startswith("byte")
    scale: int = (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")
    return _positive(float(number) * scale / (1 if in_bytes else 8), text)


def latency(text: str) -> float:
    """Parses a time such as `2us` into seconds."""
    match = re.fullmatch(
        rf"{_NUMBER}\s*([{''.join(_SECONDS)}]?)s(?:ecs?)?", _single_spaced(text).casefold()
    )
    if not match:
        raise _unreadable(text, "a time", "2us or 0.5ms")
    return _positive(float(match[1]) * _SECONDS[match[2]], text)


def ranks(text: str) -> tuple[range, ...]:
    """Parses a list of ranks such as `0-7, 12` into sorted ranges."""
    spans = []
    bare = re.sub(r" ?(?:[-\N{EN DASH}]|\.\.) ?", "-", _single_spaced(text))
    for piece in bare.replace(",", " ").split():
        if not (match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", piece)):
            raise ValueError(f"{text!r} is not a list of ranks; write it like 0-7, 12")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"{piece} runs backwards; put the lower rank first")
        if last >= MOST_RANKS:
            raise ValueError(f"rank {last} is past the limit of {MOST_RANKS} ranks")
        spans.append(range(first, last + 1))
    if not spans:
        raise ValueError("the list has no ranks; name some, or leave the key out")
    return tuple(sorted(spans, key=lambda span: span.start))


def shape(text: str) -> tuple[int, ...]:
    """Parses the shape of a torus, such as `4x4x8`."""
    axes = re.split(r" ?[x\N{MULTIPLICATION SIGN}*,] ?", _single_spaced(text).lower())
    if len(axes) > 6 or not all(re.fullmatch(r"[1-9]\d{0,5}", axis) for axis in axes):
        raise ValueError(f"{text!r} is not a shape of up to six axes; write it like 4x4x8")
    return tuple(map(int, axes))


def spell_ranks(listed: list[int]) -> str:
    """Writes sorted ranks in the form that `ranks` parses."""
    spans: list[list[int]] = []
    for rank in listed:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)


def spell_bandwidth(speed: float) -> str:
    return _scaled(8 * speed, 1000, ("b/s", "kb/s", "Mb/s", "Gb/s", "Tb/s"))


def spell_time(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def spell_bytes(nbytes: float) -> str:
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    power = min(len(units) - 1, int(math.log(max(value, 1) * 1.0000001, step)))
    return f"{float(f'{value / step**power:.4g}'):g} {units[power]}"


def _single_spaced(text: str) -> str:
    """Collapses runs of spaces, which would make the patterns above take quadratic time."""
    return " ".join(text.split())


def _positive(value: float, text: str) -> float:
    if value <= 0:
        raise ValueError(f"{text!r} is zero; give more, or leave the key out")
    return value


def _unreadable(text: str, what: str, examples: str) -> ValueError:
    bare = re.fullmatch(rf"{_NUMBER}\s*[kmgt]?", _single_spaced(text), re.I)
    cause = "has no unit" if bare else f"is not {what}"
    return ValueError(f"{text!r} {cause}; write it like {examples}")
