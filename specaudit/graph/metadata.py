"""Each line's `ts`, `at`, `origin` and `cost`, packed away until a report asks for them.

As fields of every step they would be a sixth of the graph's memory, and few are ever looked at.
"""

from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple

from msgspec import Raw, msgpack

from specaudit.journal.events import Event, Time, seconds

PAGE_LINES = 128


class Metadata(NamedTuple):
    ts: Time | None = None
    at: str | None = None
    origin: str | None = None
    cost: float | None = None


_metadata_of = attrgetter(*Metadata._fields)
_pack = msgpack.Encoder().encode
_unpack_page = msgpack.Decoder(tuple[list[int], list[Raw]]).decode
_unpack_line = msgpack.Decoder(Metadata).decode


class PackedMetadata:
    """Add lines to `recent`, in order, and `pack` once it has `PAGE_LINES` of them."""

    def __init__(self) -> None:
        self.recent: dict[int, Event] = {}
        self._starts: list[int] = []
        self._pages: list[bytes] = []
        self._unpacked: dict[int, Raw] = {}

    def pack(self) -> None:
        positions = list(self.recent)
        start = positions[0]
        offsets = [position - start for position in positions]  # a byte each, not five
        packed = list(map(_metadata_of, self.recent.values()))
        try:
            page = _pack((offsets, packed))
        except OverflowError:  # a time whose zone puts it before the year 1, or after 9999
            page = _pack((offsets, [(ts and seconds(ts), *rest) for ts, *rest in packed]))
        self._starts.append(start)
        self._pages.append(page)
        self.recent.clear()

    def __getitem__(self, position: int) -> Metadata:
        if position in self.recent:
            return Metadata(*_metadata_of(self.recent[position]))
        if position not in self._unpacked:
            if len(self._unpacked) > 64 * PAGE_LINES:
                self._unpacked.clear()
            index = bisect_right(self._starts, position) - 1
            offsets, packed = _unpack_page(self._pages[index])
            self._unpacked.update(
                zip(map(self._starts[index].__add__, offsets), packed, strict=True)
            )
        return _unpack_line(self._unpacked[position])
