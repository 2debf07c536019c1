"""Turns a caller's keys into the names of blocks."""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Sequence
from typing import TypeAlias

Key: TypeAlias = "bytes | str | int | Sequence[Key] | None"


def encode(key: object) -> bytes:
    """Returns bytes that no other key has, and that begin no other key's bytes."""
    if isinstance(key, bytes | bytearray):
        kind, body = b"b", bytes(key)
    elif isinstance(key, str):
        kind, body = b"s", key.encode("utf-8", "surrogatepass")
    elif isinstance(key, tuple | list):
        kind, body = b"t", b"".join(map(encode, key))
    elif isinstance(key, numbers.Integral):
        kind, body = b"i", b"%x" % int(key)
    elif key is None:
        kind, body = b"n", b""
    else:
        raise ValueError(
            f"a key holds a {type(key).__name__}; give bytes, text, a whole number, None, or a "
            "tuple of those"
        )
    return b"%b%d:%b" % (kind, len(body), body)


def digests_of(fingerprint: str, keys: Sequence[Key]) -> list[str]:
    """Returns the hash that names each key's block."""
    # A set has no order, and yet the order says which pages each block has.
    if isinstance(keys, str | bytes | bytearray | set | frozenset):
        raise ValueError(
            f"keys is one {type(keys).__name__}; give a list with a key for each block"
        )
    prefix = bytes.fromhex(fingerprint)
    return [hashlib.sha256(prefix + encode(key)).hexdigest() for key in keys]
