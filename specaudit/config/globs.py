"""Finds which of many globs match a name, without trying each."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

Value = TypeVar("Value")
_WILDCARD = re.compile(r"[*?]|\[.*", re.DOTALL)  # all from the first `[` on is left to fnmatch


class GlobIndex(Generic[Value]):
    """Globs, each with a value, filed under a piece of plain text that every match must hold."""

    def __init__(self, globs: Iterable[tuple[str, Value]]) -> None:
        self._globs = list(globs)
        pieces = [_WILDCARD.split(glob) for glob, _ in self._globs]
        uses = Counter(piece for own in pieces for piece in own)
        self._by_piece: defaultdict[str, list[int]] = defaultdict(list)
        for position, own in enumerate(pieces):
            rarest = min(filter(None, own), key=lambda one: (uses[one], -len(one)), default="")
            self._by_piece[rarest].append(position)
        self._lengths = {len(piece) for piece in self._by_piece}

    def matching(self, name: str) -> list[Value]:
        """The values of the globs that match, in the order in which they were given."""
        tried: Iterable[int] = range(len(self._globs))
        if len(self._globs) > len(name):  # else it is quicker to try them all
            pieces = {name[at : at + n] for n in self._lengths for at in range(len(name) - n + 1)}
            tried = sorted(at for piece in pieces for at in self._by_piece.get(piece, ()))
        globs = map(self._globs.__getitem__, tried)
        return [value for glob, value in globs if fnmatchcase(name, glob)]
