"""How words reach a terminal or a log: coloured on request, and never as commands."""

import re
import textwrap
from typing import NamedTuple

STYLES = {
    "harm": "bold red",
    "hazard": "bold yellow",
    "pass": "bold green",
    "fail": "bold red",
    "error": "bold magenta",
    "stale": "yellow",
    "expired": "yellow",
}

# GitHub runs `::name::` at the start of a line and `##[name]` anywhere; Azure runs `##vso[name]`.
_LOG_COMMAND = re.compile(r"^(\s*:)(?=:)|(##(?:vso)?)(?=\[)", re.IGNORECASE)


def printable(text: str) -> str:
    """Users' text as one line that a terminal or a CI log shows, and does not act on."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    if "::" in text or "##" in text:
        text = _LOG_COMMAND.sub(lambda match: f"{match[0]}\\", text)
    return text


class Look(NamedTuple):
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
