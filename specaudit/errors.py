"""The ways in which an audit can fail to cover everything."""

from collections.abc import Collection, Iterable
from heapq import nlargest

from msgspec import Struct

from specaudit.text import clip


class Problem(Struct, frozen=True):
    """Input that could not be audited. No setting hides one."""

    file: str
    line: int | None
    message: str

    @property
    def place(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


class UsageError(ValueError):
    """The request itself is wrong: an option, a name or the configuration."""


class BadLineError(ValueError):
    """A line makes no sense. It is skipped, and the rest is still audited."""


class UnseenError(BadLineError):
    """A line names a unit, a branch or a call that no earlier line made."""


class RefusedError(BadLineError):
    """A line is past a stated limit, or of a later format. Nothing after it is read."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause that names the nearest known name, or nothing if none is near."""
    import difflib

    nearest = difflib.get_close_matches(name[:200], known, n=1)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


_SHORTLIST = 200
_PIECES = 6


def unknown(kind: str, name: str, known: Collection[str], where: str = "") -> UsageError:
    """The error for an unknown unit, branch, key or the like. It suggests the nearest."""
    message = f"there is no {kind} {clip(name)!r}{where}"
    if not known:
        return UsageError(f"{message}, nor any other")
    return UsageError(f"{message} (did you mean {clip(nearest(name, known))!r}?)")


def nearest(name: str, known: Collection[str]) -> str:
    import difflib  # slow to load, and needed only on the way to an error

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
