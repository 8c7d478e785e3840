"""Plain-text output in which users' names cannot act as control codes."""

from collections.abc import Callable, Sequence

GAP = "…"


class Text(str):
    """A string that a notebook or prompt shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def printable(text: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def shortened(text: object, longest: int, *, keep_end: bool = False) -> str:
    text = printable(text)
    return text if len(text) <= longest else GAP + text[1 - longest :] if keep_end else text[: longest - 1] + GAP


def table(header: Sequence[str], rows: Sequence[Sequence[object]], align: str) -> str:
    """Lay out columns; `align` has a "<" or ">" for each."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        for row in cells
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def some(names: Sequence[object], most: int = 10) -> str:
    return ", ".join(map(repr, names[:most])) + (", ..." if len(names) > most else "")


def abridged(count: int, row: Callable[[int], Sequence[object]], keep: int | None = None) -> list[Sequence[object]]:
    """Rows of a table: all of a few, else the first, the last and number `keep`, with a mark in each gap."""
    shown = range(count) if count <= 12 else sorted({0, 1, 2, keep or 0, *range(count - 6, count)})
    rows: list[Sequence[object]] = []
    for before, number in zip([-1, *shown], shown, strict=False):
        cells = row(number)
        rows += [[GAP, *[""] * (len(cells) - 1)], cells] if number > before + 1 else [cells]
    return rows
