"""The safetensors header that begins a block's file in every format."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

FORMAT, NEWEST_VERSION, SUFFIX = "hetccl.kv", 2, ".safetensors"
LENGTH_BYTES = 8


class BadBlock(Exception):
    """A block's file cannot be used. `kind` is "torn", "corrupt", "foreign" or "newer"."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind


def open_block(path: str) -> int:
    # Without O_NONBLOCK, a named pipe in a block's place would stop this thread for ever.
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


@contextmanager
def parsing() -> Iterator[None]:
    """Turns whatever a damaged header makes its parser raise into BadBlock."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise BadBlock("corrupt", "has a damaged header") from None


def read_header(fd: int, most_bytes: int, **identity: str) -> tuple[dict[str, Any], int]:
    """Returns a file's header and the offset of its tensors, if its metadata has `identity`."""
    length = int.from_bytes(os.pread(fd, LENGTH_BYTES, 0), "little")
    text = os.pread(fd, min(length, most_bytes), LENGTH_BYTES)
    with parsing():
        header = json.loads(text)
        metadata = header.get("__metadata__", {})
        if metadata.get("format") == FORMAT and int(metadata["version"]) > NEWEST_VERSION:
            raise BadBlock("newer", f"has format {metadata['version']}; upgrade hetccl")
        if any(metadata.get(name) != text for name, text in {"format": FORMAT, **identity}.items()):
            raise BadBlock("foreign", "is not the block that its name says")
    return header, LENGTH_BYTES + length


def check_size(size: int, whole: int) -> None:
    if size != whole:
        raise BadBlock("torn", f"has {size} bytes, and not {whole}")
