"""Prints the commands' lines and tables."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence


def say(*lines: str) -> None:
    """Prints each line at once, with spaces in place of control characters."""
    try:
        for line in lines:
            # Text from a file or a peer must not be able to send escape codes to the terminal.
            print("".join(each if each.isprintable() else " " for each in line), flush=True)
    except OSError as error:
        # Discard the unwritten text, or Python would retry it at exit and print another error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        error.filename = "standard output"
        raise


def columns(rows: Iterable[Sequence[object]], left: int = 1) -> list[str]:
    """Lays rows out as a table. The first `left` columns align left, and the others align right."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        return cell.ljust(widths[index]) if index < left else cell.rjust(widths[index])

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells]
