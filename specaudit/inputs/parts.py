"""Finds the files that are plainly parts of one history. Audited apart, each could pass."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from specaudit.adapters import Format
from specaudit.adapters.recognition import is_sqlite
from specaudit.files import is_stream, read_text
from specaudit.journal.decoding import decode_plain
from specaudit.journal.events import (
    GUARD_SOURCE,
    Effect,
    Event,
    Fork,
    Merge,
    Note,
    Rollback,
    seconds,
)
from specaudit.journal.reader import Journal

_TAKEOVER = r"takes over (.+?) from worker"  # in a guard's note; the group is a unit
_MOST_FORKS = 8  # that are compared, from the head of each journal
_SMALL = 4096  # characters
_MOST_EVENTS = 10_000  # that are read of each journal, to see whose lines it holds
_MOST_COMPARED = 64  # earlier parts that a further part must agree with
_CLOCK_TIME = 1e9  # a smaller `ts` counts from the start of its own run
_START_UP = 600  # seconds by which the processes of one fork may start apart


def record_parts(files: Sequence[str], source: Format) -> list[list[str]]:
    """The files in groups, where one goes on from a checkpoint or a span that another made."""
    if len(files) < 2 or source.makes is None or source.continues is None:
        return [[file] for file in files]
    texts = [file for file in files if not (is_stream(file) or is_sqlite(file))]
    makers: defaultdict[str, list[str]] = defaultdict(list)
    continuers: defaultdict[str, list[str]] = defaultdict(list)
    for file in texts:
        made, continued = _ids_in(file, source.makes, source.continues)
        for name in made:
            makers[name].append(file)
        for name in continued - made:
            if name.strip("0x"):  # as some exporters write "no parent"
                continuers[name].append(file)
    # An id that several files make is no evidence: they are copies, or the ids are not unique.
    links = [[*makers[name], *each] for name, each in continuers.items() if len(makers[name]) < 2]
    return _grouped(files, links)


def _ids_in(file: str, *patterns: str) -> list[set[str]]:
    """What each pattern finds in a file."""
    found: list[set[str]] = [set() for _ in patterns]
    for text in read_text(file):
        for ids, pattern in zip(found, patterns, strict=True):
            ids.update(re.findall(pattern, text))
    return found


class JournalHead(NamedTuple):
    """What the start of a journal shows."""

    writer: str | None = None  # the `source` in its header
    units: Sequence[str] = ()  # the first that it forks
    text: str | None = None  # all of a small journal, to save reading it again

    @classmethod
    def of(cls, head: str) -> "JournalHead":
        writer = re.match(r'.*?"source"\s*:\s*"([^"]*)"', head)
        lines = (line for line in head.split("\n") if "fork" in line.lower())
        forks = "\n".join(islice(lines, 4 * _MOST_FORKS)) if head.startswith('{"') else head
        units = (event.unit for event in _events_in(forks) if isinstance(event, Fork))
        return cls(
            writer and writer[1],
            list(dict.fromkeys(islice(units, _MOST_FORKS))),
            head.rstrip() if len(head) < _SMALL else None,
        )


def _events_in(text: str) -> Iterable[Event]:
    try:
        return list(map(decode_plain, text.split("\n")))  # the usual case, and much the quicker
    except (ValueError, RecursionError):
        return (event for _, event in Journal.from_text(text))


def _events_of(file: str) -> Iterable[Event]:
    return (event for _, event in Journal.from_file(file))


def journal_parts(heads: Mapping[str, JournalHead]) -> tuple[list[list[str]], dict[str, set[str]]]:
    """The journals in groups, where they hold the same fork and different branches' lines.

    The second result gives the units whose fork each file shares.
    """
    # A pipe cannot be read again, to be compared with others.
    files = {file: head for file, head in heads.items() if not is_stream(file)}
    forkers = Counter(name for head in files.values() for name in head.units)
    views: defaultdict[str, list[_View]] = defaultdict(list)
    for file, head in files.items():
        if common := [name for name in head.units if forkers[name] > 1]:
            events = _events_in(head.text) if head.text else _events_of(file)
            for name, view in _partial_views(file, events, common).items():
                views[name].append(view)
    links = list(_failovers([file for file, head in files.items() if head.writer == GUARD_SOURCE]))
    shared: defaultdict[str, set[str]] = defaultdict(set)
    for name, each in views.items():
        for group in _views_of_one_run(each):
            links.append([view.file for view in group])
            for view in group:
                shared[view.file].add(name)
    return _grouped(list(heads), links), shared


def _failovers(files: Sequence[str]) -> Iterator[list[str]]:
    """Pairs of guards' journals, where one ran a unit that a dead worker of the other held open.

    Guards derive their keys from a unit's name, so what the one undoes is the other's too.
    """
    if len(files) < 2 or not any(_ids_in(file, _TAKEOVER)[0] for file in files):
        return
    forks: defaultdict[str, list[tuple[str, float]]] = defaultdict(list)
    takeovers = []
    for file in files:
        for event in _events_of(file):
            if isinstance(event, Fork) and event.ts is not None:
                forks[event.unit].append((file, seconds(event.ts)))
            elif isinstance(event, Note) and event.ts is not None:
                units = re.findall(_TAKEOVER, event.text or "")
                takeovers += [(file, unit, seconds(event.ts)) for unit in units]
    for file, unit, end in takeovers:
        start = min((time for own, time in forks[unit] if own == file), default=end)
        meanwhile = [other for other, time in forks[unit] if other != file and start < time < end]
        yield [file, *meanwhile]


@dataclass
class _View:
    """What one file shows of one unit."""

    file: str
    checkpoint: str | None
    start: float | None  # the time of its fork
    end: float = -math.inf  # and of its last line
    branches: set[str] = field(default_factory=set)
    acted: set[str] = field(default_factory=set)  # the branches that have lines in this file
    rolled_back: set[str] = field(default_factory=set)
    winners: set[str] | None = None  # None if this file does not decide the unit
    trunk_calls: bool = False  # whether the file also holds a call by the trunk

    def see(self, event: Event) -> None:
        if isinstance(event, Fork):
            self.branches.update(event.branches)
        elif isinstance(event, Merge):
            self.winners = set(event.winners)
        elif isinstance(event, Rollback):
            self.rolled_back.add(event.branch)
            all_lost = len(self.branches) > 1 and self.rolled_back >= self.branches
            if self.winners is None and all_lost:
                self.winners = set()
        elif event.branch in self.branches:
            self.acted.add(event.branch or "")
        if event.ts is not None:
            self.end = max(self.end, seconds(event.ts))

    def goes_with(self, later: "_View") -> bool:
        """Whether the two may be of one run."""
        if self._contradicts(later):
            return False
        is_same_fork = self.branches == later.branches or bool(self.checkpoint and later.checkpoint)
        if self.start is None or later.start is None:
            return is_same_fork
        if is_same_fork:
            return later.start <= self.end + (_START_UP if self.winners is None else 0)
        # Each process may log a fork of its own branch alone.
        is_one_branch = len(self.branches) == 1 or len(later.branches) == 1
        return later.start <= self.end and (is_one_branch or bool(self.branches & later.branches))

    def _contradicts(self, other: "_View") -> bool:
        if self.acted & other.acted or _differ(self.checkpoint, other.checkpoint):
            return True
        if self.trunk_calls and other.trunk_calls and self._is_over and other._is_over:
            return True  # each has a trunk of its own
        is_one_decision = self.winners == other.winners and self.acted and other.acted
        return None not in (self.winners, other.winners) and not is_one_decision

    @property
    def _is_over(self) -> bool:
        return self.winners is not None or self.rolled_back >= self.branches


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other


def _partial_views(file: str, events: Iterable[Event], units: Sequence[str]) -> dict[str, _View]:
    """What a file shows of each of these units, unless it shows the whole unit."""
    views: dict[str, _View] = {}
    unforked, trunk_calls = set(units), False
    for event in islice(events, _MOST_EVENTS):
        if isinstance(event, Fork) and event.unit in unforked:
            unforked.remove(event.unit)
            start = None if event.ts is None else seconds(event.ts)
            views[event.unit] = _View(file, event.checkpoint, start)
        trunk_calls |= isinstance(event, Effect) and event.branch is None
        for name, view in list(views.items()):
            if event.unit == name or (event.unit is None and event.branch in view.branches):
                view.see(event)
            elif isinstance(event, Fork) and event.parent_unit in (None, name):
                view.acted.update(view.branches & {event.parent})
            if len(view.acted) == len(view.branches) > 1:  # the file holds all of it
                del views[name]
        if not (views or unforked):
            break
    for view in views.values():
        view.trunk_calls = trunk_calls
    return views


def _views_of_one_run(views: list[_View]) -> list[list[_View]]:
    """Each group of two or more views that are parts of one run."""
    groups = _split_into_runs(views)
    if len(groups) > 1 and not all((view.start or 0) > _CLOCK_TIME for view in views):
        # With no clock to tell runs apart, files are parts only if all of a folder's fit together.
        folders: defaultdict[str, list[_View]] = defaultdict(list)
        for view in views:
            folders[os.path.dirname(view.file)].append(view)
        groups = [each for each in folders.values() if len(_split_into_runs(each)) == 1]
    return [group for group in groups if len(group) > 1 and any(view.acted for view in group)]


def _split_into_runs(views: list[_View]) -> list[list[_View]]:
    """In order of time, each view joins the run before it if it can, and else starts one."""
    runs: list[list[_View]] = []
    for view in sorted(views, key=lambda view: view.start or 0):
        if runs and all(earlier.goes_with(view) for earlier in runs[-1][-_MOST_COMPARED:]):
            runs[-1].append(view)
        else:
            runs.append([view])
    return runs


def _grouped(files: Sequence[str], links: Iterable[Sequence[str]]) -> list[list[str]]:
    """The files in groups, with those of each link in one group."""
    links = [link for link in links if len(link) > 1]
    if not links:
        return [[file] for file in files]
    from networkx.utils import UnionFind  # slow to load

    parts = UnionFind(files)
    for link in links:
        parts.union(*link)
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for file in files:
        groups[parts[file]].append(file)
    return list(groups.values())
