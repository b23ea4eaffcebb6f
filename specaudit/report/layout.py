"""How words reach a terminal or a log: coloured on request, and never as commands."""

import textwrap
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
