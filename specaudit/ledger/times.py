"""The times of an export's rows, however they are spelled, on the journal's clock."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import NamedTuple

from specaudit.journal.events import EARLIEST_DATE, seconds
from specaudit.ledger.export import Entry, Export
from specaudit.text import clip

Span = tuple[float, float]

ALL_TIME = -math.inf, math.inf
DAY = 24 * 3600
_SLACK = 300  # seconds by which a row may lie outside the journal's time, and still match by args
_ZONE_STEP = 900  # every zone is a whole number of these seconds from UTC
_DRIFT = 120  # seconds that a service may take, or its clock be off
_SPREADSHEET_EPOCH = 25_569  # 1970 as a spreadsheet's count of days
_TIME_OF_DAY = re.compile(r"(?i)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?:\s*([ap])\.?m\b\.?)?")
_ZONE_NAME = re.compile(r"\(?\b(?:(?!UTC|GMT)[A-Z]{1,3}T|[A-Z][a-z]+/[A-Za-z_/]+)\b\)?\s*$")
_DAY_AND_MONTH = re.compile(r"\s*(\d\d?)[./-](\d\d?)[./-]\d+")


class Moment(NamedTuple):
    """A row's time lies in `start` to `end`, since exports drop seconds or hours."""

    start: float
    length: float
    has_zone: bool = True

    @property
    def end(self) -> float:
        return self.start + self.length


class Clock:
    """Reads a row's time only when it is needed, as most rows are matched without it."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._span = ALL_TIME  # of the first history that has times
        self._spans: list[Span] = []  # of each history so far
        self._offset = 0  # of the zone that the export's times seem to be in, where they name none

    def add_history(self, span: Span | None) -> None:
        self._spans.append(span or ALL_TIME)
        if self._span is ALL_TIME:
            self._span = self._spans[-1]

    def time(self, entry: Entry) -> Moment | None:
        """None if the row has no time, or one that cannot be compared with the journal's."""
        if not entry.time or self._span is ALL_TIME:
            return None
        moment = self._parse(entry)
        if (moment.start > EARLIEST_DATE) != (self._span[0] > EARLIEST_DATE):
            return None
        return moment if moment.has_zone else Moment(moment.start - self._offset, *moment[1:])

    def is_near(self, entry: Entry) -> bool:
        """Whether a row is close enough to the latest history's time to match by its args."""
        (start, end), moment = self._spans[-1], self.time(entry)
        return moment is None or (start - _SLACK <= moment.end and moment.start <= end + _SLACK)

    def is_inside(self, entry: Entry, margin: float) -> bool | None:
        """True if the row is in some history's time, False if it may be, and None if it is not."""
        if (moment := self.time(entry)) is None:
            return True
        spans = [(start + margin, end - margin) for start, end in self._spans]
        if any(start - 1 <= moment.start and moment.end <= end + 1 for start, end in spans):
            return True
        overlaps = any(moment.start <= end and start < moment.end for start, end in spans)
        return False if overlaps else None

    def set_by(self, pairs: Iterable[tuple[Entry, float]]) -> None:
        """Work out the export's zone, from rows and the times of the calls that they match."""
        votes: Counter[int | None] = Counter()
        midnights = []  # of rows with a date alone: how far each is ahead of its call
        for entry, time in pairs:
            if (moment := self.time(entry)) is None or moment.has_zone:
                continue
            ahead = moment.start + self._offset - time
            if moment.length == DAY:
                midnights.append(ahead)
            else:
                zone = round(ahead / _ZONE_STEP) * _ZONE_STEP
                votes[zone if abs(ahead - zone) <= _DRIFT and abs(zone) < DAY else None] += 1
        for offset, count in votes.most_common(1):
            if offset is not None and 2 * count > votes.total():
                self._offset = offset
        if midnights:  # then the zone is the nearest to UTC that puts each call on its row's day
            least, most = max(midnights), min(midnights) + DAY - 1
            zones = range(-12 * 3600, 14 * 3600 + 1, 3600)
            self._offset = min((z for z in zones if least <= z <= most), key=abs, default=0)

    def _parse(self, entry: Entry) -> Moment:
        text = entry.time
        if text.replace(".", "", 1).isdecimal() and len(text) != len("20270102"):
            number = float(text)
            if self._span[0] > EARLIEST_DATE and _SPREADSHEET_EPOCH < number < 10**5:
                return Moment((number - _SPREADSHEET_EPOCH) * DAY, 1, has_zone=False)
            return Moment(seconds(number), 1)
        time_of_day, length = 0.0, DAY
        if found := _TIME_OF_DAY.search(text):
            hours, minutes, second, half = found.groups()
            hour = int(hours) % 12 + 12 * (half in "pP") if half else int(hours)
            time_of_day = hour * 3600 + int(minutes) * 60 + float((second or "0").replace(",", "."))
            length = 60 if second is None else 1 if len(second) == 2 else 0
            text = f"{text[: found.start()]}00:00{text[found.end() :]}"
        day = _day(text, bool(_DAY_AND_MONTH.match(text)) and self._is_day_first)
        if day is None:
            message = f"{clip(entry.time)!r} is no time that can be read; try 2027-01-31 09:30:00"
            self._export.refuse(entry.line, message)
        return Moment(
            day.replace(tzinfo=day.tzinfo or UTC).timestamp() + time_of_day,
            length,
            bool(day.tzinfo),
        )

    @cached_property
    def _is_day_first(self) -> bool:
        """As configured; else as a date shows; else the reading that meets the journal's time."""
        export, (start, end) = self._export, self._span
        if export.columns.day_first is not None:
            return export.columns.day_first
        times = dict.fromkeys(entry.time.partition(":")[0] for entry in export.entries)
        dates = {d[0]: d for d in map(_DAY_AND_MONTH.match, times) if d}
        for date in dates.values():
            if max(int(date[1]), int(date[2])) > 12:
                return int(date[1]) > 12

        def meets(day_first: bool) -> bool:
            days = filter(None, (_day(date, day_first) for date in dates))
            return any(start - 2 * DAY < seconds(day) < end + DAY for day in days)

        unclear = [text for text, date in dates.items() if int(date[1]) != int(date[2])]
        if unclear and meets(True) == meets(False) and start > EARLIEST_DATE:
            message = (
                f"{unclear[0]} may have the day or the month first; set day_first in its table"
            )
            export.refuse(None, message)
        return meets(True)


@lru_cache(maxsize=1 << 12)
def _day(text: str, day_first: bool) -> datetime | None:
    from dateutil import parser

    # A zone's name, such as CST, may mean several. Without it, the matched rows show the offset.
    text = re.sub(r"(?:GMT|UTC)(?=[+-])", "", _ZONE_NAME.sub("", text))
    with suppress(ValueError, ArithmeticError):
        # Two defaults show a date that lacks a part, which the parser would fill in.
        one, other = (
            parser.parse(text, default=datetime(2001 + n, 1 + n, 1 + n), dayfirst=day_first)
            for n in (0, 1)
        )
        return one if one == other else None
    return None
