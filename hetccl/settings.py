"""The HETCCL_* environment variables, read and checked when a job starts."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass

from . import _core
from .log import warn_once

_NAMES = [
    f"HETCCL_{name}"
    for name in (
        "DOMAIN", "DEVICE", "LIBRARY", "TRANSPORT", "REDUCE", "SOCKET_IFNAME", "REQUIRE_DIRECT",
        "DEBUG", "SECRET", "DEVICE_MEMORY", "HOST_MEMORY", "THREADS", "SOCKETS",
    )
]  # fmt: skip
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def parse_bytes(text: str) -> int:
    """A size such as 4096, 256M, 1.5 GiB or 64kb. Units are binary, as in nccl-tests."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmg])i?)?b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 4096, 64K, 256M or 1G")
    return int(float(match[1]) * _UNITS[match[2] or ""])


@dataclass(frozen=True)
class Settings:
    domain: str
    device: str
    library: str
    transport: str
    reduce: str
    interface: str
    require_direct: bool
    debug: bool
    secret: str
    device_memory: int
    host_memory: int
    threads: int  # 0: decided from the cores
    sockets: int

    @classmethod
    def from_environment(cls, transports: Collection[str]) -> Settings:
        for name in sorted(os.environ):
            if name.startswith("HETCCL_") and name not in _NAMES:
                near = difflib.get_close_matches(name, _NAMES, 1, 0.85)
                hint = f"; did you mean {near[0]}?" if near else ""
                warn_once(f"{name} is not a setting of this version, and has no effect{hint}")
        return cls(
            domain=_text("DOMAIN"),
            device=_text("DEVICE").lower(),
            library=_text("LIBRARY").lower() or "auto",
            transport=_choice("TRANSPORT", ["auto", *transports]),
            reduce=_choice("REDUCE", ["auto", "border", "local"]),
            interface=_text("SOCKET_IFNAME"),
            require_direct=_choice("REQUIRE_DIRECT", ["0", "1"]) == "1",
            debug=_choice("DEBUG", ["warn", "info"]) == "info",
            secret=_text("SECRET"),
            device_memory=_size("DEVICE_MEMORY", 512 << 20),
            host_memory=_size("HOST_MEMORY", 256 << 20),
            threads=_count("THREADS", 64),
            sockets=_count("SOCKETS", _core.MAX_SOCKETS),
        )


def _text(name: str) -> str:
    return os.environ.get(f"HETCCL_{name}", "").strip()


def _choice(name: str, choices: list[str]) -> str:
    """The first choice is the default."""
    value = _text(name).lower() or choices[0]
    if value not in choices:
        raise ValueError(f"HETCCL_{name}={_text(name)!r} is not one of: {', '.join(choices)}")
    return value


def _size(name: str, default: int) -> int:
    try:
        return parse_bytes(_text(name) or str(default))
    except ValueError as error:
        raise ValueError(f"HETCCL_{name}={error}") from None


def _count(name: str, most: int) -> int:
    text = _text(name)
    if text and not (text.isdecimal() and 1 <= int(text) <= most):
        raise ValueError(f"HETCCL_{name}={text!r} is not a whole number from 1 to {most}")
    return int(text) if text else 0
