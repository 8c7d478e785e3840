"""Plain-text output in which users' names cannot act as control codes."""

from collections.abc import Sequence


class Text(str):
    """A string that a notebook or prompt shows as it is, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def printable(text: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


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
