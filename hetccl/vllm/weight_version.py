"""The version of this worker's weights, which the KV connector puts in every key."""

from __future__ import annotations

import secrets

# The weights that the server started with.
FIRST = ""
current = FIRST


def change(version: str | None = None) -> str:
    """Sets the version, by default to one that no other process has."""
    global current
    current = version or secrets.token_hex(16)
    return current
