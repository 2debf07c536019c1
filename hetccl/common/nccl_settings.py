"""The site's settings for NCCL, which are the defaults for hetccl's settings of the same names."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from .log import warn_once

SITE_FILE = Path("/etc/nccl.conf")

T = TypeVar("T")


def text(name: str) -> str:
    """The value of NCCL_`name` that NCCL would find, or "" if it is unset.

    The environment comes first, then the user's file, and then the site's.
    """
    key = f"NCCL_{name}"
    if key in os.environ:
        return os.environ[key].strip()
    users = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (Path(users), SITE_FILE):
        with suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                if line.startswith(f"{key}="):
                    return line.partition("=")[2].strip()
    return ""


def default(name: str, parse: Callable[[str], T], otherwise: T) -> T:
    """NCCL_`name` as `parse` reads it, or `otherwise` if it is unset or `parse` refuses it.

    A refused value is only a warning, since it was written for NCCL and may be right there.
    """
    given = text(name)
    try:
        return parse(given) if given else otherwise
    except ValueError as error:
        warn_once(f"NCCL_{name}={error}, so hetccl ignores it; set HETCCL_{name} to choose a value")
        return otherwise


def matches(listed: str, name: str, port: int) -> bool:
    """Whether a list of NICs, in NCCL's form, selects a NIC's port.

    The list has prefixes of names, or whole names after "=". A leading "^" inverts it. An entry
    may go on with ":port", and then with NCCL's rail and plane, which have no effect here.
    """
    plain = listed.removeprefix("^").lstrip()
    entries = [entry.strip() for entry in plain.removeprefix("=").split(",") if entry.strip()]
    named = False
    for entry in entries:
        match = re.fullmatch(r"([\w.-]+)(?::(\d{0,3})(?::\d{0,3}){0,2})?", entry)
        if not match:
            raise ValueError(
                f"{listed!r} is not a list of NICs; write it like mlx5, =mlx5_0:1,mlx5_1:1 or "
                "^mlx5_2"
            )
        same = name == match[1] if plain.startswith("=") else name.startswith(match[1])
        named |= same and int(match[2] or port) == port
    return not entries or named != listed.startswith("^")
