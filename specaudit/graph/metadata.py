"""Each line's `ts`, `at`, `origin` and `cost`, packed away until a report asks for them.

As fields of every step they would be a sixth of the graph's memory, and few are ever looked at.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

from msgspec import Struct, msgpack

from specaudit.journal.events import Event, Time, seconds

PAGE_LINES = 128
_MOST_UNPACKED = 64 * PAGE_LINES


class Metadata(Struct, gc=False):
    ts: Time | None = None
    at: str | None = None
    origin: str | None = None
    cost: float | None = None


# The lines' positions, counted from the first, and then a column for each field.
_Page = tuple[
    list[int] | None,
    list[Time | None] | None,
    list[str | None] | None,
    list[str | None] | None,
    list[float | None] | None,
]
_FIELDS = [attrgetter(name) for name in Metadata.__struct_fields__]
_pack = msgpack.Encoder().encode
_unpack = msgpack.Decoder(_Page).decode


class PackedMetadata(dict[int, Metadata]):
    """By position. Add lines to `recent`, in order, and `pack` once it has `PAGE_LINES` of them.

    The dict itself holds the pages that were last looked at.
    """

    def __init__(self) -> None:
        self.recent: dict[int, Event] = {}
        self._starts: list[int] = []
        self._pages: list[bytes] = []

    def pack(self) -> None:
        positions, lines = list(self.recent), list(self.recent.values())
        start = positions[0]
        has_gaps = positions[-1] - start != PAGE_LINES - 1 or len(lines) != PAGE_LINES
        offsets = [position - start for position in positions] if has_gaps else None
        times, *others = [_column(list(map(field, lines))) for field in _FIELDS]
        try:
            page = _pack((offsets, times, *others))
        except OverflowError:  # a time whose zone puts it before the year 1, or after 9999
            page = _pack((offsets, [ts and seconds(ts) for ts in times or ()], *others))
        self._starts.append(start)
        self._pages.append(page)
        self.recent.clear()

    def __missing__(self, position: int) -> Metadata:
        if (line := self.recent.get(position)) is not None:
            return Metadata(line.ts, line.at, line.origin, line.cost)
        if len(self) > _MOST_UNPACKED:
            self.clear()
        index = bisect_right(self._starts, position) - 1
        start = self._starts[index]
        offsets, *columns = _unpack(self._pages[index])
        positions: Sequence[int] = range(start, start + PAGE_LINES)
        if offsets is not None:
            positions = [start + offset for offset in offsets]
        rows = map(Metadata, *[column or repeat(None) for column in columns])
        self.update(zip(positions, rows, strict=False))
        return self.get(position) or Metadata()


def _column(values: list[Any]) -> list[Any] | None:
    """Most journals never use some of the fields, and such a column takes no room."""
    return None if values[0] is None and values.count(None) == len(values) else values
