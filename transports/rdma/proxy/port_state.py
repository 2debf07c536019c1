"""Reads from sysfs what has become of a port since its link was made."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from .messages import Message


def is_active(port: Message) -> bool:
    return "ACTIVE" in _read(port, "state")


def as_it_is_now(port: Message) -> Message | None:
    """The port with its GID's present index, or None if it is down or has lost the GID.

    An interface that goes down loses its GIDs, and may get them back in another order.
    """
    if not is_active(port):
        return None
    if port["infiniband"]:
        return port
    with suppress(OSError):
        every = sorted(int(entry.name) for entry in Path(port["folder"], "gids").iterdir())
        for index in (port["gid_index"], *every):
            if _read(port, f"gids/{index}") != port["gid"]:
                continue
            if _read(port, f"gid_attrs/types/{index}") == port["gid_type"]:
                return {**port, "gid_index": index}
    return None


def _read(port: Message, name: str) -> str:
    try:
        return Path(port["folder"], name).read_text().strip()
    except OSError:
        return ""
