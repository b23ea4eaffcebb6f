"""Journals as histories: one file, several files together, or events held in memory."""

import heapq
import math
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice

import msgspec

from specaudit.errors import BadLineError, Problem
from specaudit.files import OnProgress, display_name, read_lines
from specaudit.journal.decoding import (
    SHALLOW_LENGTH,
    NotAnEventError,
    decode,
    is_too_deep,
    mend_escapes,
    parse_fields,
)
from specaudit.journal.dialect import Dialect, own_fields_of
from specaudit.journal.events import (
    EVENT_TYPES,
    FORMAT_VERSION,
    Event,
    Fork,
    Header,
    Register,
    seconds,
)
from specaudit.journal.history import Entry, EntryHistory, History, OwnValue
from specaudit.journal.wrappers import unwrapper

NOT_A_JOURNAL = "this is not a specaudit journal"
_SAMPLED_LINES = 200  # after a field of the writer's own first shows, for `own_values`
_MOST_OWN_VALUES = 10_000
_MOST_STRAY_LINES = 1000  # with no event among them, after which a file is taken for something else
_MOST_OPEN = 128  # files that are read side by side; any more are held in memory
_TIE_ORDER = {kind: rank for rank, kind in enumerate(EVENT_TYPES.values())}


class Journal(History):
    """Lines of JSON as a history. In a plain journal, an event's position is its line."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._runs: Iterable[tuple[int, list[str]]] = ()  # of lines, each with its first position
        self._dialect = Dialect()
        self._own_fields: set[str] = set()
        self._lines_to_sample = 0
        # Until a line is an event, errors are held back: a file that is no journal gets only one.
        self._strays: list[Problem] | None = []
        self._stopped = False
        self._lines: array[int] | None = None  # by position, for a journal that was wrapped

    @classmethod
    def from_file(cls, path: str, progress: OnProgress | None = None) -> "Journal":
        """The journal at a path or URL, or on standard input for `-`."""
        journal = cls(display_name(path))
        journal._runs = journal._unwrapped(read_lines(path, journal.report, progress))
        return journal

    @classmethod
    def from_text(cls, text: str) -> "Journal":
        """The journal in a file's text, or in the start of it."""
        journal = cls("<text>")
        journal._runs = journal._unwrapped(iter([(1, re.split("\r\n?|\n", text))]))
        return journal

    @classmethod
    def from_events(cls, events: Iterable[Event | Mapping[str, object] | str]) -> "Journal":
        """A journal of events, mappings or lines, read just as a file of them would be."""
        journal = cls("<events>")
        journal._runs = journal._as_lines(events)
        return journal

    def locate(self, position: int) -> tuple[str, int]:
        return self.name, position if self._lines is None else self._lines[position - 1]

    def __iter__(self) -> Iterator[tuple[int, Event]]:
        return chain.from_iterable(self._batches())

    def _unwrapped(self, runs: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
        """The runs with one event a line, taken out of any wrapper that the first run shows."""
        head = list(islice(runs, 1))
        unwrap = unwrapper(head[0][1]) if head else None
        if unwrap is None:
            yield from chain(head, runs)
            return
        self._lines = array("Q")
        wrapped = chain.from_iterable(enumerate(run, first) for first, run in chain(head, runs))
        lines = iter(unwrap(wrapped, lambda line, why: self.report(Problem(self.name, line, why))))
        while run := list(islice(lines, 256)):
            first = len(self._lines) + 1
            self._lines.extend(number for number, _ in run)
            yield first, [line for _, line in run]

    def _batches(self) -> Iterator[Iterable[tuple[int, Event]]]:
        for first, lines in self._runs:
            events = self._decode_all(lines)
            yield self._decode_each(first, lines) if events is None else enumerate(events, first)
            if self._stopped:
                break
        if self._strays:
            stray = self._strays[0]
            self.report(Problem(self.name, stray.line, f"{NOT_A_JOURNAL}: {stray.message}"))
        elif self._strays is not None and not self.problems:
            self.report(Problem(self.name, None, "the journal is empty: there is nothing to audit"))

    def _decode_all(self, lines: list[str]) -> list[Event] | None:
        """The fast path: no line needs a closer look."""
        if self._lines_to_sample or not lines:
            return None
        if max(map(len, lines)) > SHALLOW_LENGTH and any(map(is_too_deep, lines)):
            return None
        try:
            events = self._dialect.decode(lines)
        except ValueError:
            return None
        self._accept_as_journal()
        return events

    def _decode_each(self, first: int, lines: list[str]) -> Iterator[tuple[int, Event]]:
        for number, line in enumerate(lines, first):
            # A BOM turns up inside a file that was joined from several.
            if not (line := line.strip().removeprefix("\ufeff")):
                continue
            try:
                event = self._decode(line)
            except BadLineError as error:
                self._reject(number, error)
            else:
                if self._strays is not None:
                    self._accept_as_journal()
                if self._lines_to_sample:
                    self._sample_own_values(number, line, event)
                if isinstance(event, Header) and event.version > FORMAT_VERSION:
                    self._refuse_format(number, event.version)
                else:
                    yield number, event
            if self._stopped:
                return

    def _decode(self, line: str) -> Event:
        """By the dialect if it can, else by the slow decoder, from which the dialect learns."""
        if len(line) <= SHALLOW_LENGTH or not is_too_deep(line):
            with suppress(ValueError):
                return self._dialect.decode([line])[0]
        event = decode(line)
        fields = parse_fields(mend_escapes(line))
        self._dialect.learn(fields, event)
        new = own_fields_of(fields, event) - self._own_fields
        if new and not isinstance(event, Header | Register):
            self._own_fields |= new
            self._lines_to_sample = _SAMPLED_LINES
        return event

    def _sample_own_values(self, position: int, line: str, event: Event) -> None:
        self._lines_to_sample -= 1
        if event.branch is None and len(self.own_values) < _MOST_OWN_VALUES:
            fields = parse_fields(mend_escapes(line))
            for name in sorted(own_fields_of(fields, event)):
                for path, value in _names_in(name, fields[name]):
                    self.own_values.append(OwnValue(self.locate(position), path, value))

    def _reject(self, number: int, error: BadLineError) -> None:
        problem = Problem(*self.locate(number), str(error))
        if self._strays is None or not isinstance(error, NotAnEventError):
            self._accept_as_journal()
            self.report(problem)
        else:
            self._strays.append(problem)
            self._stopped = len(self._strays) >= _MOST_STRAY_LINES

    def _accept_as_journal(self) -> None:
        for stray in self._strays or ():
            self.report(stray)
        self._strays = None

    def _refuse_format(self, number: int, version: int) -> None:
        message = (
            f"the journal is of format {version}, and this specaudit reads format "
            f"{FORMAT_VERSION}; upgrade specaudit"
        )
        self.report(Problem(*self.locate(number), message))
        self._stopped = True

    def _as_lines(self, events: Iterable[object]) -> Iterator[tuple[int, list[str]]]:
        numbered = enumerate(events, 1)
        while run := list(islice(numbered, 256)):
            yield run[0][0], [self._as_line(number, event) for number, event in run]

    def _as_line(self, number: int, event: object) -> str:
        try:
            return event if isinstance(event, str) else _encode(event).decode()
        except (TypeError, ValueError, RecursionError) as error:
            self.report(Problem(self.name, number, f"the event is not JSON: {error}"))
            return ""


def _names_in(field: str, value: object) -> Iterator[tuple[str, str]]:
    """Each text or number in a field, with its path, as in `context.agent`."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _names_in(f"{field}.{name}", inner)
    elif type(value) in (str, int):
        yield field, str(value)


def _as_dict(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_as_dict).encode


def together(journals: Sequence[Journal], shared_units: Collection[str] = ()) -> History:
    """Several journals as one history, interleaved by time.

    Each journal may hold its own copy of the fork of a shared unit. Only the first copy counts,
    or the next would be taken for a replay.
    """

    def entries() -> Iterator[Entry | Problem]:
        timed = [
            _timed(index, journal) if index < _MOST_OPEN else list(_timed(index, journal))
            for index, journal in enumerate(journals)
        ]
        forked_in: dict[tuple[str, ...], str] = {}
        for *_, entry in heapq.merge(*timed):
            event = entry.event
            if isinstance(event, Fork) and event.unit in shared_units:
                fork = (event.unit, *sorted(event.branches))
                if forked_in.setdefault(fork, entry.file) != entry.file:
                    continue
            yield entry
        for journal in journals:
            yield from journal.problems
            history.own_values += journal.own_values

    history = EntryHistory(journals[0].name, entries())
    return history


def _timed(index: int, journal: Journal) -> Iterator[tuple[float, int, int, Entry]]:
    time = -math.inf
    for position, event in journal:
        if event.ts is not None:
            time = round(seconds(event.ts), 6)
        yield time, _TIE_ORDER[type(event)], index, Entry(*journal.locate(position), event)
