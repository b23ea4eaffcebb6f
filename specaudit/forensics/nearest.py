"""What to say when a question names something that no journal has."""

import difflib
from collections.abc import Collection
from heapq import nlargest

from specaudit.errors import UsageError
from specaudit.rules.phrases import clip

_SHORTLIST = 200
_PIECES = 6


def unknown(kind: str, name: str, known: Collection[str], where: str = "") -> UsageError:
    """The error for an unknown unit, branch, key or the like. It suggests the nearest."""
    message = f"there is no {kind} {clip(name)!r}{where}"
    if not known:
        return UsageError(f"{message}, nor any other")
    return UsageError(f"{message} (did you mean {clip(nearest(name, known))!r}?)")


def nearest(name: str, known: Collection[str]) -> str:
    name = name[:200]
    if len(known) > _SHORTLIST:
        # difflib takes a minute over the keys of a large journal. A typo spoils only one piece.
        length = -(-len(name) // _PIECES) or 1
        pieces = [name[start : start + length] for start in range(0, len(name), length)]
        for piece in pieces:
            if len(known) > 50 * _SHORTLIST:
                known = [other for other in known if piece in other] or known
        known = nlargest(
            _SHORTLIST,
            known,
            key=lambda other: (sum(map(other.__contains__, pieces)), -abs(len(other) - len(name))),
        )
    matcher = difflib.SequenceMatcher(b=name.lower())

    def likeness(other: str) -> float:
        matcher.set_seq1(other[:200].lower())
        return matcher.ratio()

    return max(known, key=likeness)
