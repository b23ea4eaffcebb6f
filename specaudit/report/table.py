"""Columns of users' text, lined up."""

from collections.abc import Container, Iterable, Iterator, Sequence

from rich.cells import cell_len

from specaudit.report.layout import Layout
from specaudit.text import printable

_WIDEST = 48  # past which a cell pushes its row out, not the whole column


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], layout: Layout, right: Container[int] = ()
) -> Iterator[str]:
    """`right` has the numbers of the columns that line up on their right."""
    cells = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = column_widths(cells)
    for number, row in enumerate(cells):
        text = "  " + aligned(row, widths, right).rstrip()
        yield f"{text if number else layout.paint(text, 'bold')}\n"


def column_widths(rows: Iterable[Sequence[str]]) -> list[int]:
    return [min(max(map(_width, set(column))), _WIDEST) for column in zip(*rows, strict=True)]


def aligned(row: Sequence[str], widths: Sequence[int], right: Container[int] = ()) -> str:
    padded = []
    for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
        padding = " " * (width - _width(cell))
        padded.append(padding + cell if column in right else cell + padding)
    return "  ".join(padded)


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
