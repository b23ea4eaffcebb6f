"""A history: events in the order they happened, each of which can be traced to a file and line."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from specaudit.errors import Problem
from specaudit.journal.events import Event

MAX_PROBLEMS = 10_000


class Entry(Struct, gc=False):
    """An event, and where it was found."""

    file: str
    line: int
    event: Event


class OwnValue(NamedTuple):
    """What a field of the writer's own holds, on a line that names no branch."""

    place: tuple[str, int]  # file and line
    field: str
    value: str


class History(ABC):
    """Iterate once, for `(position, event)` pairs. Positions are above zero, and rise."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.own_values: list[OwnValue] = []  # a sample, in which a misnamed `branch` shows
        self._problems: list[Problem] = []
        self._unlisted = 0

    @abstractmethod
    def __iter__(self) -> Iterator[tuple[int, Event]]: ...

    @abstractmethod
    def locate(self, position: int) -> tuple[str, int]:
        """The file and line of the event at a position."""

    def report(self, problem: Problem) -> None:
        """Note input that could not be audited."""
        if len(self._problems) < MAX_PROBLEMS:
            self._problems.append(problem)
        else:
            self._unlisted += 1

    @property
    def problems(self) -> list[Problem]:
        """What was reported so far, by file and line."""
        listed = sorted(self._problems, key=lambda p: (p.file, p.line is None, p.line))
        if self._unlisted:
            listed.append(
                Problem(self.name, None, f"{self._unlisted:,} more errors are not listed")
            )
        return listed


class FilteredHistory(History):
    """Another history, with its events changed on the way. A subclass gives `__iter__`."""

    def __init__(self, history: History) -> None:
        super().__init__(history.name)
        self.inner = history
        self.own_values = history.own_values

    def locate(self, position: int) -> tuple[str, int]:
        return self.inner.locate(position)

    def report(self, problem: Problem) -> None:
        self.inner.report(problem)

    @property
    def problems(self) -> list[Problem]:
        return self.inner.problems


class EntryHistory(History):
    """A history whose events say where they are from: several files, or an adapter's output."""

    def __init__(self, name: str, entries: Iterable[Entry | Problem]) -> None:
        super().__init__(name)
        self._entries = entries
        self._files: list[str] = []
        self._lines = array("Q")

    def __iter__(self) -> Iterator[tuple[int, Event]]:
        files, lines = self._files, self._lines
        for entry in self._entries:
            if isinstance(entry, Entry):
                files.append(entry.file)
                lines.append(entry.line)
                yield len(files), entry.event
            else:
                self.report(entry)

    def locate(self, position: int) -> tuple[str, int]:
        return self._files[position - 1], self._lines[position - 1]
