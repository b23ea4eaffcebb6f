"""Plurals, lists, clipping, costs, and text that is safe to print."""

import re
from collections.abc import Collection
from itertools import islice

from specaudit.redact import mask

_LONGEST = 120


def clip(text: str, longest: int = _LONGEST) -> str:
    """A user's name, cut where it would drown the sentence."""
    if len(text) <= longest:
        return text
    text = mask(text)  # half a secret would no longer be recognised
    return text if len(text) <= longest else f"{text[: longest - 21]}…{text[-20:]}"


def series(names: Collection[str], most: int = 4) -> str:
    """`a, b and c`, or `a, b, c, d and 9 more`."""
    shown = [clip(name) for name in islice(names, most)]
    if len(names) > most:
        shown.append(f"{len(names) - most:,} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


# GitHub runs `::name::` at the start of a line and `##[name]` anywhere; Azure runs `##vso[name]`.
_LOG_COMMAND = re.compile(r"^(\s*:)(?=:)|(##(?:vso)?)(?=\[)", re.IGNORECASE)


def printable(text: str) -> str:
    """Users' text as one line that a terminal or a CI log shows, and does not act on."""
    text = mask(text)
    if not text.isprintable():
        text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    if "::" in text or "##" in text:
        text = _LOG_COMMAND.sub(lambda match: f"{match[0]}\\", text)
    return text


def work_phrase(lines: int, seconds: float | None, cost: float | None) -> str:
    """`3 lines, 15 s, cost 1,800`, without what is not known."""
    parts = [counted(lines, "line")]
    if seconds is not None:
        parts.append(f"{round(seconds, 1):,.10g} s")
    if cost is not None:
        parts.append(f"cost {cost:,.10g}")
    return ", ".join(parts)
