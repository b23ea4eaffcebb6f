"""Text for a terminal or a log: colour, wrapping and columns."""

import textwrap
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from specaudit.text import printable

STYLES = {
    "harm": "bold red",
    "hazard": "bold yellow",
    "pass": "bold green",
    "fail": "bold red",
    "error": "bold magenta",
    "stale": "yellow",
    "expired": "yellow",
}
_WIDEST = 48  # past which a cell pushes its row out, not the whole column


class Layout(NamedTuple):
    """What the destination can show."""

    color: bool = False
    width: int | None = None  # of a terminal; anything else gets whole lines

    def paint(self, text: str, style: str) -> str:
        """Text that is already printable, in one of rich's styles."""
        if not self.color:
            return text
        from rich.style import Style

        return Style.parse(style).render(text)

    def labelled(self, label: str, text: str, style: str = "bold", indent: int = 0) -> str:
        """A `label: text` line, made printable and wrapped to the terminal."""
        head, body = " " * indent + printable(label), printable(text)
        if self.width is not None:
            lines = textwrap.wrap(
                f"{head}: {body}",
                max(self.width, len(head) + 20),
                subsequent_indent=" " * (indent + 2),
                break_long_words=False,
                break_on_hyphens=False,
            )
            body = "\n".join([lines[0], *map(printable, lines[1:])])[len(head) + 1 :].lstrip(" ")
        return f"{self.paint(head, style)}: {body}\n"


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], layout: Layout, right: Container[int] = ()
) -> Iterator[str]:
    """`right` has the numbers of the columns that line up on their right."""
    cells = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = column_widths(cells)
    for number, row in enumerate(cells):
        text = "  " + aligned(row, widths, right).rstrip()
        yield f"{text if number else layout.paint(text, 'bold')}\n"


def column_widths(rows: Iterable[Sequence[str]], widest: int = _WIDEST) -> list[int]:
    columns = zip(*rows, strict=True)
    return [min(max(map(width_of, set(column))), widest) for column in columns]


def aligned(row: Sequence[str], widths: Sequence[int], right: Container[int] = ()) -> str:
    padded = []
    for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
        padding = " " * (width - width_of(cell))
        padded.append(padding + cell if column in right else cell + padding)
    return "  ".join(padded)


def width_of(text: str) -> int:
    """How many columns of a terminal this takes."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
