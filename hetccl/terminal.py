"""What the commands print."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def say(*lines: str) -> None:
    # Text from a file or a peer must not drive the terminal.
    for line in lines:
        print("".join(each if each.isprintable() else " " for each in line), flush=True)


def columns(rows: Iterable[Sequence[object]], left: int = 1) -> list[str]:
    """The first `left` columns are aligned to the left, and the rest to the right."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        return cell.ljust(widths[index]) if index < left else cell.rjust(widths[index])

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells]
