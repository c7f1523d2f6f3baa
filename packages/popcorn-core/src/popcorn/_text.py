"""Tables and quantities as plain text."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """One line. Control characters, which records from elsewhere could hold, become spaces."""
    line = str(text)
    return line if line.isprintable() else "".join(c if c.isprintable() else " " for c in line)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Left-aligned columns of `printable` cells."""
    cells = [[*map(printable, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    if ms < 1:
        return f"{ms * 1000:.1f} us"
    return f"{ms:.2f} ms" if ms < 1000 else f"{ms / 1000:.2f} s"


def size(count: float | None) -> str:
    return "-" if count is None else f"{count / 2**20:.1f} MiB"
