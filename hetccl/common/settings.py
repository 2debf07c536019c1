"""The HETCCL_* environment variables, read and checked when a job starts."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from .. import _core
from .constants import DEVICE_MEMORY, HOST_MEMORY
from .log import warn_once
from .text import escaped

_NAMES = (
    "DOMAIN", "DEVICE", "LIBRARY", "TRANSPORT", "REDUCE", "WIRE_DTYPE", "SOCKET_IFNAME",
    "REQUIRE_DIRECT", "DEBUG", "SECRET", "DEVICE_MEMORY", "HOST_MEMORY", "THREADS", "SOCKETS",
    "DUMP_DIR", "TOPOLOGY", "TRAFFIC_CLASSES",
)  # fmt: skip
_WIRE_DTYPES = {"none": "none", "bf16": "bf16", "bfloat16": "bf16"}
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}

T = TypeVar("T")


def parse_bytes(size: str) -> int:
    """Parses a size such as 4096, 256M, 1.5 GiB or 64kb. Units are binary, as in nccl-tests."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", size.strip().lower())
    if not match:
        raise ValueError(f"{size!r} is not a size; write it like 4096, 64K, 256M or 1G")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def parse_number(given: str, least: int, most: int) -> int:
    """Parses a decimal or hexadecimal integer from `least` to `most`."""
    match = re.fullmatch(r"[-+]?\d{1,9}|(0x[\da-f]{1,8})", given.lower())
    if not (match and least <= (value := int(given, 16 if match[1] else 10)) <= most):
        raise ValueError(f"{given!r} is not a whole number from {least} to {most}")
    return value


def parse_path(path: str | os.PathLike[str]) -> Path:
    """A path with its leading `~` or `~user` expanded."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError(
            f"{os.fspath(path)!r} begins with the home folder of an unknown user; write the path "
            "in full"
        ) from None


@dataclass(frozen=True)
class Settings:
    """One rank's checked settings. docs/reference.md says what each one means."""

    domain: str
    device: str
    library: str
    transport: str
    reduce: str
    wire_dtype: str
    require_direct: bool
    debug: bool
    secret: str
    device_memory: int
    host_memory: int
    threads: int  # 0, here and for sockets, means to choose from the number of cores
    sockets: int
    dump_folder: Path | None
    topology: str
    traffic_classes: bool

    @classmethod
    def from_environment(cls, transports: Mapping[str, Iterable[str]]) -> Settings:
        """Reads the settings.

        `transports` maps each installed transport to the settings it reads.
        """
        for complaint in unknown(transports):
            warn_once(complaint)
        return cls(
            domain=text("DOMAIN"),
            device=text("DEVICE").lower(),
            library=text("LIBRARY").lower() or "auto",
            transport=choice("TRANSPORT", ["auto", *transports]),
            reduce=choice("REDUCE", ["auto", "border", "local"]),
            wire_dtype=_WIRE_DTYPES[choice("WIRE_DTYPE", list(_WIRE_DTYPES))],
            require_direct=choice("REQUIRE_DIRECT", ["0", "1"]) == "1",
            debug=choice("DEBUG", ["warn", "info"]) == "info",
            secret=text("SECRET"),
            device_memory=parsed("DEVICE_MEMORY", parse_bytes, DEVICE_MEMORY),
            host_memory=parsed("HOST_MEMORY", parse_bytes, HOST_MEMORY),
            threads=number("THREADS", 1, 64, default=0),
            sockets=number("SOCKETS", 1, _core.MAX_SOCKETS, default=0),
            dump_folder=dump_folder(),
            topology=text("TOPOLOGY"),
            traffic_classes=choice("TRAFFIC_CLASSES", ["1", "0"]) == "1",
        )


def names(transports: Mapping[str, Iterable[str]]) -> list[str]:
    """The full names of all the settings, including those that `transports` read."""
    return [f"HETCCL_{name}" for own in (_NAMES, *transports.values()) for name in own]


def unknown(transports: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Yields a complaint for each HETCCL_* variable that nothing reads, which is likely a typo."""
    known = names(transports)
    for name in sorted(os.environ):
        if name.startswith("HETCCL_") and name not in known:
            near = difflib.get_close_matches(name, known, 1, 0.85)
            hint = f"; did you mean {near[0]}?" if near else ""
            yield f"{escaped(name)} is not a setting of this version, and has no effect{hint}"


def text(name: str) -> str:
    """The value of HETCCL_`name`, or "" if it is unset."""
    return os.environ.get(f"HETCCL_{name}", "").strip()


def parsed(name: str, parse: Callable[[str], T], default: T) -> T:
    """HETCCL_`name` as `parse` reads it, or `default` if it is unset. An error names it."""
    given = text(name)
    try:
        return parse(given) if given else default
    except ValueError as error:
        raise ValueError(f"HETCCL_{name}={error}") from None


def dump_folder() -> Path | None:
    return parsed("DUMP_DIR", lambda given: parse_path(given).absolute(), None)


def choice(name: str, choices: list[str]) -> str:
    """The value of HETCCL_`name`, which must be one of `choices`. The first is the default."""
    value = text(name).lower() or choices[0]
    if value not in choices:
        raise ValueError(f"HETCCL_{name}={text(name)!r} is not one of: {', '.join(choices)}")
    return value


def number(name: str, least: int, most: int, default: int) -> int:
    """The value of HETCCL_`name` as an integer from `least` to `most`."""
    return parsed(name, lambda given: parse_number(given, least, most), default)
