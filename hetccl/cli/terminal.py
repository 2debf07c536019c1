"""What the commands print."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence


def say(*lines: str) -> None:
    try:
        for line in lines:
            # Text from a file or a peer must not drive the terminal.
            print("".join(each if each.isprintable() else " " for each in line), flush=True)
    except OSError as error:
        # Python would try the unwritten text again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        error.filename = "standard output"
        raise


def columns(rows: Iterable[Sequence[object]], left: int = 1) -> list[str]:
    """The first `left` columns are aligned to the left, and the rest to the right."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        return cell.ljust(widths[index]) if index < left else cell.rjust(widths[index])

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells]
